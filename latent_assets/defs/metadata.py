"""The pipeline's reports as Dagster metadata."""

import base64
import io
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, cast

import dagster as dg
from PIL import Image

from latent_assets.errors import abridge, printable
from latent_assets.pipeline import (
    Coverage,
    PreparedRecipe,
    ShardReport,
    Stage,
    UsageTally,
    Withheld,
)
from latent_assets.previews import (
    Example,
    contact_sheet,
    histogram,
    median_psnr,
    statistics_chart,
    suggested_scaling,
)
from latent_assets.recipe import Recipe

Metadata = dict[str, Any]

_MAX_REJECTS_SHOWN = 20
_MAX_CAPTIONS_SHOWN = 5
_MAX_CHANNELS_SHOWN = 64
# A picture's bytes live in the event log, so it stays small.
_THUMBNAIL_SIDE, _CHART_WIDTH = 112, 468


def of_recipe(recipe: Recipe) -> Metadata:
    places = {"source": abridge(recipe.source), "split": recipe.split, "store": recipe.store}
    return {name: printable(place) for name, place in places.items() if place}


def of_shard(asset: str, report: ShardReport) -> Metadata:
    counts = {"samples": len(report.table.keys), "rejected": len(report.table.rejects)}
    if asset == "raw_shards":
        return counts | _of_source(report)
    stage = cast(Stage, asset)
    return counts | _of_stage(stage, report) | _of_usage(stage, report)


def of_examples(shard: str, examples: Sequence[Example]) -> dict[str, Metadata]:
    """By asset."""
    shown: dict[str, Metadata] = {}
    if any(example.reconstruction is not None for example in examples):
        sheet = contact_sheet([replace(e, features={}) for e in examples], _THUMBNAIL_SIDE)
        shown["vae_moments"] = {"preview": _picture(sheet, f"Reconstructions in shard {shard}")}
        if (psnr := median_psnr(examples)) is not None:
            shown["vae_moments"]["psnr"] = psnr
    if any(example.features for example in examples):
        sheet = contact_sheet([replace(e, reconstruction=None) for e in examples], _THUMBNAIL_SIDE)
        shown["encoder_features"] = {"preview": _picture(sheet, f"Features in shard {shard}")}
    return shown


def of_faults(faults: Sequence[str]) -> Metadata:
    rows = [{"fault": printable(fault)} for fault in faults[:_MAX_REJECTS_SHOWN]]
    return {"faults": len(faults), "first_faults": _table(rows)} if faults else {}


def of_coverage(coverage: Coverage, prepared: PreparedRecipe) -> Metadata:
    values: Metadata = {
        "published": coverage.complete,
        "coverage": 1 - len(coverage.missing) / coverage.shards,
        "shards": coverage.shards,
        "samples": coverage.samples,
        "rejected": coverage.rejected,
    }
    if coverage.captioned or prepared.recipe.text:
        values["missing_captions"] = coverage.samples - coverage.captioned
    values |= {f"{name}_truncated": count for name, count in coverage.truncated.items()}
    values |= {f"{name}_unknown_tokens": n for name, n in coverage.unknown_tokens.items()}
    values |= _of_buckets(coverage.buckets)
    if coverage.would_differ:
        rows = [{"reason": why, "images": n} for why, n in coverage.would_differ.items()]
        values["would_differ_if_corrected"] = _table(rows)
    if prepared.is_trial:
        values["limit"] = prepared.recipe.limit
    if isinstance(coverage, Withheld):
        return values | {"withheld": coverage.reason}
    if not coverage.complete:
        return values | {"missing_shards": abridge(coverage.missing, 20)}
    values |= {"added": coverage.added, "removed": coverage.removed}
    if coverage.dropped_columns:
        values["dropped_columns"] = abridge(coverage.dropped_columns, 20)
    conventions = prepared.moments.conventions
    scaling = suggested_scaling(coverage.statistics["latents"], conventions)._asdict()
    values |= {name: float(number) for name, number in scaling.items() if number is not None}
    for name, stats in coverage.statistics.items():
        chart = statistics_chart(name, stats, _CHART_WIDTH)
        values[f"{name}_chart"] = _picture(chart, "Mean and std by channel", "png")
        channels = islice(enumerate(zip(stats.mean, stats.std, strict=True)), _MAX_CHANNELS_SHOWN)
        rows = [
            {"channel": n, "mean": float(mean), "std": float(std)} for n, (mean, std) in channels
        ]
        values[name] = _table(rows)
    assert coverage.snapshot
    digest = prepared.ledger.read_snapshot(coverage.snapshot).digest
    return values | {"snapshot": coverage.snapshot, "fingerprint": digest}


