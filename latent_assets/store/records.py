"""This module defines the records in a store's groups: plans, tables, receipts and snapshots.

The fields' names are part of the stored format, and docs/format.md specifies every field.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property
from operator import not_
from typing import Annotated, Any, Generic, Literal, NamedTuple, Self, TypeVar, get_args

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, GetPydanticSchema

from latent_assets.conventions import (
    BUCKET_CROPS,
    CAPTIONS,
    CAPTIONS_WITH_CONTROLS,
    MAIN_VIEW,
    MASK,
    Compression,
    Conventions,
    control_input,
    is_control,
    is_partner,
    split_view,
)
from latent_assets.hashing import digest_bytes, digest_json
from latent_assets.statistics import ChannelStats

# This skips validation, so that unknown keys survive and numbers keep their int or float type.
_KEPT_AS_WRITTEN = GetPydanticSchema(lambda _, schema_of: schema_of(dict[str, Any]))

# Such a field is not written while it is empty, so the digests of released records stay the same.
_OMITTED_IF_EMPTY = Field(exclude_if=not_)

ColumnKind = Literal[
    "moments",
    "first_frame",
    "controls",
    "mask",
    "features",
    "text_pooled",
    "text_mask",
    "text",
    "unknown",
]
"""A column's name starts with its kind, which is the first of these that fits.

Only a later release can have written a column of an unknown kind.
"""


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


RecordT = TypeVar("RecordT", bound=Record)


class Versioned(NamedTuple, Generic[RecordT]):
    """This pair has a record and its number in the series that it belongs to."""

    version: int
    record: RecordT


class PlannedShard(Record):
    """A planned shard has its files, as paths below the source's root, and their kind."""

    kind: str
    files: list[str]


class Plan(Record):
    """A plan has the shards that one step of planning added, by name."""

    shards: dict[str, PlannedShard]


def caption_hash(caption: str) -> str:
    return digest_bytes(caption.encode())


def _digest_of(hashes: Iterable[str]) -> str:
    return digest_bytes("".join(hashes).encode())


def clip_key(file: str, start: int) -> str:
    """Return the key of a video's clip that starts at this frame, counted at the recipe's `fps`."""
    return f"{file}#{start}"


def file_of(key: str) -> str:
    """Return the key of the file that a clip comes from. Any other key is returned unchanged."""
    file, mark, start = key.rpartition("#")
    return file if mark and start.isdecimal() else key


class TextRow(NamedTuple):
    """A text row is what one row of a text column is computed from."""

    sample: int | None
    """The caption belongs to this row of the table. The empty caption's extra row has None."""
    caption: str


