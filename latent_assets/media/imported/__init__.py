"""This package reads the moments that another tool has cached, so that no VAE need run."""
