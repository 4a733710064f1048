"""This module counts a dataset's rows by what decides their size: shapes, frames and captions.

`plan` turns the counts into bytes. `plan`, `status`, `run` and the UI all report them in the same
words. Counts that are extrapolated from a few files are fractions until they are reported.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple, Self

from latent_assets.conventions import MAIN_VIEW
from latent_assets.errors import counted
from latent_assets.store import SampleTable

_NUMBERS = ("rows", "files", "further_captions", "extra_repeats", "steps")


class CropShape(NamedTuple):
    """A crop has this height and width in pixels. Only a video recipe's crops have `frames`."""

    height: int
    width: int
    frames: int | None = None

    @property
    def bucket(self) -> str:
        return f"{self.width}x{self.height}"


@dataclass
class RowCounts:
    rows: float = 0
    files: float = 0
    """The rows come from this many files, since a video may give several."""
    further_captions: float = 0
    """The samples have this many captions besides their first ones."""
    extra_repeats: float = 0
    """An epoch has this many samples more than there are rows."""
    steps: float = 0
    """The moments of audio have this total length. A sample table does not give it."""
    shapes: dict[tuple[str, CropShape], float] = field(default_factory=lambda: defaultdict(float))
    """Each input that has buckets has this many rows of each shape."""

    @classmethod
    def of(cls, table: SampleTable) -> Self:
        rows = len(table.keys)
        files = len(set(table.files)) if table.clip_frames else rows
        counts = cls(rows, files, sum(map(len, table.further_captions)))
        counts.extra_repeats = sum(table.repeats) - len(table.repeats)
        for name, boxes in {MAIN_VIEW: table.frames, **table.view_frames}.items():
            crops = zip_longest(boxes, table.clip_frames)
            found = Counter((height, width, frames) for (_, _, height, width, *_), frames in crops)
            for shape, count in found.items():
                counts.shapes[name, CropShape(*shape)] = count
        return counts

    def add(self, other: "RowCounts", times: float = 1) -> None:
        for name in _NUMBERS:
            setattr(self, name, getattr(self, name) + times * getattr(other, name))
        for shape, count in other.shapes.items():
            self.shapes[shape] += times * count

    def scaled(self, factor: float) -> "RowCounts":
        result = RowCounts()
        result.add(self, factor)
        return result

    def shapes_of(self, input_name: str) -> dict[CropShape, float]:
        return {shape: n for (name, shape), n in self.shapes.items() if name == input_name}

    def buckets_of(self, input_name: str) -> dict[str, int]:
        """Count an input's rows by `WIDTHxHEIGHT`, with the fullest bucket first."""
        buckets: dict[str, float] = defaultdict(float)
        for shape, count in self.shapes_of(input_name).items():
            buckets[shape.bucket] += count
        return {name: round(buckets[name]) for name in sorted(buckets, key=lambda n: -buckets[n])}

    def as_data(self) -> dict[str, Any]:
        """Return the keys of `--json` that apply to these rows, as docs/running.md has them."""
        data: dict[str, Any] = {}
        clips = [(s.frames, s.bucket, n) for s, n in self.shapes_of(MAIN_VIEW).items() if s.frames]
        if clips:
            by_length: dict[str, dict[str, int]] = {}
            for frames, bucket, count in sorted(clips):
                by_length.setdefault(str(frames), {})[bucket] = round(count)
            data["clips"], data["files"] = round(self.rows), round(self.files)
            data["frames"] = round(sum(frames * count for frames, _, count in clips))
            data["clips_by_length"] = by_length
        if self.further_captions:
            data["further_captions"] = round(self.further_captions)
        if self.extra_repeats:
            data["samples_per_epoch"] = round(self.rows + self.extra_repeats)
        return data


def describe_samples(samples: int, data: Mapping[str, Any]) -> str:
    """Return `12 samples`, or `12 clips from 5 files` if `data`, from `as_data`, is of video."""
    if "clips" in data:
        return f"{counted(data['clips'], 'clip')} from {counted(data['files'], 'file')}"
    return counted(samples, "sample")


def clip_rows(by_length: Mapping[str, Mapping[str, int]]) -> list[tuple[int, str, int]]:
    """Turn `clips_by_length` into the rows of a table: the frames, the bucket and the clips."""
    return [
        (int(frames), bucket, count)
        for frames, buckets in by_length.items()
        for bucket, count in buckets.items()
    ]
