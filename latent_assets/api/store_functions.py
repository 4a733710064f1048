"""`status`, `verify`, `gc`, `export` and `preview` work on a store, and need no recipe."""

from collections.abc import Sequence
from dataclasses import asdict

from latent_assets.api.arguments import (
    PathLike,
    StoreLike,
    as_store,
    integer,
    local_path,
    source_locations,
    store_path,
)
from latent_assets.api.host import temporary_settings
from latent_assets.api.progress import ProgressArgument, ProgressMeter, progress_listener
from latent_assets.api.reports import GcReport, PreviewReport, StatusReport, VerifyReport
from latent_assets.errors import DamagedStoreError, Lines, RecipeError, abridge, get_logger
from latent_assets.formats import ExportOptions, ExportReport, export_store, require_outside
from latent_assets.pipeline import store_status
from latent_assets.previews import median_psnr, preview_store
from latent_assets.recipe.file_names import with_paths_as_system_names
from latent_assets.store import Ledger, collect_garbage, verify_store

logger = get_logger(__name__)

MAX_LABEL = 2**62
MAX_PREVIEW_SAMPLES = 64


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
        return StatusReport(**store_status(store_path(store)))


def verify(
    store: StoreLike, *, repair: bool = False, progress: ProgressArgument = True
) -> VerifyReport:
    """Check every stored byte that a reader or a later run could use.

    Args:
        store: A path, a URL or a `Store`.
        repair: Whether to mark the damaged parts, so that the next run writes them again. Damage
            then gives a warning and a report that is false, and no exception.
        progress: True shows a progress bar, False shows none, and a function is called with each
            `Progress` event.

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
    path = store_path(store)
    with temporary_settings(progress is True):
        with progress_listener(progress) as listener:
            damage = verify_store(path, repair=repair, progress=ProgressMeter(listener).count)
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
    keep = integer(keep, "keep", 1)
    with temporary_settings():
        ledger = Ledger(store_path(store))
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
    progress: ProgressArgument = True,
) -> ExportReport:
    """Write a store in the format of another tool's trainer. The files appear only when complete.

    Args:
        store: A path or a URL, whose published snapshot is exported, or a `Store`, whose own is.
        format: "repa", "edm2", "safetensors", "npz", "audio-npy", "sa1b-npy" or "webdataset".
        out: The local output folder. For "edm2" it may be a `.zip` file.
        seed: The seed of the noise and the order, in the formats that hold sampled latents.
        default_label: The label of the samples that have none.
        source: Where the source is now, if it has moved. Only "repa" reads it.
        split: The name of the split's folder, in the place of the recipe's `split`.
        progress: True shows a progress bar, False shows none, and a function is called with each
            `Progress` event.

    Returns:
        The path of the result, and how many samples it holds.

    Raises:
        RecipeError: An argument is wrong, or the format is for another kind of sample.
        ExportError: The store lacks something that the format needs, or the result exists already.
        StoreError: The store has no published snapshot, or is damaged.

    Example:
        >>> la.export("train.zarr", format="npz", out="cache").samples
        1000
    """
    if default_label is not None:
        default_label = integer(default_label, "default_label", 0, MAX_LABEL)
    options = ExportOptions(
        integer(seed, "seed", 0), default_label, source_locations(source), split
    )
    with temporary_settings(progress is True), progress_listener(progress) as listener:
        opened, path, meter = as_store(store), local_path(out, "`out`"), ProgressMeter(listener)
        return export_store(opened, format, path, options, lambda _, total: meter.count(1, total))


def preview(
    store: StoreLike,
    out: PathLike | None = None,
    *,
    samples: int = 6,
    source: PathLike | Sequence[PathLike] | None = None,
) -> PreviewReport:
    """Draw inputs beside their reconstructions and feature maps, and the channels' statistics.

    Args:
        store: A path or a URL, whose published snapshot is drawn, or a `Store`, whose own is.
        out: A local PNG file to write the picture to.
        samples: How many samples to show, from 1 to 64.
        source: Where the source is now, if it has moved.

    Returns:
        The picture as `image`, and the PSNR of each reconstruction. A notebook shows the picture.

    Raises:
        RecipeError: An argument is wrong, or `out` lies in the store or its source.
        StoreError: The store has no published snapshot, or is damaged.

    Example:
        >>> la.preview("train.zarr", "preview.png").median_psnr
        26.3
    """
    samples, moved = integer(samples, "samples", 1, MAX_PREVIEW_SAMPLES), source_locations(source)
    path = None if out is None else local_path(out, "`out`")
    if path and path.suffix.lower() != ".png":
        raise RecipeError(f"`out` is {path}, but the picture is a PNG. End its name in .png.")
    with temporary_settings():
        opened = as_store(store)
        if path:
            recorded = with_paths_as_system_names(opened.snapshot.recipe)["source"]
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
