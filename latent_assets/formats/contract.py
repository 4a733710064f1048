"""An export format is a function that writes a store's `Rows` to a `Destination`.

A `Format` pairs that function with what the format needs of a store, and with what it can hold.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from latent_assets.errors import ExportError, abridge
from latent_assets.formats.destinations import Destination
from latent_assets.formats.values import quick_draws
from latent_assets.media.contract import CropBox
from latent_assets.posterior import draw, random_for
from latent_assets.sources import NO_LABEL
from latent_assets.store import NORMALIZATIONS, Store
from latent_assets.store.normalization import Affine

Medium = Literal["images", "audio", "video"]
Extra = Literal["buckets", "captions", "further captions", "repeats"]


class UnmetNeed(NamedTuple):
    """A store lacks something that a format needs."""

    reason: str
    """The reason is one or more whole sentences."""
    settings: Mapping[str, Any]
    """These keys of a recipe would meet the need. `image` stands for the section that crops."""


class Format(NamedTuple):
    """A format is a writer, with the settings and the place that its trainer expects."""

    write: Callable[["Rows", Destination], list[str] | None]
    """The writer returns the flags that make the trainer read the export, if it needs any."""
    presets: tuple[str, ...]
    """These presets make what the trainer usually gets. A store that differs gives a warning."""
    subfolder: str = ""
    """The files go here below the output folder. `{split}` and `{size}` are filled in."""
    default_split: str = ""
    other_models: tuple[str, ...] = ()
    """The format's own script offers these VAEs, besides those of the presets."""
    may_be_zip: bool = False
    has_features: bool = False
    media: tuple[Medium, ...] = ("images",)
    holds: tuple[Extra, ...] = ()
    """The format has a place for these. Buckets are otherwise refused, and the rest is left out."""
    unmet_needs: Callable[[Store], Iterable[UnmetNeed]] = lambda store: ()
    """This function checks a store, which may lack even a VAE, before anything is written."""


@dataclass(frozen=True)
class ExportOptions:
    """The options hold the user's choices, which `latent_assets.export` documents."""

    seed: int = 0
    default_label: int | None = None
    source: Sequence[str] | None = None
    split: str | None = None
    view: str | None = None


class Rows:
    """A writer reads the store through this class, which notes the rows and columns that it takes.

    Attributes:
        columns_read: The export reports the other columns as left out.
        dropped: A writer adds a phrase here for anything else that it leaves out.
    """

    def __init__(
        self, store: Store, options: ExportOptions, on_progress: Callable[[int, int], None]
    ) -> None:
        self.store, self.options, self.keys = store, options, store.keys
        self.labels, self.written_keys = store.labels, list[str]()
        if options.default_label is not None:
            self.labels = np.where(self.labels == NO_LABEL, options.default_label, self.labels)
        self.has_labels = bool((self.labels != NO_LABEL).any())
        self.has_buckets = store.moments_column.has_buckets
        self.columns_read, self.dropped = set[str](), list[str]()
        self._on_progress = on_progress

    def required_labels(self) -> NDArray[np.int64]:
        """Return each row's label, or raise ExportError if a row has none."""
        unlabelled = np.flatnonzero(self.labels == NO_LABEL)
        if len(unlabelled):
            raise ExportError(
                "this format's trainer needs a label for every sample, but there is none for "
                f"{abridge(self.keys[row] for row in unlabelled)}. "
                "`--default-label 0` puts them in class 0."
            )
        return self.labels

    @cached_property
    def captions(self) -> list[Sequence[str]]:
        """Return each row's captions, of which it may have none or several."""
        return [tuple(self.store.captions_of(row)) for row in range(len(self.keys))]

    @cached_property
    def extras(self) -> list[Extra]:
        """Return what the sample tables have that not every format can hold."""
        found: set[Extra] = set()
        for table in self.store.tables():
            present: dict[Extra, bool] = {
                "buckets": bool(table.frames),
                "captions": any(table.captions),
                "further captions": any(table.further_captions),
                "repeats": any(repeats != 1 for repeats in table.repeats),
            }
            found.update(extra for extra, is_present in present.items() if is_present)
        return sorted(found)

    def crop_box(self, row: int) -> CropBox:
        """Return where a row's crop lies in its image. The store must have buckets."""
        return CropBox(*self._crop_boxes[row].tolist())

    def by_bucket(self) -> dict[str, NDArray[np.int64]]:
        """Return the rows of each bucket by `WIDTHxHEIGHT`. Squares are one group with no name."""
        if not self.has_buckets:
            return {"": np.arange(len(self.keys))}
        groups = self.store.rows_by_shape("moments").values()
        boxes = [self.crop_box(group[0]) for group in groups]
        return {f"{b.width}x{b.height}": np.sort(g) for b, g in zip(boxes, groups, strict=True)}

    def each(self, rows: Iterable[int] | None = None) -> Iterator[int]:
        """Yield the given rows, or all. A row counts as written when the next one is asked for."""
        for row in range(len(self.keys)) if rows is None else rows:
            yield int(row)
            self.count_as_written([row])

    def count_as_written(self, rows: Iterable[int]) -> None:
        for row in rows:
            self.written_keys.append(self.keys[row])
            self._on_progress(len(self.written_keys), len(self.keys))

    def read(self, row: int, column: str = "moments") -> NDArray[Any]:
        self.columns_read.add(column)
        values: NDArray[Any] = self.store.read(column, [row])[0]
        return values

    def read_text(self, row: int, column: str, caption: int = 0) -> NDArray[Any]:
        self.columns_read.add(column)
        return self.store.read_text(column, row, caption)

    def sample(self, row: int) -> NDArray[np.float32]:
        """Return one draw from the row's posterior. Its noise depends only on the seed and key."""
        return draw(self.read(row), random_for(self.options.seed, self.keys[row]))

    def quick_samples(self, rows: Sequence[int], column: str) -> NDArray[np.float32]:
        """Draw from these rows at once. Released formats use `sample`, to keep their bytes."""
        self.columns_read.add(column)
        random = random_for(self.options.seed, self.keys[rows[0]], column)
        return quick_draws(self.store.read(column, rows), random)

    def scaled_sample(self, row: int) -> NDArray[np.float32]:
        """Return `sample(row)` with the VAE's own shift and scale applied."""
        return self.scaling.apply(self.sample(row))

    @cached_property
    def scaling(self) -> Affine:
        return NORMALIZATIONS["model"](self.store)

    def as_float16(self, row: int, values: NDArray[Any]) -> NDArray[np.float16]:
        """Convert a row's values to float16, or raise ExportError if they overflow."""
        with np.errstate(over="ignore"):
            narrowed = values.astype("<f2")
        if np.isinf(narrowed).any():
            raise ExportError(f"{self.keys[row]} has values too large for this format's float16.")
        return narrowed

    def refuse_collisions(self, names: Iterable[tuple[int, str]]) -> None:
        """Raise ExportError if two of these pairs of a row and its new name share a name."""
        first_rows: dict[str, int] = {}
        for row, name in names:
            if first_rows.setdefault(name, row) != row:
                raise ExportError(
                    f"{self.keys[first_rows[name]]} and {self.keys[row]} would both become {name}. "
                    "Rename or remove one of them, and run the recipe again."
                )

    @cached_property
    def _crop_boxes(self) -> NDArray[np.int32]:
        return np.concatenate([np.array(t.frames, np.int32) for t in self.store.tables() if t.keys])
