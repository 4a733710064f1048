"""This module checks that a store suits a format, and then has the format's writer export it."""

from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from latent_assets.errors import ExportError, RecipeError, get_logger
from latent_assets.formats.contract import ExportOptions, Format, Rows
from latent_assets.formats.destinations import is_zip, require_outside, staged
from latent_assets.formats.table import find_format
from latent_assets.media import MANIFEST
from latent_assets.recipe import preset_settings
from latent_assets.recipe.file_names import (
    source_locations,
    system_name_of,
    with_paths_as_system_names,
)
from latent_assets.store import Store

logger = get_logger(__name__)


class ExportReport(NamedTuple):
    """`export` returns this report.

    Attributes:
        path: The folder or zip file that was written, which may lie below `out`.
        samples: How many samples the export holds.
        left_out: How many of the store's samples the format has no place for.

    Example:
        >>> la.export("train.zarr", "safetensors", "/data/erw").path
        PosixPath('/data/erw/train_256')
    """

    path: Path
    samples: int
    left_out: int

    def as_dict(self) -> dict[str, Any]:
        """Return the report as plain data, exactly as the command prints it with `--json`."""
        return self._asdict() | {"path": str(self.path)}


def export_store(
    store: Store,
    format_name: str,
    out: Path,
    options: ExportOptions,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> ExportReport:
    """Export the store's snapshot. `on_progress` gets the rows written and their total."""
    format = find_format(format_name)
    if options.view is not None or store.views:
        store = store.view(options.view)
    _refuse_unusable(store, format_name, format)
    _warn_of_unusual_settings(store, format)
    if any(any(table.captions) for table in store.tables()):
        logger.warning("%s has no place for captions or their embeddings.", format_name)
    if is_zip(out) and not format.may_be_zip:
        raise RecipeError(f"the trainer of {format_name} cannot read a zip. Name a folder.")
    path, rows = _result_path(store, format, out, options), Rows(store, options, on_progress)
    with staged(path) as destination:
        format.write(rows, destination)
        # No trainer reads the manifest, but nothing else says what made the files, or from what.
        manifest = {
            "format": format_name,
            "seed": options.seed,
            "columns": [column.model_dump() for column in store.snapshot.columns],
            "keys": rows.written_keys,
        }
        destination.write_json(MANIFEST, manifest)
    return ExportReport(path, len(rows.written_keys), len(store) - len(rows.written_keys))


def _refuse_unusable(store: Store, format_name: str, format: Format) -> None:
    if not store.has_moments:
        raise ExportError(
            f"{store.path} was made with `vae: none`, but the format {format_name} holds latents. "
            "Name a VAE in the recipe and run it again, which encodes only the moments."
        )
    conventions = store.moments_column.conventions
    if store.moments_column.is_discrete:
        raise ExportError(
            f"{store.path} holds a tokenizer's integer codes, but the format {format_name} needs a "
            "VAE's mean and variance. Read the codes with `LatentDataset` or `Store.read`."
        )
    if store.moments_column.has_buckets:
        raise RecipeError(
            f"{store.title} has buckets, but the trainer of {format_name} takes squares."
        )
    is_audio = "sampling_rate" in conventions
    if is_audio != ("audio" in preset_settings(format.presets[0])):
        medium = "audio" if is_audio else "images"
        raise RecipeError(f"{store.path} holds {medium}, but the format {format_name} does not.")


def _warn_of_unusual_settings(store: Store, format: Format) -> None:
    def compare(name: str, value: object, usual: list[Any]) -> None:
        if value not in usual:
            listed = " or ".join(dict.fromkeys(map(str, usual)))
            logger.warning(
                "The store's %s is %s, but this trainer usually has %s.", name, value, listed
            )

    presets = [preset_settings(name) for name in format.presets]
    conventions = store.moments_column.conventions
    models = [PurePath(preset["vae"]["model"]).name for preset in presets]
    compare("model", PurePath(conventions["model"]).name, [*models, *format.other_models])
    if "size" in conventions:
        compare("size", conventions["size"], [preset["image"]["size"] for preset in presets])
        ranges = [preset["vae"].get("pixel_range", [-1, 1]) for preset in presets]
        compare("pixel_range", conventions["pixel_range"], ranges)
    if format.has_features:
        compare("list of features", store.feature_names, [preset["features"] for preset in presets])
        for name in store.feature_names:
            output = store.column(f"features/{name}").conventions.get("output", "patches")
            compare(f"output of {name}", output, ["patches"])


def _result_path(store: Store, format: Format, out: Path, options: ExportOptions) -> Path:
    recipe = with_paths_as_system_names(store.snapshot.recipe)
    split = options.split or system_name_of(recipe["split"] or "") or format.default_split
    size = store.moments_column.conventions.get("size")
    path = out.absolute() / format.subfolder.format(split=PurePath(split).name, size=size)
    require_outside(
        path, [store.path, *source_locations(store.snapshot.recipe), *(options.source or [])]
    )
    return path
