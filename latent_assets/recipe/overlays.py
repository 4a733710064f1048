"""A recipe's settings come in layers: the preset, then the file, then a caller's overrides.

This module joins the layers while they are still plain dicts, before anything is validated.
"""

import inspect
import os
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from latent_assets.recipe.sections.factories import FactorySettings
from latent_assets.recipe.sections.models import VaeSettings


def as_plain(value: Any) -> Any:
    """Convert settings, paths, tuples, numpy values and functions to plain YAML values."""
    if isinstance(value, BaseModel):
        return as_plain(value.model_dump(exclude_unset=True))
    if isinstance(value, Mapping):
        return {key: as_plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain(entry) for entry in value]
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if type(value).__module__ == "numpy":
        return value.tolist()
    if inspect.isfunction(value) or inspect.isclass(value):
        return f"{value.__module__}:{value.__qualname__}"
    return value


def overlay(base: Mapping[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `top` into a copy of `base`, recursively. A list is replaced as a whole."""
    merged = dict(base)
    for key, value in top.items():
        if key == "vae" and value is None and key in base:
            continue  # A null must not undo `vae: none`.
        # A section with every line in it commented out is None, and overrides nothing.
        if isinstance(value, Mapping | None) and isinstance(below := base.get(key), Mapping):
            if key == "vae" and value:
                below = {k: v for k, v in below.items() if k not in _replaced_keys(below, value)}
            if (
                key == "source"
                and value
                and value.get("factory") not in (None, below.get("factory"))
            ):
                below = {}
            if key in ("image", "video") and value and "size" in value:
                below = {k: v for k, v in below.items() if k != "resolution"}
            value = overlay(below, value or {})
        merged[key] = value
    return merged


def _replaced_keys(below: Mapping[str, Any], vae: Mapping[str, Any]) -> set[str]:
    """Return the keys to drop from `below` if `vae` switches to another factory or to a model."""
    if vae.get("factory") not in (None, below.get("factory")):
        return {"model", *VaeSettings.not_for_factories, *FactorySettings.model_fields}
    return set(FactorySettings.model_fields) if "model" in vae else set()


def without(
    settings: Mapping[str, Any], removed: Mapping[str, Any], if_equal: bool = False
) -> dict[str, Any]:
    """Return the settings without the fields in `removed`. With `if_equal`, values must match."""
    rest = {}
    for key, value in settings.items():
        if isinstance(value, Mapping) and isinstance(removed.get(key), Mapping):
            if section := without(value, removed[key], if_equal):
                rest[key] = section
        elif key not in removed or (if_equal and value != removed[key]):
            rest[key] = value
    return rest