class SampleTable(Record):
    """A sample table lists what one shard held when it was read. Each list has one item a row.

    An optional list is empty if it does not apply, as `captions` is when no sample has one.
    """

    keys: list[str]
    labels: list[int]
    hashes: list[str]
    rejects: dict[str, str]
    stamp: str
    """The stamp is a digest of the files' names, sizes, times and labels, to notice changes."""
    inodes: str = ""
    """This is a digest of the files' inode numbers. It is empty if they were not stable."""
    decode: str
    """These decoding settings decided which samples were rejected."""
    decoders: str
    """These versions of the decoders rejected the samples. Other versions may accept them."""
    file_stamps: list[str] = []
    """Each row has a stamp of its own, unless a file changed while the shard was read."""
    would_differ: dict[str, str] = {}
    """This maps keys to the reason why corrected decoding would differ from plain decoding."""
    captions: list[str | None] = []
    further_captions: Annotated[list[list[str]], _OMITTED_IF_EMPTY] = []
    """With `captions.several: all`, each row has its captions after the first here."""
    repeats: Annotated[list[int], _OMITTED_IF_EMPTY] = []
    """An epoch has each row this many times."""
    partner_hashes: Annotated[dict[str, list[str]], _OMITTED_IF_EMPTY] = {}
    """Each control and the mask have the hash of each row's picture, under their input's name."""
    file_hashes: Annotated[list[str], _OMITTED_IF_EMPTY] = []
    """A clip, or a row with partners, has the hash of all the files that it was read from."""
    clip_frames: Annotated[list[int], _OMITTED_IF_EMPTY] = []
    """Each of a video recipe's clips has this many frames."""
    frames: list[list[int]] = []
    """With buckets, these numbers say where each row's crop lies in its image."""
    view_frames: dict[str, list[list[int]]] = {}
    """Each further view or partner that has buckets has its own `frames` here."""
    seconds: list[float] = []
    """This list has each audio clip's duration. It is empty for imported clips."""
    doubts: dict[str, str] | None = None
    """Each rule about the layout has its warning here. It is None if no rules were applied."""
    ranked_classes: dict[str, int] = {}
    """Each of the rows' classes has its label here, if the labels are the ranks of names."""
    stated_classes: list[str] = []
    """The shard's file gives these names to the labels 0, 1, 2 and so on."""

    @cached_property
    def content(self) -> str:
        """Return the digest of the rows' hashes, which ties a column's rows to this table."""
        return _digest_of(self.hashes)

    @property
    def files(self) -> list[str]:
        """Return the key of each row's file, which differs from the row's key for a clip."""
        return list(map(file_of, self.keys)) if self.clip_frames else self.keys

    @property
    def all_captions(self) -> list[str | None]:
        return self.captions or [None] * len(self.keys)

    @property
    def text_rows(self) -> list[TextRow]:
        """List a text column's rows: the first captions, the empty one, and the further ones."""
        first = [TextRow(row, caption or "") for row, caption in enumerate(self.all_captions)]
        further = enumerate(self.further_captions)
        return [
            *first,
            TextRow(None, ""),
            *(TextRow(row, caption) for row, captions in further for caption in captions),
        ]

    @property
    def caption_hashes(self) -> list[str]:
        return self.hashes_of(CAPTIONS)[: len(self.keys)]

    @property
    def caption_content(self) -> str:
        """Return the digest of the captions' hashes, which ties a text column to this table."""
        return self.content_of(CAPTIONS)

    def hashes_of(self, input_name: str) -> list[str]:
        """Return the hash of each row that a column of this input stores, extra rows included."""
        if input_name == CAPTIONS:
            return self._text_hashes
        if input_name == CAPTIONS_WITH_CONTROLS:
            return self._text_hashes_with_controls
        if is_partner(input_name):
            return self.partner_hashes.get(input_name, [])
        return self.hashes

    def content_of(self, input_name: str) -> str:
        """Return the digest that ties the columns of this input to the table."""
        hashes, rows = self.hashes_of(input_name), len(self.keys)
        if hashes is self.hashes:
            return self.content
        # The empty caption follows the samples' rows, and is the same in every table.
        further = hashes[rows + 1 :]
        return _digest_of([*hashes[:rows], "+", *further] if further else hashes[:rows])

    @property
    def contents(self) -> dict[str, str]:
        """Return the content of the main view, of the captions and of each partner, by input."""
        inputs = [MAIN_VIEW, CAPTIONS, *self.partner_hashes]
        if any(map(is_control, self.partner_hashes)):
            inputs.append(CAPTIONS_WITH_CONTROLS)
        return {name: self.content_of(name) for name in inputs}

    def hashes_for(self, column: "Column") -> list[str]:
        """Return the hash of what each sample's row in the column is computed from."""
        return self.hashes_of(column.input)[: len(self.keys)]

    def content_for(self, column: "Column") -> str:
        return self.content_of(column.input)

    @cached_property
    def _text_hashes(self) -> list[str]:
        return [caption_hash(row.caption) for row in self.text_rows]

    @cached_property
    def _text_hashes_with_controls(self) -> list[str]:
        controls = [self.partner_hashes[n] for n in sorted(self.partner_hashes) if is_control(n)]
        return [
            text if row is None else _digest_of([text, *(hashes[row] for hashes in controls)])
            for (row, _), text in zip(self.text_rows, self._text_hashes, strict=True)
        ]

    @property
    def buckets(self) -> Counter[str]:
        """Count the rows in each bucket, by `WIDTHxHEIGHT`."""
        return Counter(f"{width}x{height}" for _, _, height, width, *_ in self.frames)

    def of_view(self, view: str) -> Self:
        """Return the table with this view's crop boxes as its `frames`."""
        frames = self.frames if view == MAIN_VIEW else self.view_frames.get(view, [])
        of_partners = {name: own for name, own in self.view_frames.items() if is_partner(name)}
        return self.model_copy(update={"frames": frames, "view_frames": of_partners})

    def ranked_among(self, ranks: Mapping[str, int]) -> Self:
        """Return the table with these labels for its ranked classes, or itself if it has them."""
        classes = {name: ranks.get(name, label) for name, label in self.ranked_classes.items()}
        if classes == self.ranked_classes:
            return self
        new = {label: classes[name] for name, label in self.ranked_classes.items()}
        labels = [new.get(label, label) for label in self.labels]
        return self.model_copy(update={"labels": labels, "ranked_classes": classes})

    def has_the_rows_of(self, other: "SampleTable") -> bool:
        facts = "hashes", "captions", "further_captions", "partner_hashes"
        return all(getattr(self, name) == getattr(other, name) for name in facts)

    def says_the_same_as(self, other: "SampleTable") -> bool:
        """Tell whether the two tables are equal apart from their stamps."""
        facts = type(self).model_fields.keys() - {"stamp", "inodes", "file_stamps"}
        return all(getattr(self, name) == getattr(other, name) for name in facts)


