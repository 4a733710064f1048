"""This package holds the VAEs. Only `networks` and `attention` import torch."""
