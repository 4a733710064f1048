"""This module turns a shard's report into the metadata and the data version of each asset."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import filterfalse
from typing import Any, cast

import dagster as dg
from rich.filesize import decimal

from latent_assets.conventions import MAIN_VIEW, in_view, is_partner
from latent_assets.defs.formatting import Metadata, as_text, code, picture, rounded, table
from latent_assets.defs.names import Names
from latent_assets.defs.unstable_api import data_version_tags
from latent_assets.errors import printable
from latent_assets.hashing import digest_json
from latent_assets.pipeline import ShardReport, Stage, UsageTally
from latent_assets.pipeline.reports import ColumnReport
from latent_assets.pipeline.row_counts import RowCounts, clip_rows
from latent_assets.previews import Example, contact_sheet, histogram, median_psnr
from latent_assets.quantization import value_shape
from latent_assets.sources import Listing
from latent_assets.store import SampleTable

_MAX_CAPTIONS_SHOWN = 5
_MAX_BUCKETS_SHOWN = 100
# A picture's bytes live in the event log, so pictures stay small.
_THUMBNAIL_SIDE = 112
_MAX_CAPTION_CHARACTERS = 120


def materialization(
    names: Names, asset: str, report: ShardReport, description: str, preview: Metadata | None = None
) -> dg.AssetMaterialization:
    """Return the event that tells Dagster of one shard of one asset."""
    values: Metadata = dict(preview or {})
    values |= {"samples": len(report.table.keys), "rejected": len(report.table.rejects)}
    if asset == "raw_shards":
        values |= _of_source(report)
    else:
        values |= _of_stage(cast(Stage, asset), report) | _of_usage(cast(Stage, asset), report)
    tags = data_version_tags(data_version(asset, report))
    return dg.AssetMaterialization(names.key(asset), description, values, report.shard, tags)


def data_version(asset: str, report: ShardReport) -> str:
    """Return a digest that changes only with the rows that the asset stands for."""
    if asset != "raw_shards":
        contents = [column.receipt.content for column in report.of_stage(asset)]
        return digest_json([_fingerprints(asset, report), contents])
    samples = report.table
    identity = [samples.content, samples.keys, samples.labels, samples.captions]
    # A table without these keeps the version that an instance has recorded for it.
    if any(later := [samples.further_captions, samples.repeats, samples.partner_hashes]):
        identity.append(digest_json(later))
    return digest_json([*identity, *sorted(samples.rejects.items())])


def of_listing(listing: Listing, shards: int) -> Metadata:
    """Return the metadata of `source`: how the source is read, and what is doubtful about that."""
    description = listing.origin.description
    values: Metadata = {topic.lower(): printable(text) for topic, text in description.lines()}
    values |= {f"warning: {rule}": printable(text) for rule, text in description.doubts.items()}
    return values | {"files": sum(map(len, listing.files.values())), "shards": shards}


def of_view(view: str, values: Metadata) -> Metadata:
    """Name a view's entries as its columns are named, such as `views/large/preview`."""
    return {in_view(view, name): value for name, value in values.items()}


def of_examples(
    shard: str, examples: Sequence[Example], view: str = MAIN_VIEW
) -> dict[str, Metadata]:
    """Return the preview for each asset that the examples of one view can illustrate."""
    shown: dict[str, Metadata] = {}
    if sheet := reconstructions(examples, f"Reconstructions in shard {shard}"):
        shown["vae_moments"] = {"preview": sheet}
        if (psnr := median_psnr(examples)) is not None:
            shown["vae_moments"]["psnr"] = round(psnr, 1)
    if sheet := controls(examples, f"Control images in shard {shard}"):
        shown["control_moments"] = {"preview": sheet}
        if (psnr := median_psnr([c for e in examples for c in e.controls.values()])) is not None:
            shown["control_moments"]["psnr"] = round(psnr, 1)
    if sheet := masks(examples, f"Loss masks in shard {shard}"):
        shown["loss_masks"] = {"preview": sheet}
    if sheet := feature_maps(examples, f"Features in shard {shard}"):
        shown["encoder_features"] = {"preview": sheet}
    return {asset: of_view(view, values) for asset, values in shown.items()}


def reconstructions(examples: Sequence[Example], title: str) -> dg.MarkdownMetadataValue | None:
    decoded = [e for e in examples if e.reconstruction is not None]
    return _sheet([replace(e, features={}, controls={}, mask=None) for e in decoded], title)


def controls(examples: Sequence[Example], title: str) -> dg.MarkdownMetadataValue | None:
    return _sheet([_input_with(e, controls=e.controls) for e in examples if e.controls], title)


def masks(examples: Sequence[Example], title: str) -> dg.MarkdownMetadataValue | None:
    return _sheet([_input_with(e, mask=e.mask) for e in examples if e.mask is not None], title)


def feature_maps(examples: Sequence[Example], title: str) -> dg.MarkdownMetadataValue | None:
    mapped = [_input_with(e, features=e.features, grids=e.grids) for e in examples if e.features]
    return _sheet(mapped, title)