class Column(Record):
    """This record describes a column, which has one array for each sample."""

    name: str
    fingerprint: str
    settings: dict[str, Any]
    """The settings fully determine the values, and the fingerprint is their digest."""
    conventions: Annotated[Conventions, _KEPT_AS_WRITTEN]
    dtype: str
    dimensions: list[str]
    """These are the names of one sample's axes."""
    sequence_axis: int | None = None
    """If samples differ in length, they are concatenated along this axis."""
    statistics: str
    """The column counts toward the snapshot's statistics of this name."""

    @property
    def view(self) -> str:
        """Return the name of the column's view, which is empty for the main view and for text."""
        return split_view(self.name)[0]

    @property
    def kind(self) -> ColumnKind:
        """Tell what the column holds. The format records this as the name's start in its view."""
        kinds: tuple[ColumnKind, ...] = get_args(ColumnKind)
        return next(filter(split_view(self.name)[1].startswith, kinds), "unknown")

    @property
    def input(self) -> str:
        """Return the name of what the rows are computed from: a view, a partner or the captions."""
        if self.is_of_captions:
            return CAPTIONS_WITH_CONTROLS if self.conventions.get("sees_controls") else CAPTIONS
        if self.kind == "controls":
            return control_input(self.name.partition("/")[2])
        return MASK if self.kind == "mask" else self.view

    @property
    def is_of_captions(self) -> bool:
        return self.kind in ("text", "text_pooled", "text_mask")

    @property
    def is_of_video(self) -> bool:
        return "fps" in self.conventions

    @property
    def has_buckets(self) -> bool:
        return self.conventions.get("crop") in BUCKET_CROPS

    @property
    def is_discrete(self) -> bool:
        """Tell whether the column holds a tokenizer's integer codes in the place of moments."""
        return self.conventions.get("discrete", False)

    @property
    def is_imported(self) -> bool:
        """Tell whether another tool computed the values, so the conventions are only declared."""
        return "imported" in self.settings


class Sums(Record):
    """Sums are the stored form of `ChannelStats`."""

    count: int
    mean: list[float]
    squared_deviations: list[float]

    @classmethod
    def of(cls, stats: ChannelStats) -> Self:
        mean, deviations = stats.mean.tolist(), stats.squared_deviations.tolist()
        return cls(count=stats.count, mean=mean, squared_deviations=deviations)

    def as_stats(self) -> ChannelStats:
        return ChannelStats(self.count, np.array(self.mean), np.array(self.squared_deviations))