def _of_source(report: ShardReport) -> Metadata:
    values: Metadata = {"bytes": report.source_bytes, "fingerprint": report.table.content}
    values |= _of_buckets(report.table.buckets)
    if captions := report.table.captions:
        values["missing_captions"] = captions.count(None)
        first = islice(zip(report.table.keys, captions, strict=True), _MAX_CAPTIONS_SHOWN)
        rows = [
            {"key": printable(key), "caption": printable(text or "")[:300]} for key, text in first
        ]
        values["captions"] = _table(rows)
    if rejects := list(islice(report.table.rejects.items(), _MAX_REJECTS_SHOWN)):
        # A table shows a key as text, where Markdown would interpret it.
        rows = [{"key": printable(key), "reason": printable(reason)} for key, reason in rejects]
        values["rejects"] = _table(rows)
    return values


def _of_buckets(buckets: dict[str, int]) -> Metadata:
    rows = [{"bucket": name, "samples": n, "share": bar} for name, n, bar in histogram(buckets)]
    return {"buckets": _table(rows)} if rows else {}


def _of_stage(stage: Stage, report: ShardReport) -> Metadata:
    columns = report.of_stage(stage)
    provenance, spread = columns[-1].receipt.provenance, {}
    if sums := columns[0].receipt.sums:
        mean, std = sums.as_stats().pooled
        spread = {"mean": mean, "std": std}
    if stage == "text_embeddings":
        spread["truncated"] = max(len(column.receipt.truncated) for column in columns)
    precisions = {
        name for column in columns for name in column.receipt.provenance["precision"].split(", ")
    }
    return spread | {
        "encoded": report.encoded(stage),
        "shape": _by_column(
            {
                column.producer.column.name: " ".join(
                    str(tuple(a.shape)) for a in column.receipt.arrays
                )
                for column in columns
            }
        ),
        "bytes": sum(column.receipt.stored_bytes for column in columns),
        "images_per_second": float(provenance["images_per_second"]),
        "device": provenance["device"],
        "precision": ", ".join(sorted(precisions)),
        "fingerprint": _by_column(
            {column.producer.column.name: column.producer.column.fingerprint for column in columns}
        ),
    }


def _of_usage(stage: Stage, report: ShardReport) -> Metadata:
    """Only the call in which a model ran knows its form."""
    (usage := UsageTally()).add(report, [stage])
    if not usage.forms:
        return {}
    values: Metadata = {"forms": printable(usage.describe_forms()), "redone": usage.redone}
    errors = [form.error for form in usage.forms if form.error is not None]
    return values | {"error": max(errors)} if len(errors) == len(usage.forms) else values


def _by_column(texts: dict[str, str]) -> str:
    return "; ".join(f"{name}: {text}" for name, text in texts.items())


def _picture(image: Image.Image, title: str, kind: str = "jpeg") -> dg.MarkdownMetadataValue:
    """`title` is Markdown, so none of the user's text may go there."""
    image.save(buffer := io.BytesIO(), kind, quality=80)
    data = base64.b64encode(buffer.getvalue()).decode()
    return dg.MetadataValue.md(f"![{title}](data:image/{kind};base64,{data})\n\n{title}")


def _table(rows: list[dict[str, Any]]) -> dg.TableMetadataValue:
    return dg.MetadataValue.table([dg.TableRecord(row) for row in rows])
