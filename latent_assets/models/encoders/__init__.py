"""This package holds the vision encoders, which give tokens. Only `network` imports torch."""