class ArrayRecord(Record):
    """This record describes one Zarr array, which is chunked along its first axis only."""

    path: str
    shape: list[int]
    dtype: str
    dimensions: list[str]
    chunk_length: int
    chunks_per_file: int
    compression: Compression
    file_sizes: list[int]

    def file_name(self, number: int) -> str:
        return f"{self.path}/c.{number}" + ".0" * (len(self.shape) - 1)


class Receipt(Record):
    """A receipt is written last, and proves that a column of a shard is whole."""

    content: str
    table: int
    """The rows were encoded from this version of the sample table."""
    rows: int
    arrays: list[ArrayRecord]
    array_of_row: list[int] | None
    """If there are several arrays, this list says which one holds each row."""
    lengths: list[int] | None
    """In a column of sequences, this list has each row's length."""
    sums: Sums | None
    provenance: dict[str, Any]
    """The provenance names the device, the precision and the throughput of the computation."""
    extra_rows: int = 0
    """Extra rows follow the samples' rows. Only text has them, as `SampleTable.text_rows` says."""
    truncated: list[int] = []
    """These rows' captions were truncated to the encoder's maximum length."""
    with_unknown_tokens: list[int] = []
    """In these rows' captions, the tokenizer read some text as its unknown token."""

    @property
    def stored_bytes(self) -> int:
        return sum(sum(array.file_sizes) for array in self.arrays)


class PublishedShard(Record):
    """A snapshot's entry for a shard names the versions of its table and of its receipts."""

    name: str
    rows: int
    rejected: int
    content: str
    table: int
    receipts: dict[str, int]
    stamp: str | None = None
    """The table's stamp covers the keys and the labels, which the content does not."""
    caption_content: str | None = None
    other_contents: Annotated[list[str], _OMITTED_IF_EMPTY] = []
    """The columns that are computed from partners have these contents."""

    def describes(self, record: SampleTable | Receipt) -> bool:
        """Tell whether this record was published. A lost record's version can be reused."""
        if isinstance(record, Receipt):
            return record.content in (self.content, self.caption_content, *self.other_contents)
        return self.stamp in (None, record.stamp) and record.content == self.content


class Snapshot(Record):
    """A snapshot names the complete set of tables and receipts that readers see."""

    recipe: dict[str, Any]
    classes: list[str]
    columns: list[Column]
    shards: list[PublishedShard]
    statistics: dict[str, Sums]

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)

    @property
    def digest(self) -> str:
        """Identify the snapshot. Its version cannot, since a rebuilt store starts at 1 again."""
        return digest_json(self.model_dump())

    def of_view(self, view: str) -> "Snapshot":
        """Return the snapshot that a recipe with this view as its `image` would have published."""
        recipe = dict(self.recipe)
        views = recipe.pop("views", {})
        if view != MAIN_VIEW:
            recipe["image"] = views[view]
        kept = [column for column in self.columns if column.view == view or column.is_of_captions]
        # A view's columns follow the texts in the whole snapshot, but come first in their own.
        kept.sort(key=lambda column: column.is_of_captions)
        names = {name: split_view(name)[1] for c in kept for name in (c.name, c.statistics)}
        columns = [
            column.model_copy(
                update={"name": names[column.name], "statistics": names[column.statistics]}
            )
            for column in kept
        ]
        shards = [
            shard.model_copy(
                update={"receipts": {names[c.name]: shard.receipts[c.name] for c in kept}}
            )
            for shard in self.shards
        ]
        statistics = {
            new: self.statistics[old] for old, new in names.items() if old in self.statistics
        }
        return Snapshot(
            recipe=recipe,
            classes=self.classes,
            columns=columns,
            shards=shards,
            statistics=statistics,
        )
