"""The pipeline's reports as Dagster metadata."""

from itertools import islice
from typing import Any, cast

import dagster as dg

from latent_assets.errors import abridge, printable
from latent_assets.pipeline import Coverage, ShardReport, Stage

Metadata = dict[str, Any]

_MAX_REJECTS_SHOWN = 20
_MAX_CHANNELS_SHOWN = 64


def of_shard(asset: str, report: ShardReport) -> Metadata:
    counts = {"samples": len(report.table.keys), "rejected": len(report.table.rejects)}
    if asset == "raw_shards":
        return counts | _of_source(report)
    return counts | _of_stage(cast(Stage, asset), report)


def of_coverage(coverage: Coverage) -> Metadata:
    values: Metadata = {
        "published": coverage.complete,
        "coverage": 1 - len(coverage.missing) / coverage.shards,
        "shards": coverage.shards,
        "samples": coverage.samples,
        "rejected": coverage.rejected,
    }
    if coverage.would_differ:
        rows = [{"reason": why, "images": n} for why, n in coverage.would_differ.items()]
        values["would_differ_if_corrected"] = _table(rows)
    if not coverage.complete:
        return values | {"missing_shards": abridge(coverage.missing, 20)}
    for name, stats in coverage.statistics.items():
        channels = islice(enumerate(zip(stats.mean, stats.std, strict=True)), _MAX_CHANNELS_SHOWN)
        rows = [
            {"channel": n, "mean": float(mean), "std": float(std)} for n, (mean, std) in channels
        ]
        values[name] = _table(rows)
    return values | {"snapshot": coverage.snapshot}


def _of_source(report: ShardReport) -> Metadata:
    values: Metadata = {"bytes": report.source_bytes, "fingerprint": report.table.content}
    if rejects := list(islice(report.table.rejects.items(), _MAX_REJECTS_SHOWN)):
        # A table shows a key as text, where Markdown would interpret it.
        rows = [{"key": printable(key), "reason": printable(reason)} for key, reason in rejects]
        values["rejects"] = _table(rows)
    return values


def _of_stage(stage: Stage, report: ShardReport) -> Metadata:
    columns = report.of_stage(stage)
    provenance = columns[-1].receipt.provenance
    return {
        "encoded": report.encoded(stage),
        "shape": _by_column(
            {
                column.output.column.name: " ".join(
                    str(tuple(a.shape)) for a in column.receipt.arrays
                )
                for column in columns
            }
        ),
        "bytes": sum(column.receipt.stored_bytes for column in columns),
        "images_per_second": float(provenance["images_per_second"]),
        "device": provenance["device"],
        "precision": provenance["precision"],
        "fingerprint": _by_column(
            {column.output.column.name: column.output.column.fingerprint for column in columns}
        ),
    }


def _by_column(texts: dict[str, str]) -> str:
    return "; ".join(f"{name}: {text}" for name, text in texts.items())


def _table(rows: list[dict[str, Any]]) -> dg.TableMetadataValue:
    return dg.MetadataValue.table([dg.TableRecord(row) for row in rows])
