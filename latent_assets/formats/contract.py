"""What a format's writer is given: a store's rows, as the formats need them, and a place."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latent_assets.errors import ExportError, abridge
from latent_assets.posterior import draw, random_for
from latent_assets.sources import NO_LABEL
from latent_assets.store import NORMALIZATIONS, Store
from latent_assets.store.normalization import Affine


@dataclass(frozen=True)
class ExportOptions:
    seed: int = 0
    default_label: int | None = None
    """The label of the samples that have none."""
    source: Sequence[str] | None = None
    """Where the source is now, if it has moved."""
    split: str | None = None
    """The name of the split's folder, if not the recipe's."""


class Rows:
    def __init__(
        self, store: Store, options: ExportOptions, on_progress: Callable[[int, int], None]
    ) -> None:
        self.store = store
        self.options = options
        self.keys = store.keys
        self.written: list[str] = []
        """The keys, in the order in which they were written."""
        self._on_progress = on_progress

    @cached_property
    def labels(self) -> NDArray[np.int64]:
        labels, default = self.store.labels, self.options.default_label
        return labels if default is None else np.where(labels == NO_LABEL, default, labels)

    def required_labels(self) -> NDArray[np.int64]:
        if len(unlabelled := np.flatnonzero(self.labels == NO_LABEL)):
            raise ExportError(
                f"this format's trainer needs a label for every sample, but there is none for "
                f"{abridge(self.keys[row] for row in unlabelled)}. "
                "`--default-label 0` puts them in class 0."
            )
        return self.labels

    def each(self, rows: Iterable[int] | None = None) -> Iterator[int]:
        """These rows, or all, each counted as written once the next is asked for."""
        for row in range(len(self.keys)) if rows is None else rows:
            yield int(row)
            self.written.append(self.keys[row])
            self._on_progress(len(self.written), len(self.keys))

    def read(self, row: int, column: str = "moments") -> NDArray[Any]:
        values: NDArray[Any] = self.store.read(column, [row])[0]
        return values

    def sample(self, row: int) -> NDArray[np.float32]:
        """One draw from the posterior, which depends only on the seed and the key."""
        return draw(self.read(row), random_for(self.options.seed, self.keys[row]))

    def scaled_sample(self, row: int) -> NDArray[np.float32]:
        return self._scaling.apply(self.sample(row))

    @cached_property
    def _scaling(self) -> Affine:
        return NORMALIZATIONS["model"](self.store)

    def as_float16(self, row: int, values: NDArray[Any]) -> NDArray[np.float16]:
        with np.errstate(over="ignore"):
            narrowed = values.astype("<f2")
        if np.isinf(narrowed).any():
            raise ExportError(f"{self.keys[row]} has values too large for this format's float16.")
        return narrowed

    def refuse_collisions(self, names: Iterable[tuple[int, str]]) -> None:
        """`names` pairs each row with what the format calls it."""
        first: dict[str, int] = {}
        for row, name in names:
            if (rival := first.setdefault(name, row)) != row:
                raise ExportError(
                    f"{self.keys[rival]} and {self.keys[row]} would both become {name}. "
                    "Rename or remove one of them, and run the recipe again."
                )
