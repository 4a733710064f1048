"""This module checks a recipe's `views`, each of which overrides some keys of `image`.

A recipe keeps only the overriding keys, so a view follows any later change to the rest of `image`.
A validator's message continues a sentence that starts with the name of the key.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any

from pydantic import BeforeValidator, ValidationInfo

from latent_assets.conventions import MAIN_VIEW
from latent_assets.errors import RecipeError
from latent_assets.recipe.sections.images import ImageSettings, keys_of_other_crops

# A name is a folder in the store, where 32 hex digits would pass for a fingerprint.
_MAX_NAME_LENGTH = 30
_EXAMPLE = "`views: {large: {size: 512}}`"


def overridden(image: ImageSettings, overrides: Mapping[str, Any]) -> ImageSettings:
    """Return a view's settings. A view inherits only those keys of `image` that its crop uses."""
    unused = keys_of_other_crops(str(overrides.get("crop", image.crop)))
    if "size" in overrides:
        unused.add("resolution")
    inherited = image.model_dump(exclude=unused)
    return ImageSettings.model_validate(inherited | dict(overrides))


@contextmanager
def naming_the_view(view: str) -> Iterator[None]:
    """Add the view to an error about `image`, whose keys the view may have overridden."""
    try:
        yield
    except RecipeError as error:
        if view == MAIN_VIEW:
            raise
        raise RecipeError(f"in the view {view}, {error}") from None


def _with_checked_names(views: Any) -> dict[str, Any] | None:
    if views is None or views in ({}, []):
        return None
    if not isinstance(views, dict):
        raise ValueError(f"is {views!r:.60}, but should name each view, as in {_EXAMPLE}.")
    spelling: dict[str, str] = {}
    for key in views:
        if type(key) not in (str, int):
            raise ValueError(f"has a name that YAML reads as {key}. Put it in quotes.")
        name = str(key)
        if not re.fullmatch(r"[A-Za-z0-9][\w-]*", name, re.ASCII) or len(name) > _MAX_NAME_LENGTH:
            raise ValueError(
                f"has the name {name!r:.60}. Use up to {_MAX_NAME_LENGTH} letters, digits, '_' and "
                "'-', and start with a letter or a digit."
            )
        if name in ImageSettings.model_fields and not isinstance(views[key], dict | None):
            raise ValueError(f"has `{name}` in the place of a view's name. Write {_EXAMPLE}.")
        if name.lower() in spelling:
            raise ValueError(
                f"has both {spelling[name.lower()]!r} and {name!r}, which some file systems take "
                "for one folder. Rename one."
            )
        spelling[name.lower()] = name
    return {str(key): overrides for key, overrides in views.items()}


def _as_overrides(overrides: Any, info: ValidationInfo) -> Any:
    if not (isinstance(overrides, dict) and overrides):
        found = "empty" if overrides in (None, {}) else f"{overrides!r:.60}"
        raise ValueError(f"is {found}, but should hold keys of `image`, as in {_EXAMPLE}.")
    if "image" not in info.data:  # The error in `image` is reported by itself.
        return overrides
    return overridden(info.data["image"], overrides).model_dump(include=set(overrides))


_Overrides = Annotated[dict[str, Any], BeforeValidator(_as_overrides)]
Views = Annotated[dict[str, _Overrides] | None, BeforeValidator(_with_checked_names)]
