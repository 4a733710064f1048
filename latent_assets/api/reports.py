"""The library's functions return these reports. Their attributes are the keys of `--json`."""

import copy
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar

from PIL import Image

_EMPTY: Mapping[str, Any] = MappingProxyType({})


class Report:
    """A report holds a command's result.

    `--json` leaves out some keys where they do not apply. Each such key has a default on the class,
    so every attribute can always be read.
    """

    _IN_REPR: ClassVar[tuple[str, ...]]
    _NOT_IN_JSON: ClassVar[tuple[str, ...]] = ()

    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields)

    def as_dict(self) -> dict[str, Any]:
        """Return the report as plain data, exactly as the command prints it with `--json`."""
        return copy.deepcopy({k: v for k, v in vars(self).items() if k not in self._NOT_IN_JSON})

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr__(self) -> str:
        fields = [f"{name}={getattr(self, name)!r}" for name in self._IN_REPR if name in vars(self)]
        return f"{type(self).__name__}({', '.join(fields)})"


class _ReportOfRows(Report):
    """`run`, `plan` and `status` all give these counts, for the datasets that they apply to."""

    clips: int = 0
    """A recipe for video has this many clips, among which an image is a clip of one frame."""
    files: int = 0
    """The clips come from this many videos and images."""
    frames: int = 0
    """The clips have this many frames in all."""
    clips_by_length: Mapping[str, Mapping[str, int]] = _EMPTY
    """Each number of frames has this many clips in each bucket, as in `{"17": {"320x192": 5}}`."""
    further_captions: int = 0
    """With `captions.several: all`, the samples have this many captions besides their first."""
    samples_per_epoch: int | None = None
    """An epoch has this many samples, if `repeats` gives some of them more than once."""


class RunReport(_ReportOfRows):
    """`run` and `import_cache` return this report, and their exceptions carry it as `report`.

    Example:
        >>> report = la.run("recipe.yaml")
        >>> report.samples, report.encoded["vae_moments"]
        (1000, 3)
    """

    _IN_REPR = ("samples", "rejected", "complete", "snapshot", "encoded")
    _NOT_IN_JSON = ("summary",)

    samples: int
    """The store holds this many samples. An incomplete run counts only the shards that it saw."""
    rejected: int
    """This many inputs could not be used. `Store.rejects` gives the reasons."""
    complete: bool
    """The published snapshot holds all that the recipe asks for."""
    snapshot: int | None
    """The published snapshot has this number, if the run was complete."""
    encoded: dict[str, int]
    """This many samples went through each stage's models in this call. Text counts captions."""
    added: int
    """The new snapshot has this many keys that the previous one lacked."""
    removed: int
    """The previous snapshot had this many keys that the new one lacks."""
    dropped_columns: list[str]
    """The previous snapshot had these columns, and the new one lacks them."""
    precision: dict[str, str]
    """Each column that this call encoded was really computed in this type."""
    redone: int
    """This many rows overflowed, and were computed again in float32."""
    forms: list[dict[str, Any]]
    """Each entry gives a precision and a fast path that a model ran with, and their error."""
    captioned: int = 0
    """This many samples have a caption."""
    truncated: Mapping[str, int] = _EMPTY
    """Each text column cut this many captions to its `max_length`."""
    unknown_tokens: Mapping[str, int] = _EMPTY
    """Each text column has this many captions with a part that its tokenizer cannot read."""
    would_differ: Mapping[str, int] = _EMPTY
    """Corrected decoding or a downmix would change this many samples, for each reason."""
    duplicates: int = 0
    """This many samples have the same bytes as an earlier one."""
    seconds: Mapping[str, float] = _EMPTY
    """Each step of a run that wrote rows was busy for this long."""
    bottleneck: str | None = None
    """This step was busy for the longest."""
    limit: int | None = None
    """The run was a trial on this many samples."""
    withheld: str | None = None
    """The trial published nothing, for this reason."""
    summary: str = ""
    """The command line ends a run with this line. `as_dict` leaves it out."""


