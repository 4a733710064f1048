"""This module makes the metadata of `channel_stats`, whose page sums up the published dataset."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from itertools import count, islice, starmap

import dagster as dg
from rich.filesize import decimal

from latent_assets.conventions import MAIN_VIEW
from latent_assets.defs import descriptions, metadata
from latent_assets.defs.formatting import (
    MAX_ROWS_SHOWN,
    Metadata,
    picture,
    rounded,
    shard_ranges,
    table,
)
from latent_assets.errors import abridge, counted
from latent_assets.pipeline import Coverage, PreparedRecipe, Withheld, finished_shards
from latent_assets.pipeline.checks import spread
from latent_assets.pipeline.row_counts import RowCounts, describe_samples
from latent_assets.pipeline.status import column_status, describe_model, describe_shapes
from latent_assets.pipeline.stored_source import recorded_recipe
from latent_assets.pipeline.tallies import SampleTally
from latent_assets.previews import Example, bucket_chart, statistics_chart, suggested_scaling
from latent_assets.previews.rows import ShardPreviewer
from latent_assets.store import Store, open_store

SECONDS_FOR_EXAMPLES = 10
_MAX_EXAMPLES, _MAX_SHARDS_EXAMINED, _EXAMPLES_SHOWN = 32, 8, 4
_CLIPS_SHOWN = 2  # Each clip takes the room of three rows of pictures.
_MAX_CHANNELS_SHOWN = 64
_CHART_WIDTH = 468
# These entries describe one run, whereas all others describe the snapshot.
_OF_A_RUN = ("missing_shards", "withheld", "added", "removed", "dropped_columns", "limit")


def of_snapshot(prepared: PreparedRecipe, shown: Metadata, draws: bool) -> Metadata:
    """Sum up the snapshot that readers see, or return nothing if there is none.

    `shown` is the asset's last metadata, which is used again if it is of the same snapshot. `draws`
    adds reconstructions and feature maps, and needs a snapshot that is up to date.
    """
    if not prepared.ledger.published_version():
        return {}
    store = open_store(prepared.recipe.store)
    if is_of(shown, digest := store.snapshot.digest):
        values = {name: value for name, value in shown.items() if name not in _OF_A_RUN}
    else:
        values = _of_contents(store) | _of_statistics(store)
    if draws and "examined" not in values:
        # The pictures go near the top of the page.
        values = {"dataset": values["dataset"]} | _of_examples(prepared, store) | values
    of_store = {"snapshot": store.version, "fingerprint": digest}
    return values | {"published": True, "coverage": 1.0} | of_store


def is_of(shown: Metadata, digest: str) -> bool:
    """Tell whether the metadata sums up the snapshot that has this digest."""
    return "dataset" in shown and shown["fingerprint"].value == digest


def of_run(coverage: Coverage, prepared: PreparedRecipe) -> Metadata:
    """Say what the run has published, or what keeps it from publishing."""
    values: Metadata = {
        "published": coverage.complete,
        "coverage": rounded(1 - len(coverage.missing) / coverage.shards),
        "shards": coverage.shards,
    }
    if not prepared.ledger.published_version():
        values |= {"samples": coverage.samples, "rejected": coverage.rejected}
    if prepared.is_trial:
        values["limit"] = prepared.recipe.limit
    if isinstance(coverage, Withheld):
        return values | {"withheld": coverage.reason}
    if not coverage.complete:
        return values | {"missing_shards": shard_ranges(coverage.missing)}
    values |= {"added": coverage.added, "removed": coverage.removed}
    if coverage.dropped_columns:
        values["dropped_columns"] = abridge(coverage.dropped_columns, MAX_ROWS_SHOWN)
    return values


def _of_contents(store: Store) -> Metadata:
    recipe, shards = recorded_recipe(store), store.snapshot.shards
    tally, counts, labels = SampleTally(), RowCounts(), Counter[int]()
    rejects, uncaptioned = list[tuple[str, str, str]](), list[tuple[str, str]]()
    for shard, samples in zip(shards, store.tables(), strict=True):
        tally.add(samples)
        counts.add(RowCounts.of(samples))
        labels.update(label for label in samples.labels if label >= 0)
        rejected = ((key, reason, shard.name) for key, reason in samples.rejects.items())
        rejects += islice(rejected, MAX_ROWS_SHOWN - len(rejects))
        captions = zip(samples.keys, samples.all_captions, strict=True)
        lacking = ((key, shard.name) for key, caption in captions if not caption)
        uncaptioned += islice(lacking, MAX_ROWS_SHOWN - len(uncaptioned))

    columns = {c.name: column_status(store, c) for c in store.snapshot.columns}
    size = decimal(sum(column["bytes"] for column in columns.values()))
    classes = f" in {counted(len(labels), 'class', 'classes')}" if labels else ""
    is_trial = recipe.limit == counts.files + tally.rejects.total()
    trial = f" It is a trial on the first {recipe.limit:,} inputs." if is_trial else ""
    held = describe_samples(tally.samples, counts.as_data())
    values: Metadata = {
        "dataset": f"Snapshot {store.version} has {held}{classes}, and takes {size}.{trial} "
        f"{descriptions.of_input(recipe)}",
        "columns": table(["column", "model", "stored"], starmap(_of_column, columns.items())),
        "how_to_read": _how_to_read(store),
        "samples": tally.samples,
        "shards": len(shards),
        "rejected": tally.rejects.total(),
        **metadata.of_row_counts(counts),
    }
    if rejects:
        values["rejects"] = table(["key", "reason", "shard"], rejects, tally.rejects.total())
    if labels:
        names = dict(enumerate(store.classes))
        rows = ((label, names.get(label, ""), labels[label]) for label in sorted(labels))
        values["classes"] = table(["label", "class", "samples"], rows)
    if tally.captioned or recipe.needs_captions:
        values["missing_captions"] = missing = tally.samples - tally.captioned
        if missing:
            values["without_captions"] = table(["key", "shard"], uncaptioned, missing)
    reasons = tally.would_differ.most_common()
    if reasons and recipe.audio:
        values["would_differ_if_mixed_down"] = table(["reason", "clips"], reasons)
    elif reasons:
        values["would_differ_if_corrected"] = table(["reason", "images"], reasons)
    for view, buckets in {MAIN_VIEW: dict(tally.buckets), **tally.buckets_of_views()}.items():
        if buckets:
            chart = picture(bucket_chart(buckets, _CHART_WIDTH), "Samples by bucket", "png")
            values |= metadata.of_view(
                view, metadata.of_buckets(buckets) | {"buckets_chart": chart}
            )
    return values | dict(_of_texts(store))


def _of_column(name: str, status: Metadata) -> list[str]:
    stored = f"{describe_shapes(status)} {status['dtype']}, {decimal(status['bytes'])}"
    return [name, describe_model(status), stored]


def _of_texts(store: Store) -> Iterator[tuple[str, int]]:
    for column in (column for column in store.snapshot.columns if column.kind == "text"):
        receipts = [store.receipt(column, shard) for shard in store.snapshot.shards]
        yield f"{column.name}_truncated", sum(len(receipt.truncated) for receipt in receipts)
        if unknown := sum(len(receipt.with_unknown_tokens) for receipt in receipts):
            yield f"{column.name}_unknown_tokens", unknown


def _of_statistics(store: Store) -> Metadata:
    values = Metadata()
    for column in store.snapshot.columns:
        if column.kind == "moments":
            scaling = suggested_scaling(store.stats(column.statistics), column.conventions)
            known = {name: rounded(n) for name, n in scaling._asdict().items() if n is not None}
            values |= metadata.of_view(column.view, known)
    statistics = {name: store.stats(name) for name in store.snapshot.statistics}
    for name, stats in statistics.items():
        chart = statistics_chart(name, stats, _CHART_WIDTH)
        values[f"{name}_chart"] = picture(chart, "Mean and std by channel", "png")
    for name, stats in statistics.items():  # The tables are long, so they come after all charts.
        rows = zip(count(), stats.mean.tolist(), stats.std.tolist())
        values[name] = table(["channel", "mean", "std"], rows, None, _MAX_CHANNELS_SHOWN)
    return values


def _how_to_read(store: Store) -> dg.MarkdownMetadataValue:
    entries, normalize = ['batch["label"]'], ""
    if store.has_moments:
        entries.insert(0, 'batch["latents"]')
        conventions = store.moments_column.conventions
        if not any(map(conventions.get, ("scaling_factor", "latents_std", "discrete"))):
            normalize = ', normalize="channel"'
    entries += [f'batch["{name}"]' for name in ("first_frame", "mask") if name in store.columns]
    entries += [f'batch["controls"]["{name}"]' for name in store.control_names]
    entries += [f'batch["features"]["{name}"]' for name in store.feature_names]
    entries += [f'batch["text"]["{name}"]' for name in store.text_names]
    with_masks = (name for name in store.text_names if f"text_mask/{name}" in store.columns)
    entries += [f'batch["text_mask"]["{name}"]' for name in with_masks]
    batch_size = 1 if recorded_recipe(store).video else 64
    lines = [
        "import latent_assets as la",
        f"path = {str(store.path)!r}",
        f"dataset = la.LatentDataset(path{normalize})",
        *(f'# dataset = la.LatentDataset(path{normalize}, view="{view}")' for view in store.views),
        f"loader = la.LatentLoader(dataset, batch_size={batch_size})",
        "for batch in loader:",
        *(f"    {entry}" for entry in entries),
    ]
    return dg.MetadataValue.md("\n".join(["```python", *lines, "```"]))


def _of_examples(prepared: PreparedRecipe, store: Store) -> Metadata:
    values, views = Metadata(), prepared.recipe.by_view()
    for view in views:
        examples = []
        if any(not column.is_of_captions for column in store.snapshot.columns):
            examples = _examples(prepared, store, view, SECONDS_FOR_EXAMPLES / len(views))
        values |= metadata.of_view(view, _pictures(examples))
    return values


def _pictures(examples: list[Example]) -> Metadata:
    has_strips = any(example.clip_frames for example in examples)
    shown = _CLIPS_SHOWN if has_strips else _EXAMPLES_SHOWN
    typical = [examples[number] for number in spread(len(examples), shown)]
    scored = sorted((e for e in examples if e.psnr is not None), key=lambda e: e.psnr or 0)
    of_the_worst = f"The worst of {counted(len(scored), 'reconstruction')}, by PSNR"
    pictures = {
        "reconstructions": metadata.reconstructions(typical, "Reconstructions"),
        "worst_reconstructions": metadata.reconstructions(scored[:shown], of_the_worst),
        "control_images": metadata.controls(typical, "Control images"),
        "loss_masks": metadata.masks(typical, "Loss masks"),
        "feature_maps": metadata.feature_maps(typical, "Feature maps"),
    }
    return {name: sheet for name, sheet in pictures.items() if sheet} | {"examined": len(examples)}


def _examples(prepared: PreparedRecipe, store: Store, view: str, seconds: float) -> list[Example]:
    """Decode rows from all over the store, a few from each shard in turn, until the time is up."""
    filled = [shard.name for shard in store.snapshot.shards if shard.rows]
    shards = [filled[number] for number in spread(len(filled), _MAX_SHARDS_EXAMINED)]
    reports, previewer = list(finished_shards(prepared, shards)), ShardPreviewer(prepared, view)
    per_shard, at_once = _MAX_EXAMPLES // len(shards), previewer.rows_at_once
    examples, deadline = list[Example](), math.inf
    for turn in range(rounds := math.ceil(per_shard / at_once)):
        for report in reports:
            rows = previewer.cheap_rows(report, per_shard)[turn::rounds]
            examples += previewer.examine(report, rows) if rows else []
            # The first call also loads the decoder, so the clock starts after it.
            deadline = min(deadline, time.monotonic() + seconds)
            if time.monotonic() >= deadline:
                return examples
    return examples
