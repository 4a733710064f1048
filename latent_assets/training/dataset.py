"""A torch dataset that reads a batch at a time, and draws fresh noise for every epoch."""

import math
import os
from collections.abc import Collection, Sequence
from typing import Any, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from latent_assets.errors import suggest
from latent_assets.store import NORMALIZATIONS, Normalize, open_store
from latent_assets.training.collation import Item, Stacked
from latent_assets.training.latents import CodeMaker, LatentMaker, Latents
from latent_assets.training.noise import Randomness, randomness_for
from latent_assets.training.reading import read_clips, read_oriented
from latent_assets.training.tables import Tables, decoded
from latent_assets.training.text import TextColumn


class LatentDataset(Dataset[dict[str, Any]]):
    """One snapshot of a store, with an item for each sample. docs/reading.md lists its fields.

    The noise, the orientation and the window depend only on the seed, the epoch and the key.
    Under a `LatentLoader`, they also differ between two draws of one key in one epoch.
    """

    def __init__(
        self,
        store: str | os.PathLike[str],
        normalize: Normalize = "model",
        seed: int = 0,
        *,
        latents: Latents = "sample",
        target_std: float | None = None,
        columns: Collection[str] | None = None,
        flip: bool = True,
        window: int | None = None,
        caption_dropout: float = 0.0,
        snapshot: int | None = None,
    ) -> None:
        _require_one_of("normalize", normalize, NORMALIZATIONS)
        _require_one_of("latents", latents, get_args(Latents))
        if target_std is not None and not (normalize == "channel" and target_std > 0):
            raise ValueError("target_std takes a positive number, and needs normalize='channel'.")
        if not 0 <= caption_dropout <= 1:
            raise ValueError(
                f"caption_dropout is {caption_dropout!r}, but takes a share from 0 to 1."
            )
        self._caption_dropout = caption_dropout
        self.store = open_store(store, snapshot)
        self.seed = int(seed)
        self._latents = latents
        self._moments = self.store.column("moments")
        self._is_audio = self._moments.sequence_axis is not None
        if window is not None and not (self._is_audio and isinstance(window, int) and window > 0):
            raise ValueError(f"window is {window!r}, but takes a number of steps, for audio only.")
        self._window = window

        plain = ["moments", *(f"features/{name}" for name in self.store.feature_names)]
        plain += (f"text/{name}" for name in self.store.text_names)
        self._columns = (
            [columns] if isinstance(columns, str) else list(plain if columns is None else columns)
        )
        for column in self._columns:
            _require_one_of("a column", column, plain)
        names = (name for name in self.store.text_names if f"text/{name}" in self._columns)
        self._texts = {name: TextColumn(self.store, name) for name in names}
        self._mirrors = flip and "moments_flip" in self.store.columns

        self._is_discrete = self._moments.conventions.get("discrete", False)
        self._maker = (
            CodeMaker(self.store, latents, normalize)
            if self._is_discrete
            else LatentMaker(self.store, latents, normalize, target_std)
        )
        self._rows = Tables(self.store)
        self.has_buckets = self._rows.frames is not None
        # Shared, so that `set_epoch` reaches persistent workers.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()  # type: ignore[no-untyped-call]

    def __init_subclass__(cls) -> None:
        # A DataLoader prefers `__getitems__`, and would pass over the subclass's own items.
        if "__getitem__" in vars(cls) and "__getitems__" not in vars(cls):
            cls.__getitems__ = None  # type: ignore[assignment]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._epoch.share_memory_()  # a plain copy has lost that

    def set_epoch(self, epoch: int) -> None:
        """Set the noise's epoch. `ResumableSampler` calls this, and `LatentLoader` has its own."""
        self._epoch.fill_(epoch)

    def identity(self) -> str:
        """Equal for two datasets with the same keys, in the same order, and the same noise."""
        return f"keys {self._rows.keys.digest()} with seed {self.seed}"

    def shapes(self) -> NDArray[np.int64]:
        """A number for each item, which is the same for those that can share a batch."""
        conventions = self._moments.conventions
        squares = np.full((len(self), 2), conventions.get("size", 0))
        sides = self._rows.frames.targets if self._rows.frames else squares
        downsampling = 1 if self._is_discrete else conventions["downsampling"]
        return np.asarray((sides // downsampling) @ [2**32, 2] + self.has_buckets, np.int64)

    def layout(self) -> dict[str, object]:
        """Return what must be equal for two datasets' items to share a batch, besides a bucket."""
        layout: dict[str, object] = {"has_buckets": self.has_buckets}
        if self.has_buckets:
            layout["downsampling"] = self._moments.conventions.get("downsampling")
        if "moments" in self._columns:
            layout["form"] = self._maker.form
        pooled = (f"text_pooled/{name}" for name in self._texts)
        for name in [*self._columns, *filter(self.store.columns.__contains__, pooled)]:
            shape = list(self.store.stored_shape(name, 0))
            if (axis := self.store.column(name).sequence_axis) is not None:
                del shape[axis]  # A batch pads its sequences.
            layout[name] = shape[:-2] if self.has_buckets and name == "moments" else shape
        return layout

    def key_hashes(self) -> NDArray[np.int64]:
        """Return a number for each key, by which this process can find it in another dataset."""
        keys = self._rows.keys.encoded(np.arange(len(self)))
        return np.fromiter(map(hash, keys), np.int64)

    def empty_text(self, name: str) -> dict[str, torch.Tensor]:
        """The empty caption's `text`, `text_mask` and, if the encoder has one, `text_pooled`."""
        _require_one_of("name", name, self.store.text_names)
        return TextColumn(self.store, name).of_row(None)

    def __len__(self) -> int:
        return len(self.store)

    def __getitem__(self, index: int) -> dict[str, Any]:
        if not hasattr(index, "__index__"):
            raise TypeError(
                f"a row is an integer, not {type(index).__name__}. "
                "Give a ResumableSampler to the DataLoader as `batch_sampler`."
            )
        return self._items([int(index)])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        if len(indices) and isinstance(indices[0], list):
            return [self[index] for index in indices]  # which explains the mistake
        return self._items(indices)

    def _items(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        rows = self.store.checked(indices)
        frames = self._rows.frames.of(rows) if self._rows.frames else None
        if frames and (frames.targets != frames.targets[:1]).any():
            return [self._items([row])[0] for row in rows]
        keys = self._rows.keys.encoded(rows)
        random = randomness_for(self.seed, int(self._epoch), keys)
        flipped = random.coins() & self._mirrors
        fields: dict[str, NDArray[Any]] = {"label": self._rows.labels[rows], "flipped": flipped}
        captions = self._rows.captions.encoded(rows)
        is_kept = random.chances() >= self._caption_dropout
        fields["has_caption"] = is_kept & np.array(list(map(bool, captions)), bool)
        fields |= frames.conditioning(flipped) if frames else {}
        features = {
            column.removeprefix("features/"): Stacked.of(
                read_oriented(self.store, column, rows, flipped)
            )
            for column in self._columns
            if column.startswith("features/")
        }
        name = "moments" if self._latents == "moments" else "latents"
        if "moments" in self._columns and not self._is_audio:
            fields[name] = self._maker.make(
                read_oriented(self.store, "moments", rows, flipped), random
            )

        stacks = {field: Stacked.of(array) for field, array in fields.items()}
        shared, items = [*stacks.values(), *features.values()], []
        for n, key in enumerate(keys):
            item = Item({field: stacked.rows[n] for field, stacked in stacks.items()})
            item["key"] = decoded(key)
            item["caption"] = decoded(captions[n]) if item["has_caption"] else ""
            item["features"] = {feature: stacked.rows[n] for feature, stacked in features.items()}
            item.stacks = shared
            items.append(item)
        if "moments" in self._columns and self._is_audio:
            self._add_clips(items, name, rows, random)
        if self._texts:
            self._add_texts(items, rows)
        return list(items)

    def normalize(self, latents: torch.Tensor) -> torch.Tensor:
        """As the items are. It takes one sample or a batch, on any device."""
        return self._maker.normalize(latents)

    def denormalize(self, latents: torch.Tensor) -> torch.Tensor:
        """The inverse, which gives what the VAE's decoder takes."""
        return self._maker.denormalize(latents)

    def sample(
        self, moments: torch.Tensor, generator: torch.Generator | None = None
    ) -> torch.Tensor:
        """A normalised float32 draw from `moments`, made on their device with torch's noise."""
        return self._maker.sample(moments, generator)

    def _add_texts(self, items: list[Item], rows: NDArray[np.int64]) -> None:
        for item, row in zip(items, rows.tolist(), strict=True):
            for encoder, column in self._texts.items():
                for field, values in column.of_row(row if item["has_caption"] else None).items():
                    item.setdefault(field, {})[encoder] = values

    def _add_clips(
        self, items: list[Item], name: str, rows: NDArray[np.int64], random: Randomness
    ) -> None:
        conventions = self._moments.conventions
        seconds_per_step = conventions["downsampling"] / conventions["sampling_rate"]
        for n, clip in enumerate(read_clips(self.store, rows, self._window, random)):
            values = self._maker.make(clip.moments[None], random[n : n + 1])[0]
            steps = values.shape[-1]
            length = self._window or steps
            items[n][name] = torch.from_numpy(np.pad(values, [(0, 0), (0, length - steps)]))
            items[n]["mask"] = torch.from_numpy(np.arange(length) < steps)
            items[n]["start_seconds"] = clip.start * seconds_per_step
            seconds = float(self._rows.seconds[rows[n]])
            whole_hops = clip.total * seconds_per_step
            items[n]["total_seconds"] = whole_hops if math.isnan(seconds) else seconds


def _require_one_of(what: str, value: object, known: Collection[str]) -> None:
    if value not in known:
        raise ValueError(f"{what} is {value!r}. {suggest(str(value), known)}")
