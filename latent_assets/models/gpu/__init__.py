"""This package holds what only a GPU needs: fused layers, and the switches of its libraries."""
