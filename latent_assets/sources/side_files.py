"""This module opens the files of a source that are no samples: archives, tables and lists."""

from pathlib import Path
from typing import IO

from latent_assets.errors import SourceError
from latent_assets.recipe.user_files import NotAFileError, open_file
from latent_assets.sources.remote_paths import SourcePath

_READ_BUFFER = 2**20


def open_side_file(path: SourcePath) -> IO[bytes]:
    if not isinstance(path, Path):
        return path.open("rb", buffering=_READ_BUFFER)
    try:
        return open_file(path, _READ_BUFFER)
    except NotAFileError as error:
        raise SourceError(f"cannot read {path}: {error.strerror}. Replace or remove it.") from None
