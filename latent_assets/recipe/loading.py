"""This module turns a YAML file or a mapping, and a caller's overrides, into a checked recipe."""

import os
import re
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from latent_assets.errors import RecipeError
from latent_assets.recipe.fields import EXPONENT_NOTATION
from latent_assets.recipe.file_names import respell_locations, text_of, with_paths_as_system_names
from latent_assets.recipe.messages import explain, warn_of_null_vae
from latent_assets.recipe.overlays import as_plain, overlay
from latent_assets.recipe.schema import Recipe
from latent_assets.recipe.user_files import MAX_NESTING, decode_text, read_file_or_pipe
from latent_assets.remote.urls import is_url

MAX_RECIPE_BYTES = 2**20

# Copying from a web page can leave no-break spaces in the indentation, or after a key's colon.
_NO_BREAK_SPACE_IN_SYNTAX = re.compile(r"^[ \t-]*(\w+: *)?\xa0", re.MULTILINE)
_FIXES = {
    r"'\t'": " Use spaces, not tabs.",
    "escape": " Write a path with forward slashes, or in single quotes.",
}
_TOO_DEEP = f"the recipe is nested too deeply, as the limit is {MAX_NESTING} levels"


def as_recipe(
    recipe: str | os.PathLike[str] | Mapping[str, Any] | Recipe | None,
    overrides: Mapping[str, Any] | None = None,
) -> Recipe:
    """Build a validated `Recipe` from any kind of argument that the Python API accepts.

    Args:
        recipe: The path of a YAML file, a mapping with the same keys, or a `Recipe`. None is
            allowed if the overrides give `source` and `store`.
        overrides: Settings that replace the recipe's, field by field. A new `preset` replaces only
            what the old one gave. As on the command line, a relative `source`, `store` or
            `label_map` given here starts at the working directory.

    Raises:
        RecipeError: The file cannot be read, or a setting is wrong.

    Example:
        >>> as_recipe("recipe.yaml", {"image": {"size": 512}}).image.size
        512
    """
    changes = as_plain(overrides or {})
    for key in changes.keys() & {"source", "store", "label_map"}:
        changes[key] = _from_working_directory(changes[key])
    if isinstance(recipe, str | os.PathLike):
        return load_recipe(Path(os.path.expanduser(recipe)), changes)
    if isinstance(recipe, Recipe):
        if not changes:
            return recipe
        return _validate(_with_overrides(recipe.own_settings(), changes), recipe.folder)
    if not isinstance(recipe, Mapping | None):
        raise RecipeError(f"the recipe is {recipe!r:.60}. Give a path, a mapping or a Recipe.")
    return load_recipe(None, _with_overrides(as_plain(recipe or {}), changes))


