"""This module chooses between a disk and S3 for a store. `LocalFiles` documents their methods.

zarr-python's stores and fsspec would not do, because commits and leases need fsync and file locks.
"""

import os

from latent_assets.remote import as_path_or_url
from latent_assets.store.local_files import LocalFiles, NewLocalFile
from latent_assets.store.s3_files import S3Files, S3Upload

Files = LocalFiles | S3Files
NewFile = NewLocalFile | S3Upload


def files_at(path: str | os.PathLike[str]) -> Files:
    address = as_path_or_url(path, for_writing=True)
    return S3Files(address) if isinstance(address, str) else LocalFiles(address)
