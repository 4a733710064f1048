"""A forecast says what a run would do, and why. Files may be hashed, but nothing is written."""

import time
from dataclasses import asdict
from typing import Any

from latent_assets.conventions import MAIN_VIEW
from latent_assets.errors import ModelError, RecipeError, SourceError
from latent_assets.pipeline.columns.model_pool import ModelPool
from latent_assets.pipeline.columns.table import stages_shown
from latent_assets.pipeline.estimate.dry_run import DryRun, DryRunPool
from latent_assets.pipeline.estimate.duration import estimate_duration
from latent_assets.pipeline.estimate.probing import Probe
from latent_assets.pipeline.estimate.sizing import SizeEstimate
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.reports import Observer


def forecast(
    prepared: PreparedRecipe,
    observer: Observer | None = None,
    *,
    rehash: bool = False,
    timed: bool = False,
) -> dict[str, Any]:
    """Return the data that docs/upkeep.md describes. With `timed`, a few real batches are timed."""
    if timed and prepared.recipe.ray:
        raise RecipeError(
            "--time measures this machine, but the recipe runs on Ray. Call it on one of the "
            "cluster's nodes with `--devices all`, and divide by the number of nodes."
        )
    started = time.perf_counter()
    with DryRunPool(prepared.loader, prepared.recipe.num_workers) as pool:
        dry_run = DryRun(prepared, pool, observer)
        dry_run.assess_shards(rehash, finds_rejects=True)
        models = ModelPool(prepared.recipe)
        size = SizeEstimate(prepared, dry_run.tasks, models, pool, dry_run.contents)
        # A real run starts with the same scan of the source and the store, so its time counts.
        looking = prepared.seconds_preparing + time.perf_counter() - started
        summary = _summary(dry_run, size)
    if not timed:
        return summary
    shards = [task.shard for task in dry_run.tasks if task.shard not in size.probe.broken]
    try:
        duration = estimate_duration(prepared, shards, size.columns)
    except (ModelError, SourceError) as error:
        summary["failures"].append(f"the timed batches failed: {error}")
        return summary | {"seconds": None, "timing": None}
    timing = duration._replace(start_up=looking + duration.start_up)
    return summary | {"seconds": timing.start_up + timing.encoding, "timing": timing._asdict()}


def _contents(dry_run: DryRun, probe: Probe) -> dict[str, Any]:
    """Count the buckets, clips, captions and repeats of the shards that were read or probed."""
    recipe, counts = dry_run.prepared.recipe, dry_run.counts.scaled(1)
    for shard in dry_run.unread & probe.contents.keys():
        counts.add(probe.contents[shard].counts)
    summary = counts.as_data()
    if by_view := {view: counts.buckets_of(view) for view in recipe.views_with_buckets}:
        summary["buckets"] = by_view.pop(MAIN_VIEW, {})
    if by_view:
        summary["view_buckets"] = by_view
    if summary:
        summary["buckets_are_estimate"] = not probe.has_seen_all
    if recipe.video:
        summary["without_clips"] = dry_run.without_rows | probe.rejects
        if not probe.has_seen_all:
            summary["files_probed"] = probe.files_probed
    return summary


def _summary(dry_run: DryRun, size: SizeEstimate) -> dict[str, Any]:
    prepared, recipe = dry_run.prepared, dry_run.prepared.recipe
    withheld = prepared.why_withheld()
    broken = dry_run.broken | size.probe.broken
    failures = [f"shard {shard} would fail: {error}" for shard, error in broken.items()]
    columns = {}
    for producer in prepared.producers:
        column = size.columns[producer]
        columns[producer.column.name] = asdict(column) | {"why": dry_run.why(producer)}
    summary = _contents(dry_run, size.probe)
    if prepared.is_trial:
        summary |= {"limit": recipe.limit, "withheld": withheld}
    return summary | {
        "store": recipe.store,
        "source": dict(prepared.origin.description.lines()),
        "warnings": dry_run.layout_warnings(),
        "shards": len(prepared.shards),
        "shards_to_write": len(dry_run.tasks),
        "changes": dry_run.describe(list(prepared.shards)),
        "columns": columns,
        "dropped_columns": dry_run.diff.dropped_columns,
        "losses": dry_run.losses(),
        "to_encode": {stage: size.to_encode[stage] for stage in stages_shown(recipe)},
        "bytes": size.bytes,
        "is_estimate": size.is_estimate,
        "free_bytes": size.free_bytes,
        "fits": size.fits,
        "failures": failures + dry_run.refusals(),
    }
