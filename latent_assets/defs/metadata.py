"""This module turns the pipeline's reports into the metadata and data versions of assets."""

import base64
import io
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count, islice
from typing import Any, NamedTuple, cast

import dagster as dg
from PIL import Image

from latent_assets.defs.names import Names
from latent_assets.defs.unstable_api import data_version_tags
from latent_assets.errors import abridge, printable
from latent_assets.hashing import digest_json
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

Metadata = dict[str, Any]

_MAX_REJECTS_SHOWN = 20
_MAX_CAPTIONS_SHOWN = 5
_MAX_CHANNELS_SHOWN = 64
# A picture's bytes live in the event log, so pictures stay small.
_THUMBNAIL_SIDE, _CHART_WIDTH = 112, 468


class ShardRecord(NamedTuple):
    """A record holds what Dagster is told of one shard of one asset."""

    asset: str
    shard: str
    values: Metadata
    data_version: str

    def as_event(self, names: Names, description: str | None = None) -> dg.AssetMaterialization:
        key, tags = names.key(self.asset), data_version_tags(self.data_version)
        return dg.AssetMaterialization(key, description, self.values, self.shard, tags)


def of_shard(asset: str, report: ShardReport) -> ShardRecord:
    """Describe a shard. Its data version changes only with the rows that the asset stands for."""
    table, stage = report.table, cast(Stage, asset)
    values: Metadata = {"samples": len(table.keys), "rejected": len(table.rejects)}
    identity: object
    if asset == "raw_shards":
        values |= _of_source(report)
        identity = [table.content, table.keys, table.labels, table.captions]
    else:
        values |= _of_stage(stage, report) | _of_usage(stage, report)
        identity = [values["fingerprint"], [c.receipt.content for c in report.of_stage(stage)]]
    return ShardRecord(asset, report.shard, values, digest_json(identity))


def of_store(coverage: Coverage, prepared: PreparedRecipe) -> tuple[Metadata, str]:
    """Return the metadata of `channel_stats`, and its data version.

    The version is the digest of the snapshot that readers see, even if this run published nothing.
    """
    values = _of_coverage(coverage, prepared)
    if not coverage.snapshot:
        newest = prepared.ledger.snapshots.newest()
        return values, newest.record.digest if newest else "unpublished"
    digest = prepared.ledger.read_snapshot(coverage.snapshot).digest
    published = {"snapshot": coverage.snapshot, "fingerprint": digest}
    return values | _of_statistics(coverage, prepared) | published, digest


def of_examples(shard: str, examples: Sequence[Example]) -> dict[str, Metadata]:
    """Return the preview for each asset that the examples can illustrate."""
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
    rows = [[fault] for fault in faults[:_MAX_REJECTS_SHOWN]]
    return {"faults": len(faults), "first_faults": _table(["fault"], rows)} if faults else {}


def _of_coverage(coverage: Coverage, prepared: PreparedRecipe) -> Metadata:
    values: Metadata = {
        "published": coverage.complete,
        "coverage": 1 - len(coverage.missing) / coverage.shards,
        "shards": coverage.shards,
        "samples": coverage.samples,
        "rejected": coverage.rejected,
    }
    if coverage.captioned or prepared.recipe.text:
        values["missing_captions"] = coverage.samples - coverage.captioned
    values |= {f"{name}_truncated": n for name, n in coverage.truncated.items()}
    values |= {f"{name}_unknown_tokens": n for name, n in coverage.unknown_tokens.items()}
    values |= _of_buckets(coverage.buckets)
    if reasons := coverage.would_differ:
        values["would_differ_if_corrected"] = _table(["reason", "images"], reasons.items())
    if prepared.is_trial:
        values["limit"] = prepared.recipe.limit
    if isinstance(coverage, Withheld):
        return values | {"withheld": coverage.reason}
    if not coverage.complete:
        return values | {"missing_shards": abridge(coverage.missing, 20)}
    values |= {"added": coverage.added, "removed": coverage.removed}
    if coverage.dropped_columns:
        values["dropped_columns"] = abridge(coverage.dropped_columns, 20)
    return values


