"""The library's `status`, `verify`, `gc`, `export` and `preview` need a store, but no recipe."""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict
from numbers import Integral
from pathlib import Path

from latent_assets.api.host import temporary_settings
from latent_assets.api.progress import ProgressArgument, ProgressMeter
from latent_assets.api.reports import GcReport, PreviewReport, StatusReport, VerifyReport
from latent_assets.errors import DamagedStoreError, Lines, RecipeError, abridge, get_logger
from latent_assets.formats import ExportOptions, ExportReport, export_store, require_outside
from latent_assets.pipeline import store_status
from latent_assets.previews import median_psnr, preview_store
from latent_assets.recipe.file_names import source_locations
from latent_assets.remote import PathOrUrl, as_path_or_url, is_url
from latent_assets.store import Ledger, Store, collect_garbage, open_store, verify_store

logger = get_logger(__name__)

PathLike = str | os.PathLike[str]
StoreLike = PathLike | Store

_MAX_LABEL = 2**62
_MAX_PREVIEW_SAMPLES = 64


def status(store: StoreLike) -> StatusReport:
    """Summarize a store's coverage, columns, rejects and statistics, also during a run.

    Args:
        store: A path, a URL or a `Store`. The report is always of the newest snapshot.

    Returns:
        The summary, which needs neither the source nor the models.

    Raises:
        StoreError: There is no store at that place.

    Example:
        >>> la.status("train.zarr").rejects
        {'cat/7.jpg': 'the file is empty'}
    """
    with temporary_settings():
        return StatusReport(**store_status(_store_path(store)))


def verify(
    store: StoreLike, *, repair: bool = False, progress: ProgressArgument = True
) -> VerifyReport:
    """Check every stored byte that a reader or a later run could use.

    Args:
        store: A path, a URL or a `Store`.
        repair: Whether to mark the damaged parts, so that the next run writes them again. Damage
            then gives a warning and a report that is false, and no exception.
        progress: True for a bar, False for none, or a function that takes each `Progress` event.

    Returns:
        A report that is true if the store is undamaged.

    Raises:
        DamagedStoreError: The store is damaged, and `repair` is False. The exception's
            `report.damage` names every damaged part.
        StoreError: There is no store at that place.

    Example:
        >>> la.verify("train.zarr")
        VerifyReport(ok=True, damage=[])
    """
    path = _store_path(store)
    with temporary_settings(progress is True):
        with ProgressMeter(progress) as meter:
            damage = verify_store(path, repair=repair, progress=meter.count)
        report = VerifyReport(ok=not damage, damage=damage)
        if damage and not repair:
            fix = "To mend it, call `verify` with repair=True, and then run the recipe."
            listed = abridge(damage, separator="; ")
            error = DamagedStoreError(Lines(f"{path} is damaged: {listed}.", fix))
            error.report = report
            raise error
        if damage:
            logger.warning("%s is damaged. The damage is marked. Run the recipe to mend it.", path)
        return report


def gc(
    store: StoreLike, *, keep: int = 2, unpublished: bool = False, dry_run: bool = False
) -> GcReport:
    """Remove superseded results and what crashes left behind. A run may be at work meanwhile.

    Args:
        store: A path, a URL or a `Store`.
        keep: How many snapshots to keep, at least 1. A trainer may still be reading an older one.
        unpublished: Whether to remove the work of unfinished runs too.
        dry_run: Whether to only count what would be removed.

    Returns:
        The number and the size of the removed files.

    Raises:
        RecipeError: `keep` is less than 1.
        StoreError: There is no store at that place, or its published snapshot is damaged.

    Example:
        >>> la.gc("train.zarr", keep=1).kept_snapshots
        [3]
    """
    keep = _integer(keep, "keep", 1)
    with temporary_settings():
        ledger = Ledger(_store_path(store))
        removed = collect_garbage(ledger, keep=keep, unpublished=unpublished, dry_run=dry_run)
        return GcReport(**asdict(removed), dry_run=dry_run)


