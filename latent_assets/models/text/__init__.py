"""This package runs T5's and CLIP's text encoders through transformers."""
