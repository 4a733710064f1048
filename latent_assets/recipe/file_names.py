"""This module converts between two decodings of a file name, identical in a UTF-8 locale.

A name's *text* is its bytes read as UTF-8, with any other byte as a lone surrogate. Keys, recipe
files and stores use the text, so that they mean the same on every machine. Its *system name* is the
string that Python's `open` takes and `os.listdir` gives, which follows the locale.
"""

import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from latent_assets.remote.urls import is_url

_IS_UTF8 = sys.getfilesystemencoding() == "utf-8"
_PATHS = ("source", "store", "label_map", "preset_model")
_SECTIONS_WITH_PATHS = ("vae", "features", "text", "labels", "captions", "controls", "mask")
_PATHS_IN_SECTIONS = ("model", "weights", "subfolder", "tokenizer", "files", "folder", "table")


def text_of(name: str) -> str:
    """Return the text of a system name. A string that the locale cannot encode is text already."""
    if _IS_UTF8:
        return name
    try:
        return os.fsencode(name).decode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        return name


def system_name_of(text: str) -> str:
    return text if _IS_UTF8 else os.fsdecode(text.encode("utf-8", "surrogateescape"))


def with_paths_as_text(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the local paths in a recipe's settings from system names to text."""
    return respell_locations(settings, lambda name: name if is_url(name) else text_of(name))


def with_paths_as_system_names(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the local paths in a recipe's settings from text to system names."""

    def respell(text: str) -> str:
        return text if is_url(os.path.expandvars(text)) else system_name_of(text)

    return respell_locations(settings, respell)


def source_locations(settings: Mapping[str, Any]) -> list[str]:
    """Return the paths and URLs that a recorded recipe's source reads, which may be a factory's."""
    source = with_paths_as_system_names(settings)["source"]
    return list(source.get("files", ()) if isinstance(source, Mapping) else source)


def respell_locations(settings: Mapping[str, Any], respell: Callable[[str], str]) -> dict[str, Any]:
    """Apply `respell` to each path or URL in a recipe's settings, which need not be valid."""

    def visit(value: Any, is_location: bool) -> Any:
        if isinstance(value, list | tuple):
            return [visit(entry, is_location) for entry in value]
        if isinstance(value, Mapping):
            return {key: visit(entry, key in _PATHS_IN_SECTIONS) for key, entry in value.items()}
        return respell(value) if is_location and isinstance(value, str) else value

    respelt = dict(settings)
    for key in settings.keys() & {*_PATHS, *_SECTIONS_WITH_PATHS}:
        respelt[key] = visit(settings[key], is_location=key not in _SECTIONS_WITH_PATHS)
    return respelt
