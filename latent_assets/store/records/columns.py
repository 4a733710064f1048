"""A column's record says what its rows hold, and what they are computed from."""

from typing import Annotated, Any, Literal, get_args

from pydantic import GetPydanticSchema

from latent_assets.conventions import (
    BUCKET_CROPS,
    CAPTIONS,
    CAPTIONS_WITH_CONTROLS,
    MASK,
    Conventions,
    control_input,
    split_view,
)
from latent_assets.store.records.base import Record

# This skips validation, so that unknown keys survive and numbers keep their int or float type.
_KEPT_AS_WRITTEN = GetPydanticSchema(lambda _, schema_of: schema_of(dict[str, Any]))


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