def _of_statistics(coverage: Coverage, prepared: PreparedRecipe) -> Metadata:
    conventions = prepared.moments.conventions
    scaling = suggested_scaling(coverage.statistics["latents"], conventions)._asdict()
    values: Metadata = {name: float(n) for name, n in scaling.items() if n is not None}
    for name, stats in coverage.statistics.items():
        chart = statistics_chart(name, stats, _CHART_WIDTH)
        values[f"{name}_chart"] = _picture(chart, "Mean and std by channel", "png")
        rows = zip(count(), stats.mean.tolist(), stats.std.tolist())
        values[name] = _table(["channel", "mean", "std"], islice(rows, _MAX_CHANNELS_SHOWN))
    return values


def _of_source(report: ShardReport) -> Metadata:
    table = report.table
    values = _of_buckets(table.buckets)
    values |= {"bytes": report.source_bytes, "fingerprint": table.content}
    if captions := table.captions:
        values["missing_captions"] = captions.count(None)
        shortened = [(text or "")[:300] for text in captions[:_MAX_CAPTIONS_SHOWN]]
        values["captions"] = _table(["key", "caption"], zip(table.keys, shortened, strict=False))
    if rejects := list(islice(table.rejects.items(), _MAX_REJECTS_SHOWN)):
        values["rejects"] = _table(["key", "reason"], rejects)
    return values


def _of_buckets(buckets: dict[str, int]) -> Metadata:
    rows = histogram(buckets)
    return {"buckets": _table(["bucket", "samples", "share"], rows)} if rows else {}


def _of_stage(stage: Stage, report: ShardReport) -> Metadata:
    columns = report.of_stage(stage)
    receipts, values = [column.receipt for column in columns], {}
    if sums := receipts[0].sums:
        values["mean"], values["std"] = sums.as_stats().pooled
    if columns[0].producer.reads_captions:
        values["truncated"] = max(len(receipt.truncated) for receipt in receipts)
    shapes, fingerprints, precisions = [], [], set()
    for producer, receipt, _ in columns:
        arrays = " ".join(str(tuple(array.shape)) for array in receipt.arrays)
        shapes.append(f"{producer.column.name}: {arrays}")
        fingerprints.append(f"{producer.column.name}: {producer.column.fingerprint}")
        precisions.update(receipt.provenance["precision"].split(", "))
    return values | {
        "encoded": report.encoded(stage),
        "shape": "; ".join(shapes),
        "bytes": sum(receipt.stored_bytes for receipt in receipts),
        "images_per_second": float(receipts[-1].provenance["images_per_second"]),
        "device": receipts[-1].provenance["device"],
        "precision": ", ".join(sorted(precisions)),
        "fingerprint": "; ".join(fingerprints),
    }


def _of_usage(stage: Stage, report: ShardReport) -> Metadata:
    """Say how the stage's models ran, which only the call that ran them knows."""
    usage = UsageTally()
    usage.add(report, [stage])
    if not usage.forms:
        return {}
    values: Metadata = {"forms": printable(usage.describe_forms()), "redone": usage.redone}
    errors = [form.error for form in usage.forms if form.error is not None]
    return values | {"error": max(errors)} if len(errors) == len(usage.forms) else values


def _picture(image: Image.Image, title: str, kind: str = "jpeg") -> dg.MarkdownMetadataValue:
    """Embed an image. `title` is Markdown, so none of the user's text may go there."""
    buffer = io.BytesIO()
    image.save(buffer, kind, quality=80)
    data = base64.b64encode(buffer.getvalue()).decode()
    return dg.MetadataValue.md(f"![{title}](data:image/{kind};base64,{data})\n\n{title}")


def _table(columns: Sequence[str], rows: Iterable[Iterable[Any]]) -> dg.TableMetadataValue:
    """Return a table, which shows the user's text as it is, where Markdown would interpret it."""
    records = []
    for row in rows:
        cells = [printable(cell) if isinstance(cell, str) else cell for cell in row]
        records.append(dg.TableRecord(dict(zip(columns, cells, strict=True))))
    return dg.MetadataValue.table(records)
