"""This package decodes and crops images."""
