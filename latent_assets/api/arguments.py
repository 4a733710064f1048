"""This module checks the arguments that several of the library's functions take."""

import math
import os
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path

from latent_assets.errors import RecipeError
from latent_assets.remote import PathOrUrl, as_path_or_url, is_url
from latent_assets.store import Store, open_store

PathLike = str | os.PathLike[str]
StoreLike = PathLike | Store


def store_path(store: StoreLike) -> PathOrUrl:
    return store.path if isinstance(store, Store) else as_path_or_url(store)


def as_store(store: StoreLike) -> Store:
    """Open the published snapshot, unless the caller has already opened one."""
    return store if isinstance(store, Store) else open_store(store)


def local_path(location: PathLike, name: str) -> Path:
    """Return an absolute path. A URL is refused, as it would pass for a folder called `s3:`."""
    if is_url(location):
        raise RecipeError(f"{name} is a URL, but must be a local path. Copy the files.")
    return Path(location).expanduser().absolute()


def source_locations(source: PathLike | Sequence[PathLike] | None) -> list[str] | None:
    if not source:
        return None
    locations = [source] if isinstance(source, str | os.PathLike) else source
    return [str(as_path_or_url(location)) for location in locations]


def integer(value: object, name: str, lowest: int, highest: float = math.inf) -> int:
    if not (isinstance(value, Integral) and lowest <= int(value) <= highest):
        bounds = f"of {lowest} or more" if highest == math.inf else f"from {lowest} to {highest:,}"
        raise RecipeError(f"`{name}` is {value!r}, but must be an integer {bounds}.")
    return int(value)