def load_recipe(path: Path | None, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Merge the preset, the file and `overrides` field by field, the later taking precedence.

    Relative paths start at the file's folder, or at the working directory if there is no file.
    """
    # Command-line arguments use the locale's encoding, whereas a recipe file uses UTF-8.
    changes = respell_locations(as_plain(overrides or {}), text_of)
    if isinstance(changes.get("split"), str):
        changes["split"] = text_of(changes["split"])
    if isinstance(changes.get("exclude"), list):
        changes["exclude"] = [text_of(p) if isinstance(p, str) else p for p in changes["exclude"]]
    settings = _with_overrides(_read_yaml(path) if path else {}, changes)
    settings = with_paths_as_system_names(settings)
    if path:
        return _validate(settings, path.absolute().parent, f"{path}: ")
    return _validate(settings, Path.cwd())


def _with_overrides(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    if overrides.get("vae", "") is None and settings.get("vae") is not None:
        warn_of_null_vae()  # The merged settings have no null for the validation to warn of.
    return overlay(settings, overrides)


def _validate(settings: dict[str, Any], folder: Path, prefix: str = "") -> Recipe:
    try:
        return Recipe.model_validate(settings, context={"folder": folder})
    except ValidationError as error:
        raise RecipeError(explain(error, prefix)) from None


def _from_working_directory(location: Any) -> Any:
    """Make relative paths absolute, and leave every other value to the validation."""
    if isinstance(location, list):
        return [_from_working_directory(entry) for entry in location]
    if not isinstance(location, str) or not location.strip():
        return location
    expanded = os.path.expanduser(os.path.expandvars(location))
    return location if is_url(expanded) or os.path.isabs(expanded) else str(Path.cwd() / location)


class _UniqueKeyLoader(yaml.SafeLoader):
    """This loader rejects duplicate keys, of which PyYAML would silently keep the last."""

    def construct_document(self, node: yaml.Node) -> Any:
        _check_expansion(node)
        return super().construct_document(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):  # The date 2024-13-01 raises one.
            problem = f"{node.value!r:.40} looks like a date or a number, but is none. Quote it"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"{key.value!r} is given twice", problem_mark=key.start_mark
                )
            seen.add(key.value)
            if key.value == "args":
                _mark_exponents(value)
        return super().construct_mapping(node, deep)


def _mark_exponents(node: yaml.Node) -> None:
    """Tag an unquoted `1e-5` as a float, since a factory's `args` have no schema to coerce it."""
    if isinstance(node, yaml.ScalarNode):
        if not node.style and EXPONENT_NOTATION.fullmatch(node.value):
            node.tag = "tag:yaml.org,2002:float"
        return
    for child in node.value:
        _mark_exponents(child[1] if isinstance(node, yaml.MappingNode) else child)


def _check_expansion(document: yaml.Node) -> None:
    """Check the size and depth limits with YAML aliases expanded, which can grow exponentially."""
    size, waiting = 0, [(document, 0)]
    while waiting:
        node, depth = waiting.pop()
        # A scalar counts with its characters, and a list or a mapping with its entries.
        size += len(node.value)
        if size > MAX_RECIPE_BYTES:
            raise yaml.MarkedYAMLError(
                problem=f"with its aliases written out, the recipe is over the limit of "
                f"{MAX_RECIPE_BYTES:,} bytes. Use fewer aliases"
            )
        if depth > MAX_NESTING:
            raise yaml.MarkedYAMLError(problem=_TOO_DEEP, problem_mark=node.start_mark)
        if isinstance(node, yaml.SequenceNode):
            waiting += [(child, depth + 1) for child in node.value]
        elif isinstance(node, yaml.MappingNode):
            waiting += [(child, depth + 1) for pair in node.value for child in pair]


def _read_yaml(path: Path) -> dict[str, Any]:
    text = _read_text(path)
    if misplaced := _NO_BREAK_SPACE_IN_SYNTAX.search(text):
        raise RecipeError(
            f"{path}, line {_line_at(text, misplaced.end())}: there is a no-break space. "
            "Use plain ones."
        )
    try:
        settings = yaml.load(text, _UniqueKeyLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        fix = next((fix for sign, fix in _FIXES.items() if sign in str(error.problem)), "")
        raise RecipeError(f"{path}{line}: {error.problem}.{fix}") from None
    except yaml.reader.ReaderError as error:
        raise RecipeError(
            f"{path}, line {_line_at(text, error.position)}: there is a control character, "
            f"{text[error.position]!r}. Remove it, and save the recipe as UTF-8."
        ) from None
    except RecursionError:
        raise RecipeError(f"{path}: {_TOO_DEEP}.") from None
    except (ValueError, OverflowError):
        raise RecipeError(f"{path} has an escape that is no character.{_FIXES['escape']}") from None
    if not isinstance(settings, dict):
        raise RecipeError(f"{path} is no recipe: expected lines such as `source: data/train`.")
    return settings


def _read_text(path: Path) -> str:
    try:
        data = read_file_or_pipe(path, MAX_RECIPE_BYTES + 1)
        if len(data) > MAX_RECIPE_BYTES:
            raise RecipeError(
                f"{path} is over the limit of {MAX_RECIPE_BYTES:,} bytes for a recipe. "
                "Is it the right file? A folder or a pattern can stand for many sources."
            )
        return decode_text(data)
    except OSError as error:
        raise RecipeError(f"cannot read the recipe {path}: {error.strerror}.") from None
    except UnicodeError:
        raise RecipeError(f"{path} is not UTF-8 text. Save the recipe as UTF-8.") from None


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1
