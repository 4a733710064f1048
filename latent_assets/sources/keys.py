"""This module leads from keys to places and back.

A key is text. A path on disk is a system name, which differs from its text under some locales.
"""

from collections.abc import Iterator
from pathlib import Path

from latent_assets.recipe.file_names import system_name_of, text_of
from latent_assets.sources.remote_paths import Child, SourcePath, children_of


def place_of(folder: SourcePath, key: str) -> SourcePath:
    return folder / (system_name_of(key) if isinstance(folder, Path) else key)


def parts_of(place: SourcePath) -> tuple[str, ...]:
    """Return the place's names from the top down, as keys spell them."""
    return tuple(map(text_of, place.parts)) if isinstance(place, Path) else place.parts


def names_in(folder: SourcePath, list_ahead: bool = False) -> Iterator[Child]:
    """Yield the folder's children, with their names as keys spell them."""
    children = children_of(folder, list_ahead)
    if not isinstance(folder, Path):
        return children
    return ((text_of(name), is_folder, is_dead) for name, is_folder, is_dead in children)
