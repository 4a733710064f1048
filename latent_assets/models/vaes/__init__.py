"""Autoencoders, which give moments. A `_network` module needs torch; the others do not."""