def export(
    store: StoreLike,
    format: str,
    out: PathLike,
    *,
    seed: int = 0,
    default_label: int | None = None,
    source: PathLike | Sequence[PathLike] | None = None,
    split: str | None = None,
    view: str | None = None,
    progress: ProgressArgument = True,
) -> ExportReport:
    """Write a store in the format of another tool's trainer. The files appear only when complete.

    Args:
        store: A path or a URL to export the published snapshot, or a `Store` to export its own.
        format: "repa", "edm2", "safetensors", "npz", "audio-npy", "sa1b-npy", "webdataset",
            "kohya", "musubi" or "lightningdit".
        out: The local output folder. For "edm2" it may be a `.zip` file.
        seed: The seed of the noise and the order, in the formats that hold sampled latents.
        default_label: The label of the samples that have none.
        source: Where the source is now, if it has moved. Only "repa" and "kohya" read it.
        split: The name of the split's folder, in the place of the recipe's `split`.
        view: The name of the view to export. The default is the recipe's own `image`.
        progress: True for a bar, False for none, or a function that takes each `Progress` event.

    Returns:
        The path of the result, how many samples it holds, the trainer's `flags`, and what was
        `dropped` because the format has no place for it.

    Raises:
        RecipeError: An argument is wrong, or the format is for another kind of sample.
        ExportError: The result exists already, or the store lacks something that the format needs.
            The message then has the recipe lines that would fit.
        SourceError: A file that the format takes from the source has changed since it was encoded.
        StoreError: The store has no published snapshot, or is damaged.

    Example:
        >>> la.export("train.zarr", format="npz", out="cache").samples
        1000
    """
    if default_label is not None:
        default_label = _integer(default_label, "default_label", 0, _MAX_LABEL)
    seed = _integer(seed, "seed", 0)
    options = ExportOptions(seed, default_label, _source_locations(source), split, view)
    with temporary_settings(progress is True), ProgressMeter(progress) as meter:
        opened, path = _as_store(store), local_path(out, "`out`")
        return export_store(opened, format, path, options, lambda _, total: meter.count(1, total))


def preview(
    store: StoreLike,
    out: PathLike | None = None,
    *,
    samples: int = 6,
    source: PathLike | Sequence[PathLike] | None = None,
    view: str | None = None,
) -> PreviewReport:
    """Draw inputs beside their reconstructions and feature maps, and the channels' statistics.

    Args:
        store: A path or a URL to draw the published snapshot, or a `Store` to draw its own.
        out: A local PNG file to write the picture to.
        samples: How many samples to show, from 1 to 64.
        source: Where the source is now, if it has moved.
        view: The name of the only view to draw. The default draws all, one below the other.

    Returns:
        The picture as `image`, and the PSNR of each reconstruction in its first view. A notebook
        shows the picture.

    Raises:
        RecipeError: An argument is wrong, or `out` lies in the store or its source.
        StoreError: The store has no published snapshot, or is damaged.

    Example:
        >>> la.preview("train.zarr", "preview.png").median_psnr
        26.3
    """
    samples = _integer(samples, "samples", 1, _MAX_PREVIEW_SAMPLES)
    moved = _source_locations(source)
    path = None if out is None else local_path(out, "`out`")
    if path and path.suffix.lower() != ".png":
        raise RecipeError(f"`out` is {path}, but the picture is a PNG. End its name in .png.")
    with temporary_settings():
        opened = _as_store(store) if view is None else _as_store(store).view(view)
        if path:
            recorded = source_locations(opened.snapshot.recipe)
            require_outside(path, [opened.path, *(moved or recorded)])
        image, examples = preview_store(opened, samples, moved)
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path, "PNG")
    return PreviewReport(
        path=str(path) if path else None,
        psnr={example.key: example.psnr for example in examples},
        median_psnr=median_psnr(examples),
        image=image,
    )


def _store_path(store: StoreLike) -> PathOrUrl:
    return store.path if isinstance(store, Store) else as_path_or_url(store)


def _as_store(store: StoreLike) -> Store:
    """Open the published snapshot, unless the caller has already opened one."""
    return store if isinstance(store, Store) else open_store(store)


def local_path(location: PathLike, name: str) -> Path:
    """Return an absolute path. A URL is refused, as it would pass for a folder called `s3:`."""
    if is_url(location):
        raise RecipeError(f"{name} is a URL, but must be a local path. Copy the files.")
    return Path(location).expanduser().absolute()


def _source_locations(source: PathLike | Sequence[PathLike] | None) -> list[str] | None:
    if not source:
        return None
    locations = [source] if isinstance(source, str | os.PathLike) else source
    return [str(as_path_or_url(location)) for location in locations]


def _integer(value: object, name: str, lowest: int, highest: float = math.inf) -> int:
    if not (isinstance(value, Integral) and lowest <= int(value) <= highest):
        bounds = f"of {lowest} or more" if highest == math.inf else f"from {lowest} to {highest:,}"
        raise RecipeError(f"`{name}` is {value!r}, but must be an integer {bounds}.")
    return int(value)
