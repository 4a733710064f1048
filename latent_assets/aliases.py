"""The names that inner packages exported in earlier releases keep working through this module.

Each use of such a name gives a `DeprecationWarning` that says what has replaced it. Nothing else in
the package uses them.
"""

import inspect
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, NamedTuple

# For each package, this maps a released name to today's name in that package.
_RENAMED = {
    "media": {"Frame": "CropBox"},
    "models": {"Encoded": "EncodedBatch"},
    "pipeline": {
        "Job": "PreparedRecipe",
        "open_job": "prepare_run",
        "planned_job": "prepare_planned_run",
        "preview_job": "prepare_dry_run",
    },
    "pipeline.fleet": {
        "LocalSeat": "LocalSlot",
        "local_seats": "local_slots",
        "ray_seats": "ray_slots",
    },
    "previews": {"Examiner": "PreviewBuilder"},
    "remote": {"Address": "PathOrUrl", "address_of": "as_path_or_url"},
    "sources": {"Origin": "SourceContext", "Place": "SourcePath", "Rules": "SourceOptions"},
    "store": {"Collection": "GcReport"},
}
RENAMED_ARGUMENTS = {"job": "prepared"}


class _Encoded(NamedTuple):
    values: Any
    stats: Any
    precision: str
    seconds: float = 0.0

    @staticmethod
    def joined(parts: Sequence["_Encoded"]) -> "_Encoded":
        from latent_assets.models import EncodedBatch, Usage

        batches = [EncodedBatch(v, s, Usage(frozenset(p.split(", "))), t) for v, s, p, t in parts]
        whole = EncodedBatch.joined(batches)
        return _Encoded(whole.values, whole.stats, whole.precision, whole.seconds)


# These stand in for the released names whose successors take other arguments.
_ADAPTERS: dict[str, object] = {"Encoded": _Encoded}


def keep_released_names(package_name: str) -> None:
    """Make a package answer to its released names. Its `__init__` calls this last."""
    package = sys.modules[package_name]
    renamed = _RENAMED.get(package_name.removeprefix("latent_assets."), {})
    for name in package.__all__:
        setattr(package, name, _with_released_arguments(getattr(package, name)))

    def find_released_name(name: str) -> object:
        if name not in renamed:
            raise AttributeError(f"module {package_name!r} has no attribute {name!r}")
        _warn(f"{package_name}.{name}", renamed[name])
        return _ADAPTERS.get(name) or getattr(package, renamed[name])

    vars(package).update(__getattr__=find_released_name, __all__=[*package.__all__, *renamed])


def _with_released_arguments(exported: Any) -> Any:
    """Let a function or a constructor take its arguments under their released names too."""
    if inspect.isclass(exported) and inspect.isfunction(
        constructor := vars(exported).get("__init__")
    ):
        exported.__init__ = _with_released_arguments(constructor)  # type: ignore[method-assign]
    if not inspect.isfunction(exported):
        return exported
    parameters = inspect.signature(exported).parameters
    renamed = {old: new for old, new in RENAMED_ARGUMENTS.items() if new in parameters}
    return _renaming_arguments(exported, renamed) if renamed else exported


def _renaming_arguments(function: Callable[..., Any], renamed: dict[str, str]) -> Any:
    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        for old in renamed.keys() & keywords.keys():
            _warn(f"The argument {old} of {function.__qualname__}", renamed[old])
            keywords[renamed[old]] = keywords.pop(old)
        return function(*arguments, **keywords)

    return call


def _warn(old: str, new: str) -> None:
    warnings.warn(f"{old} is deprecated. Use {new}.", DeprecationWarning, stacklevel=3)
