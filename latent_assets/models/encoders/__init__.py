"""Vision encoders, which give tokens. A `_network` module needs torch; the others do not."""
