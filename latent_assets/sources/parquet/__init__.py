"""This package reads a shard that is a Parquet file with a sample in each row.

`samples` turns rows into samples. For a large column of files it calls `pages`, which `encodings`
helps to decode.
"""

from latent_assets.sources.parquet.samples import ParquetFiles, has_footer

__all__ = ["ParquetFiles", "has_footer"]
