"""`StoreReader` holds one store with a dataset's options, and knows the shapes of its rows.

The reader also reads what differs in length from sample to sample, which is audio and text.
`reading.py` reads all other columns, a whole batch at a time.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from latent_assets.hashing import digest_json
from latent_assets.statistics import ChannelStats
from latent_assets.store import Store
from latent_assets.training.columns import FIRST_FRAME, MOMENTS, ChosenColumn, Columns
from latent_assets.training.latents import LatentTransform
from latent_assets.training.metadata import SampleMetadata
from latent_assets.training.noise import Randomness
from latent_assets.training.repeats import Repeats


@dataclass(frozen=True, eq=False)
class StoreReader:
    """A reader holds one store, and the options with which a dataset reads that store.

    A mixture has changed copies of its datasets' readers, which share the store and the metadata.
    """

    store: Store
    metadata: SampleMetadata
    repeats: Repeats
    columns: Columns
    transform: LatentTransform
    statistics: dict[str, ChannelStats]
    labels: NDArray[np.int64]
    classes: list[str]
    window: int | None
    caption_dropout: float
    draws_captions: bool
    """This flag is true if some rows have several captions, and any of them may be drawn."""
    epoch: torch.Tensor
    """The epoch lies in shared memory, so that `set_epoch` reaches persistent workers."""
    place_in_mixture: int | None = None
    earlier_splits: int = 0
    """Each split hashes the keys anew, or the second split of a dataset would hold out nothing."""

    @cached_property
    def layout(self) -> dict[str, object]:
        """Return what must be equal for two readers' items to share a batch, besides a bucket."""
        has_buckets = self.metadata.has_buckets
        layout: dict[str, object] = {"has_buckets": has_buckets}
        if has_buckets and self.columns.vae:
            layout["downsampling"] = self.columns.vae.conventions.get("downsampling")
        if MOMENTS in self.columns.by_role:
            layout["transform"] = self.transform.kind
        return layout | {role: self._fixed_axes(c) for role, c in self.columns.by_role.items()}

    def _fixed_axes(self, column: ChosenColumn) -> list[object]:
        """Return the sizes of the column's axes that depend on neither a bucket nor a length."""
        stored = column.stored
        shape: list[object] = list(self.store.stored_shape(stored.name, 0))
        if stored.sequence_axis is not None:
            del shape[stored.sequence_axis]  # A batch pads its sequences.
        has_buckets = stored.has_buckets if column.has_own_crop else self.metadata.has_buckets
        if not has_buckets or stored.is_of_captions:
            return shape
        if stored.kind != "features":
            return shape[:-3] if stored.is_of_video else shape[:-2]
        if len(shape) == 2:
            # The number of tokens follows from the bucket, by a rule that these keys decide.
            rule = map(stored.conventions.get, ("encoder", "pixels", "size", "output"))
            return [shape[-1], *rule]
        return shape

    @cached_property
    def further_sizes(self) -> list[NDArray[np.int32]]:
        """Return the sizes, besides its bucket, in which a row must equal the rest of its batch.

        Each array has a number for each row: a clip's length, or one side of a control's bucket.
        """
        sizes, by_role = [], self.columns.by_role
        if self.metadata.clip_frames is not None and by_role.keys() & {MOMENTS, FIRST_FRAME}:
            sizes.append(self.metadata.clip_frames)
        for _, column in sorted(by_role.items()):
            if column.has_own_crop and column.stored.has_buckets:
                sizes.extend(self.metadata.control_sizes[column.stored.input].T)
        return sizes

    def shape_numbers(self) -> NDArray[np.int64]:
        """Return a number for each row, which is equal for rows of one shape, in any store."""
        vae, has_buckets = self.columns.vae, self.metadata.has_buckets
        sides = self.metadata.bucket_sizes
        if not has_buckets:
            size = self.store.snapshot.columns[0].conventions.get("size", 0)
            sides = np.full((len(self.store), 2), size)
        downsampling = vae.conventions["downsampling"] if vae and not vae.is_discrete else 1
        # The lowest bit keeps buckets apart from squares, whose items have fewer fields.
        numbers = np.asarray((sides // downsampling) @ [2**32, 2] + has_buckets, np.int64)
        if not self.further_sizes:
            return numbers
        # Any number of sizes must fit in 64 bits, so each distinct combination is hashed.
        table = np.column_stack([numbers, *self.further_sizes])
        distinct, places = np.unique(table, axis=0, return_inverse=True)
        hashes = [int(digest_json(sizes), 16) % 2**63 for sizes in distinct.tolist()]
        return np.array(hashes, np.int64)[places.ravel()]

    def latent_size(self, row: int) -> tuple[int, int] | None:
        """Return the height and the width of a row's latents, or None if they form no grid."""
        vae = self.columns.vae
        if vae is None or vae.dimensions[-2:] != ["height", "width"]:
            return None
        height, width = self.store.stored_shape(vae.name, row)[-2:]
        return height // self.transform.fold, width // self.transform.fold

    def read_audio(self, row: int, random: Randomness) -> dict[str, Any]:
        """Return the fields of a random window of an audio clip, which zeros pad if it is short."""
        column = self.columns.by_role[MOMENTS]
        total = self.store.stored_shape(column.stored.name, row)[-1]
        length = self.window or total
        steps = min(total, length)
        start = int(random.integers(total - steps + 1)[0])
        moments = self.store.read_window(column.stored.name, row, start, start + steps)
        values = self.transform.apply(moments[None].astype(column.dtype, order="C"), random)[0]
        conventions, seconds = column.stored.conventions, float(self.metadata.seconds[row])
        seconds_per_step = conventions["downsampling"] / conventions["sampling_rate"]
        return {
            self.transform.field: torch.from_numpy(np.pad(values, [(0, 0), (0, length - steps)])),
            "mask": torch.from_numpy(np.arange(length) < steps),
            "start_seconds": start * seconds_per_step,
            "total_seconds": total * seconds_per_step if math.isnan(seconds) else seconds,
        }

    def read_text(self, name: str, row: int | None, caption: int = 0) -> dict[str, torch.Tensor]:
        """Return an encoder's fields for a row's caption, or for the empty one if `row` is None."""

        def read(column: str, dtype: str) -> torch.Tensor:
            if row is not None:
                values = self.store.read_text(column, row, caption)
                return torch.from_numpy(values.astype(dtype, copy=False))
            if column not in self._empty_caption:
                self._empty_caption[column] = self.store.read_empty(column)
            return torch.from_numpy(self._empty_caption[column].astype(dtype))

        text = self.columns.by_role[f"text/{name}"]
        tensors = {"text": read(text.stored.name, text.dtype)}
        if pooled := self.columns.by_role.get(f"text_pooled/{name}"):
            tensors["text_pooled"] = read(pooled.stored.name, pooled.dtype)
        if text.token_mask:
            tensors["text_mask"] = read(text.token_mask, "bool")
        else:
            tensors["text_mask"] = torch.ones(len(tensors["text"]), dtype=torch.bool)
        return tensors

    @cached_property
    def _empty_caption(self) -> dict[str, NDArray[Any]]:
        """Return the empty caption's rows that have been read so far, by column."""
        return {}


class SeededReader(NamedTuple):
    """This record has a reader, and the seed and the current epoch of its noise."""

    reader: StoreReader
    seed: int
    epoch: int
