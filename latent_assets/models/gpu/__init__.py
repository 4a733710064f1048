"""This package has fused layers that compute the same values faster on a GPU."""
