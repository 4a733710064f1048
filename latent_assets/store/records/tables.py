"""A sample table lists what one shard held, and gives the hashes that tie columns to it."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Annotated, NamedTuple, Self

from latent_assets.conventions import (
    CAPTIONS,
    CAPTIONS_WITH_CONTROLS,
    MAIN_VIEW,
    is_control,
    is_partner,
)
from latent_assets.hashing import digest_bytes
from latent_assets.store.records.base import OMITTED_IF_EMPTY, Record
from latent_assets.store.records.columns import Column


def caption_hash(caption: str) -> str:
    return digest_bytes(caption.encode())


def _digest_of(hashes: Iterable[str]) -> str:
    return digest_bytes("".join(hashes).encode())


def clip_key(file: str, start: int | None) -> str:
    """Return the key of a video's clip that starts at this frame, counted at the recipe's `fps`.

    A sample without a start, such as an image, has its file's key.
    """
    return file if start is None else f"{file}#{start}"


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
    further_captions: Annotated[list[list[str]], OMITTED_IF_EMPTY] = []
    """With `captions.several: all`, each row has its captions after the first here."""
    repeats: Annotated[list[int], OMITTED_IF_EMPTY] = []
    """An epoch has each row this many times."""
    partner_hashes: Annotated[dict[str, list[str]], OMITTED_IF_EMPTY] = {}
    """Each control and the mask have the hash of each row's picture, under their input's name."""
    file_hashes: Annotated[list[str], OMITTED_IF_EMPTY] = []
    """A clip, or a row with partners, has the hash of all the files that it was read from."""
    clip_frames: Annotated[list[int], OMITTED_IF_EMPTY] = []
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

    def hashes_for(self, column: Column) -> list[str]:
        """Return the hash of what each sample's row in the column is computed from."""
        return self.hashes_of(column.input)[: len(self.keys)]

    def content_for(self, column: Column) -> str:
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
