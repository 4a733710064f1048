"""This package finds the samples' captions.

`parsing` reads one caption, `metadata_tables` reads a table of them, and `pairing` decides which
sample each belongs to.
"""
