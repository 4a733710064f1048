"""This package turns captions into prompts and tokens, and runs text encoders on them."""
