"""This module checks that a store suits a format, and then has the format's writer export it."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from latent_assets.errors import RecipeError, get_logger
from latent_assets.formats.contract import ExportOptions, Format, Rows
from latent_assets.formats.destinations import is_zip, require_outside, staged
from latent_assets.formats.needs import refuse_unfit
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


class _Counts(NamedTuple):
    path: Path
    samples: int
    left_out: int


class ExportReport(_Counts):
    """`export` returns this report, which unpacks as its first three attributes.

    Attributes:
        path: The folder or zip file that was written, which may lie below `out`.
        samples: How many samples the export holds.
        left_out: How many of the store's samples the format has no place for.
        flags: The arguments that make the trainer read the export, for "kohya" and "musubi".
        dropped: The store's other contents that the format has no place for, such as "repeats".

    Example:
        >>> la.export("train.zarr", "safetensors", "/data/erw").path
        PosixPath('/data/erw/train_256')
    """

    flags: Sequence[str] = ()
    dropped: Sequence[str] = ()

    def as_dict(self) -> dict[str, Any]:
        """Return the report as plain data, exactly as the command prints it with `--json`."""
        lists = {"flags": list(self.flags), "dropped": list(self.dropped)}
        return self._asdict() | {"path": str(self.path)} | lists


def export_store(
    store: Store,
    format_name: str,
    out: Path,
    options: ExportOptions,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> ExportReport:
    """Export the store's snapshot. `on_progress` gets the rows written and their total."""
    format, views = find_format(format_name), store.snapshot.recipe.get("views", {})
    if options.view is not None or store.views:
        store = store.view(options.view)
    refuse_unfit(store, format_name, format, views)
    _warn_of_unusual_settings(store, format)
    if is_zip(out) and not format.may_be_zip:
        raise RecipeError(f"the trainer of {format_name} cannot read a zip. Name a folder.")
    path, rows = _result_path(store, format, out, options), Rows(store, options, on_progress)
    with staged(path) as destination:
        flags = format.write(rows, destination)
        # No trainer reads the manifest, but nothing else says what made the files, or from what.
        manifest = {
            "format": format_name,
            "seed": options.seed,
            "columns": [column.model_dump() for column in store.snapshot.columns],
            "keys": rows.written_keys,
        }
        destination.write_json(MANIFEST, manifest | {"flags": flags} if flags else manifest)
    report = ExportReport(path, len(rows.written_keys), len(store) - len(rows.written_keys))
    report.flags, report.dropped = flags or [], [*_dropped(rows, format), *rows.dropped]
    if report.dropped:
        listed = ", ".join(report.dropped)
        logger.warning("%s has no place for %s. The export goes without.", format_name, listed)
    return report


def _dropped(rows: Rows, format: Format) -> Iterator[str]:
    """Name what the store has beyond the format, which includes every column that was not read."""
    store = rows.store
    yield from (extra for extra in rows.extras if extra not in format.holds)
    # A trainer takes what it needs of a text encoder, such as CLIP's pooled output alone.
    read = [store.column(name) for name in rows.columns_read]
    encoders_read = {column.name.partition("/")[2] for column in read if column.is_of_captions}
    trains_without_features = not preset_settings(format.presets[0]).get("features")
    for column in store.snapshot.columns:
        if column.is_of_captions:
            is_dropped = column.kind == "text" and column.name[len("text/") :] not in encoders_read
        else:
            is_dropped = column.name not in rows.columns_read
        # REPA computes its features while it trains, from the crops that its export has.
        if is_dropped and (column.kind != "features" or trains_without_features):
            yield column.name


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
        if not store.moments_column.has_buckets:  # A trainer that has buckets takes any size.
            sizes = [preset["image"]["size"] for preset in presets]
            compare("size", conventions["size"], sizes)
        ranges = [preset["vae"].get("pixel_range", [-1, 1]) for preset in presets]
        compare("pixel_range", conventions["pixel_range"], ranges)
    if "fps" in conventions:
        compare("fps", conventions["fps"], [p["video"]["fps"] for p in presets if "video" in p])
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
    partners = filter(None, [*recipe.get("controls", ()), recipe.get("mask")])
    sources = [*source_locations(store.snapshot.recipe), *(options.source or [])]
    sources += [partner["folder"] for partner in partners if partner.get("folder")]
    require_outside(path, [store.path, *sources])
    return path