class PlanReport(_ReportOfRows):
    """`plan` returns this report of what a run would do.

    Example:
        >>> report = la.plan("recipe.yaml")
        >>> report.to_encode["vae_moments"], report.columns["moments"]["why"]
        (3, ['3 files changed'])
    """

    _IN_REPR = ("to_encode", "bytes", "fits", "failures", "seconds")

    store: str
    """The run would write to this folder or URL."""
    source: dict[str, str]
    """Each topic, such as "Labels", has a line on how the source is read."""
    warnings: list[str]
    """The source's layout gives these warnings, as far as its shards have been read."""
    shards: int
    """The source has this many shards."""
    shards_to_write: int
    """This many of the shards need work."""
    changes: list[str]
    """Each entry is a change in the source, such as "3 files added"."""
    columns: dict[str, dict[str, Any]]
    """Each column has the counts `encoded`, `carried_over` and `bytes`, and the reasons `why`."""
    dropped_columns: list[str]
    """The published snapshot has these columns, and the new one would lack them."""
    losses: list[str]
    """The run would give these warnings about what the published snapshot loses."""
    to_encode: dict[str, int]
    """This many samples would go through each stage's models."""
    bytes: int
    """The run would write this many bytes."""
    is_estimate: bool
    """The counts and sizes were estimated from a few samples."""
    free_bytes: int | None
    """The store's disk has this much room, if it says so."""
    fits: bool
    """The results would fit on the disk."""
    failures: list[str]
    """The run would fail for these reasons."""
    buckets: Mapping[str, int] = _EMPTY
    """Each aspect bucket, named `WIDTHxHEIGHT` in pixels, would hold this many samples."""
    view_buckets: Mapping[str, Mapping[str, int]] = _EMPTY
    """Each further view that has buckets has its own counts here."""
    buckets_are_estimate: bool = False
    """The counts of buckets, clips, captions and repeats were estimated from a few samples."""
    without_clips: Mapping[str, str] = _EMPTY
    """Each of these files gives a recipe for video no clip, for this reason."""
    files_probed: int | None = None
    """The clips were extrapolated from this many new files, so `without_clips` may lack some."""
    limit: int | None = None
    """The run would be a trial on this many samples."""
    withheld: str | None = None
    """The trial would publish nothing, for this reason."""
    seconds: float | None = None
    """The run would take about this long. Only `time=True` measures it."""
    timing: dict[str, Any] | None = None
    """The measurement gives `start_up`, `encoding`, `samples_timed`, `device` and `devices`."""


class StatusReport(_ReportOfRows):
    """`status` returns this summary of a store.

    Example:
        >>> la.status("train.zarr").columns["moments"]["shapes"]
        [[8, 32, 32]]
    """

    _IN_REPR = ("store", "snapshot", "samples", "rejected", "complete")

    store: str
    """The store lies in this folder, or at this URL."""
    snapshot: int | None
    """The published snapshot has this number, if there is one."""
    complete: bool
    """The published snapshot has every planned shard."""
    limit: int | None
    """The snapshot is a trial on this many samples."""
    shards: dict[str, int]
    """This many shards are `planned`, `read` and `published`."""
    samples: int
    """The snapshot holds this many samples."""
    rejected: int
    """This many inputs could not be used."""
    labelled: int
    """This many samples have a label."""
    captioned: int
    """This many samples have a caption."""
    classes: list[str]
    """The classes have these names, in the order of their labels."""
    buckets: dict[str, int]
    """Each aspect bucket, named `WIDTHxHEIGHT` in pixels, holds this many samples."""
    views: Mapping[str, Mapping[str, Any]] = _EMPTY
    """Each further view has these settings, which are the keys of a recipe's `image`."""
    view_buckets: Mapping[str, Mapping[str, int]] = _EMPTY
    """Each further view that has buckets has its own counts here."""
    columns: dict[str, dict[str, Any]]
    """Each column has its `shapes`, `dtype`, `bytes`, `fingerprint` and `conventions`."""
    rejects: dict[str, str]
    """Each of these keys was rejected for this reason."""
    unpublished_rejects: dict[str, str]
    """A run that has not published rejected these further keys."""
    would_differ: dict[str, str]
    """Corrected decoding would give each of these keys other pixels, for this reason."""
    statistics: dict[str, dict[str, Any]]
    """The latents and each encoder have a `mean` and a `std` for each channel."""
    statistics_are_partial: bool
    """Nothing is published yet, so the statistics cover only the finished shards."""


class VerifyReport(Report):
    """`verify` returns this report, which is true only if the store is undamaged.

    Example:
        >>> if not la.verify("train.zarr", repair=True):
        ...     la.run("recipe.yaml")
    """

    _IN_REPR = ("ok", "damage")
    _NOT_IN_JSON = ("ok",)

    ok: bool
    """No damage was found."""
    damage: list[str]
    """Each message names a damaged part."""

    def __bool__(self) -> bool:
        return self.ok


class GcReport(Report):
    """`gc` returns this report of what it removed, or in a dry run would remove.

    Example:
        >>> la.gc("train.zarr", dry_run=True).removed_bytes
        67200000
    """

    _IN_REPR = ("removed_files", "removed_bytes", "kept_snapshots", "dry_run")

    removed_files: int
    """This many files were removed."""
    removed_bytes: int
    """The removed files held this many bytes."""
    kept_snapshots: list[int]
    """These snapshots can still be opened."""
    unpublished_bytes: int
    """This much finished work is in no snapshot yet, and was kept for the next run."""
    running_writers: int
    """This many runs were at work on the store, so their columns were left alone."""
    dry_run: bool
    """The call only counted, and removed nothing."""


class PreviewReport(Report):
    """`preview` returns this report, which a notebook shows as the picture.

    Example:
        >>> la.preview("train.zarr", samples=2).psnr
        {'cat/0.jpg': 27.1, 'dog/0.jpg': 25.4}
    """

    _IN_REPR = ("path", "psnr")
    _NOT_IN_JSON = ("image", "median_psnr")

    path: str | None
    """The picture was written to this file."""
    psnr: dict[str, float | None]
    """Each sample's reconstruction has this PSNR in decibels, or None if it could not be had."""
    median_psnr: float | None
    """The samples have this median PSNR. `as_dict` leaves it out."""
    image: Image.Image
    """The picture has a column for each sample, above the charts. `as_dict` leaves it out."""

    def _repr_png_(self) -> bytes | None:
        return self.image._repr_png_()
