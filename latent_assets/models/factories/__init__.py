"""This package runs a user's own VAE, tokenizer or encoder, which a recipe's `factory` builds."""
