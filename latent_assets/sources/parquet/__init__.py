"""This package reads a shard that is a Parquet file with a sample in each row.

`samples` turns rows into samples. For a large column of files it calls `pages`, which `encodings`
helps to decode.
"""