def of_row_counts(counts: RowCounts) -> Metadata:
    """Count the clips, the further captions and the repeats, if the rows have any."""
    values = counts.as_data()
    if by_length := values.get("clips_by_length"):
        headings = ["frames", "bucket (width x height)", "clips"]
        values["clips_by_length"] = table(headings, clip_rows(by_length), None, _MAX_BUCKETS_SHOWN)
    return values


def of_buckets(buckets: dict[str, int]) -> Metadata:
    if rows := histogram(buckets):
        return {
            "buckets": table(
                ["bucket (width x height)", "samples", "share"], rows, None, _MAX_BUCKETS_SHOWN
            )
        }
    return {}


def _input_with(example: Example, **shown: Any) -> Example:
    """Return the example with only its input, its captions and the fields in `shown`."""
    return Example(example.key, False, example.original, captions=example.captions, **shown)


def _sheet(examples: Sequence[Example], title: str) -> dg.MarkdownMetadataValue | None:
    """Draw numbered examples. Their names are text, which a browser shows in any script."""
    if not examples:
        return None
    names = []
    for number, example in enumerate(examples, 1):
        caption = example.caption_line
        if len(caption) > _MAX_CAPTION_CHARACTERS:
            caption = f"{caption[:_MAX_CAPTION_CHARACTERS]}…"
        name = f"{number}. {code(example.key)}"
        names.append(f"{name}: {as_text(caption)}" if caption else name)
    sheet = contact_sheet(examples, _THUMBNAIL_SIDE, numbered=True)
    return picture(sheet, title, "jpeg", "\n".join(names))


def _of_source(report: ShardReport) -> Metadata:
    samples = report.table
    values = of_buckets(samples.buckets) | _of_size(report.source_bytes)
    for view in filterfalse(is_partner, samples.view_frames):
        values |= of_view(view, of_buckets(samples.of_view(view).buckets))
    values |= of_row_counts(RowCounts.of(samples))
    if samples.captions:
        values["missing_captions"] = samples.captions.count(None)
        values["captions"] = _of_captions(samples)
    if samples.rejects:
        values["rejects"] = table(["key", "reason"], samples.rejects.items())
    return values | {"fingerprint": samples.content}


def _of_captions(samples: SampleTable) -> dg.TableMetadataValue:
    columns: dict[str, Iterable[object]] = {
        "key": samples.keys,
        "caption": (caption or "" for caption in samples.captions),
    }
    if samples.further_captions:
        pairs = zip(samples.captions, samples.further_captions, strict=True)
        columns["captions"] = (1 + len(further) if first else 0 for first, further in pairs)
    rows = zip(*columns.values(), strict=True)
    return table(list(columns), rows, len(samples.keys), _MAX_CAPTIONS_SHOWN)


def _of_size(count: int) -> Metadata:
    """Give a size as text for people, and as a number for Dagster's plots."""
    return {"size": decimal(count), "bytes": count}


def _of_stage(stage: Stage, report: ShardReport) -> Metadata:
    """Describe the main view's columns, and then each further view's under names of its own."""
    columns, values = report.of_stage(stage), Metadata()
    for view in dict.fromkeys(column.producer.column.view for column in columns):
        values |= of_view(view, _of_columns([c for c in columns if c.producer.column.view == view]))
    return values | {"fingerprint": _fingerprints(stage, report)}


def _of_columns(columns: Sequence[ColumnReport]) -> Metadata:
    receipts, values = [column.receipt for column in columns], Metadata()
    if sums := receipts[0].sums:
        values["mean"], values["std"] = map(rounded, sums.as_stats().pooled)
    if columns[0].producer.reads_captions:
        values["truncated"] = max(len(receipt.truncated) for receipt in receipts)
    shapes, precisions = [], set()
    for producer, receipt, _ in columns:
        arrays = " ".join(str(value_shape(array.shape, array.dtype)) for array in receipt.arrays)
        shapes.append(f"{producer.column.name}: {arrays}")
        precisions.update(receipt.provenance["precision"].split(", "))
    stored = {"shape": "; ".join(shapes), **_of_size(sum(each.stored_bytes for each in receipts))}
    # No model computes a mask, so a mask has no device and no precision.
    encoded = [c for c in columns if c.producer.column.kind not in ("mask", "text_mask")]
    if not encoded:
        return stored
    provenance = encoded[-1].receipt.provenance
    return values | {
        "encoded": max(column.encoded for column in encoded),
        **stored,
        "images_per_second": float(f"{provenance['images_per_second']:.3g}"),
        "device": provenance["device"],
        "precision": ", ".join(sorted(precisions - {""})),
    }


def _fingerprints(stage: str, report: ShardReport) -> str:
    columns = (each.producer.column for each in report.of_stage(stage))
    return "; ".join(f"{column.name}: {column.fingerprint}" for column in columns)


def _of_usage(stage: Stage, report: ShardReport) -> Metadata:
    """Say how the stage's models ran, which only the call that ran them knows."""
    usage = UsageTally()
    usage.add(report, [stage])
    if not usage.forms:
        return {}
    values: Metadata = {"forms": printable(usage.describe_forms()), "redone": usage.redone}
    errors = [rounded(form.error) for form in usage.forms if form.error is not None]
    return values | {"error": max(errors)} if len(errors) == len(usage.forms) else values
