"""Writes a store's published snapshot in another tool's format."""

import json
import logging
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from latent_assets.errors import RecipeError
from latent_assets.formats.contract import ExportOptions, Rows
from latent_assets.formats.destinations import is_zip, require_outside, staged
from latent_assets.formats.table import Format, find_format
from latent_assets.media import MANIFEST
from latent_assets.recipe import preset_settings
from latent_assets.recipe.file_names import system_name_of, with_paths_as_system_names
from latent_assets.store import Store

logger = logging.getLogger(__name__)


class ExportReport(NamedTuple):
    path: Path
    samples: int
    left_out: int


def export_store(
    store: Store,
    format_name: str,
    out: Path,
    options: ExportOptions,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> ExportReport:
    described = find_format(format_name)
    if store.column("moments").conventions.get("crop") == "bucket":
        raise RecipeError(
            f"{store.path} has buckets, but the trainer of {format_name} takes squares."
        )
    rows = Rows(store, options, on_progress)
    _compare_with_the_usual(store, format_name, described)
    if any(any(table.captions) for table in store.tables()):
        logger.warning("%s has no place for captions or their embeddings.", format_name)
    path = _result_path(rows, out, format_name, described)
    with staged(path) as destination:
        described.write(rows, destination)
        # No trainer reads it. Without it, nothing would say what made the files, or from what.
        manifest = {
            "format": format_name,
            "seed": options.seed,
            "columns": [column.model_dump() for column in store.snapshot.columns],
            "keys": rows.written,
        }
        with destination.open(MANIFEST) as file:
            file.write(json.dumps(manifest).encode())
    return ExportReport(path, len(rows.written), len(store) - len(rows.written))


def _result_path(rows: Rows, out: Path, format_name: str, described: Format) -> Path:
    if is_zip(out) and not described.may_be_zip:
        raise RecipeError(f"the trainer of {format_name} cannot read a zip. Name a folder.")
    store = rows.store
    recipe = with_paths_as_system_names(store.snapshot.recipe)
    named = rows.options.split or system_name_of(recipe["split"] or "") or described.default_split
    split = PurePath(named).name
    size = store.column("moments").conventions.get("size")
    path = out.absolute() / described.subfolder.format(split=split, size=size)
    require_outside(path, [store.path, *recipe["source"]])
    return path


def _compare_with_the_usual(store: Store, format_name: str, described: Format) -> None:
    presets = [preset_settings(name) for name in described.presets]
    found = store.column("moments").conventions
    is_audio = "sampling_rate" in found
    if is_audio != ("audio" in presets[0]):
        medium = "audio" if is_audio else "images"
        raise RecipeError(f"{store.path} holds {medium}, but the format {format_name} does not.")

    def compare(name: str, value: object, usual: list[Any]) -> None:
        if value not in usual:
            listed = " or ".join(dict.fromkeys(map(str, usual)))
            logger.warning(
                "The store's %s is %s, but this trainer usually has %s.", name, value, listed
            )

    models = [PurePath(preset["vae"]["model"]).name for preset in presets]
    compare("model", PurePath(found["model"]).name, [*models, *described.other_models])
    if not is_audio:
        compare("size", found["size"], [preset["image"]["size"] for preset in presets])
        ranges = [preset["vae"].get("pixel_range", [-1, 1]) for preset in presets]
        compare("pixel_range", found["pixel_range"], ranges)
    if described.has_features:
        compare("list of features", store.feature_names, [preset["features"] for preset in presets])
