"""`LatentDataset` turns a store's rows into items, a whole batch of rows at a time."""

import math
import os
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from latent_assets import quantization
from latent_assets.errors import suggest
from latent_assets.store import NORMALIZATIONS, Normalize, Store, open_store
from latent_assets.training import shared_memory
from latent_assets.training.collation import split_into_items
from latent_assets.training.latents import Latents, latent_transform
from latent_assets.training.metadata import SampleMetadata, decode
from latent_assets.training.noise import Randomness, randomness_for


class LatentDataset(Dataset[dict[str, Any]]):
    """This torch dataset has an item for each stored sample. docs/reading.md lists the fields.

    The noise, the orientation and the window depend only on the seed, the epoch and the key.
    Under a `LatentLoader`, they also differ between two draws of one key in one epoch.

    Args:
        store: The store's path or URL.
        normalize: "model" scales the latents as the VAE's own pipeline does, "channel" gives each
            channel a mean of 0 and a standard deviation of `target_std`, and "none" leaves them.
        seed: The seed of the noise, the flips, the windows and the caption dropout.
        latents: "sample" draws from the posterior, "mean" gives its mean, and "moments" gives the
            stored mean and log-variance. A tokenizer's codes come as int64, and are never scaled.
        target_std: The standard deviation for `normalize="channel"`. The default is 1.
        columns: The columns to read, such as `["moments", "text/t5"]`. The default is all.
        flip: Whether to mirror half of the items, if the store has mirrored columns.
        window: The number of latent steps to take from each audio clip. The default is all.
        caption_dropout: The share of the items, from 0 to 1, that get the empty caption.
        snapshot: The number of an earlier snapshot. The default is the published one.

    Raises:
        StoreError: The store has no such snapshot, or does not know the VAE's scale.
        ValueError: An option is unknown, or does not suit the store.

    Example:
        >>> dataset = LatentDataset("train.zarr", normalize="channel")
        >>> dataset[0]["latents"].shape
        torch.Size([4, 32, 32])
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
        require_one_of("normalize", normalize, NORMALIZATIONS)
        require_one_of("latents", latents, get_args(Latents))
        if not 0 <= caption_dropout <= 1:
            raise ValueError(
                f"caption_dropout is {caption_dropout!r}, but takes a share from 0 to 1."
            )
        self.store, self.seed = open_store(store, snapshot), int(seed)
        self._moments = self.store.moments_column
        self._is_audio = self._moments.sequence_axis is not None
        if window is not None and not (self._is_audio and isinstance(window, int) and window > 0):
            raise ValueError(f"window is {window!r}, but takes a number of steps, for audio only.")
        self._normalize, self._window, self._caption_dropout = normalize, window, caption_dropout
        self._flips = flip and "moments_flip" in self.store.columns

        features = {f"features/{name}": name for name in self.store.feature_names}
        texts = {f"text/{name}": name for name in self.store.text_names}
        known = ["moments", *features, *texts]
        if isinstance(columns, str):
            columns = [columns]
        self._columns = known if columns is None else list(columns)
        for column in self._columns:
            require_one_of("a column", column, known)
        self._features = {features[c]: c for c in self._columns if c in features}
        self._texts = [_TextReader(self.store, texts[c]) for c in texts if c in self._columns]

        self._transform = latent_transform(self.store, latents, normalize, target_std)
        self._metadata = SampleMetadata(self.store)
        self.has_buckets = self._metadata.has_buckets
        # The epoch lies in shared memory, so that `set_epoch` reaches persistent workers.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()  # type: ignore[no-untyped-call]

    def __init_subclass__(cls) -> None:
        # A DataLoader prefers `__getitems__`, and would bypass the subclass's own `__getitem__`.
        if "__getitem__" in vars(cls) and "__getitems__" not in vars(cls):
            cls.__getitems__ = None  # type: ignore[assignment]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._epoch.share_memory_()  # A plain copy of the tensor is no longer shared.

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({str(self.store.path)!r}, snapshot={self.store.version}, "
            f"samples={len(self)}, columns={self._columns}, normalize={self._normalize!r})"
        )

    def __len__(self) -> int:
        return len(self.store)

    def __getitem__(self, index: int) -> dict[str, Any]:
        if not hasattr(index, "__index__"):
            raise TypeError(
                f"a row is an integer, not {type(index).__name__}. "
                "Give a ResumableSampler to the DataLoader as `batch_sampler`."
            )
        return self._read_items([int(index)])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        if len(indices) and isinstance(indices[0], list):
            return [self[index] for index in indices]  # `__getitem__` explains the mistake.
        return self._read_items(indices)

    def set_epoch(self, epoch: int) -> None:
        """Set the noise's epoch, as `ResumableSampler` does. `LatentLoader` uses its own epoch."""
        self._epoch.fill_(epoch)

    def normalize(self, latents: torch.Tensor) -> torch.Tensor:
        """Scale a VAE's latents as the items are scaled, for a sample or a batch on any device."""
        return self._transform.normalize(latents)

    def denormalize(self, latents: torch.Tensor) -> torch.Tensor:
        """Undo `normalize`, which gives the latents that the VAE's decoder takes."""
        return self._transform.denormalize(latents)

    def sample(
        self, moments: torch.Tensor, generator: torch.Generator | None = None
    ) -> torch.Tensor:
        """Draw normalised float32 latents from `moments`, on their device, with torch's noise."""
        return self._transform.sample(moments, generator)

    def empty_text(self, name: str) -> dict[str, torch.Tensor]:
        """Return an encoder's `text`, `text_mask` and any `text_pooled` for the empty caption."""
        require_one_of("name", name, self.store.text_names)
        return _TextReader(self.store, name).read(None)

    def identity(self) -> str:
        """Return a text that is equal for two datasets with the same keys, order and noise."""
        return f"keys {self._metadata.keys.digest()} with seed {self.seed}"

    def key_hashes(self) -> NDArray[np.int64]:
        """Return each key's hash, to match keys across datasets within this process only."""
        return np.fromiter(map(hash, self._metadata.keys.take(np.arange(len(self)))), np.int64)

    def shapes(self) -> NDArray[np.int64]:
        """Return a number for each item, which is equal for items of one height and width."""
        conventions, sides = self._moments.conventions, self._metadata.bucket_sizes
        if not self.has_buckets:
            sides = np.full((len(self), 2), conventions.get("size", 0))
        downsampling = 1 if self._moments.is_discrete else conventions["downsampling"]
        # The lowest bit keeps buckets apart from squares, whose items have fewer fields.
        return np.asarray((sides // downsampling) @ [2**32, 2] + self.has_buckets, np.int64)

    def layout(self) -> dict[str, object]:
        """Return what must be equal for two datasets' items to share a batch, besides a bucket."""
        layout: dict[str, object] = {"has_buckets": self.has_buckets}
        if self.has_buckets:
            layout["downsampling"] = self._moments.conventions.get("downsampling")
        if "moments" in self._columns:
            layout["transform"] = self._transform.kind
        for name in {*self._columns, *(c for text in self._texts for c in text.columns.values())}:
            shape = list(self.store.stored_shape(name, 0))
            if (axis := self.store.column(name).sequence_axis) is not None:
                del shape[axis]  # A batch pads its sequences.
            layout[name] = shape[:-2] if self.has_buckets and name == "moments" else shape
        return layout

    def _read_items(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        rows, metadata, transform = self.store.checked(indices), self._metadata, self._transform
        if metadata.spans_several_buckets(rows):
            return [self._read_items([row])[0] for row in rows]
        keys, captions = metadata.keys.take(rows), metadata.captions.take(rows)
        random = randomness_for(self.seed, int(self._epoch), keys)
        flipped = random.coins() & self._flips
        has_caption = np.array(list(map(bool, captions)), bool)
        has_caption &= random.uniform() >= self._caption_dropout

        fields = {"label": metadata.labels[rows], "flipped": flipped, "has_caption": has_caption}
        if self.has_buckets:
            fields |= metadata.crop_conditioning(rows, flipped)
        if "moments" in self._columns and not self._is_audio:
            moments = self._read_oriented("moments", rows, flipped)
            fields[transform.field] = transform.apply(moments, random)
        features = {n: self._read_oriented(c, rows, flipped) for n, c in self._features.items()}
        shown = [decode(c) if has else "" for c, has in zip(captions, has_caption, strict=True)]
        items = split_into_items(fields, list(map(decode, keys)), shown, features)

        # Clips and texts differ in length from item to item, so each item reads its own.
        for n, (item, row) in enumerate(zip(items, rows.tolist(), strict=True)):
            if self._is_audio and "moments" in self._columns:
                item |= self._read_clip(row, random[n : n + 1])
            for text in self._texts:
                for field, values in text.read(row if item["has_caption"] else None).items():
                    item.setdefault(field, {})[text.name] = values
        return items

    def _read_oriented(
        self, column: str, rows: NDArray[np.int64], flipped: NDArray[np.bool_]
    ) -> NDArray[Any]:
        """Read a batch, with the flipped rows from the mirrored column. int8 becomes float16."""
        store, dtype = self.store, self.store.column(column).dtype
        batch = shared_memory.empty((len(rows), *store.stored_shape(column, int(rows[0]))), dtype)
        kind, slash, name = column.partition("/")
        for source, chosen in [(column, ~flipped), (f"{kind}_flip{slash}{name}", flipped)]:
            if chosen.any():
                store.read_into(source, rows[chosen], batch, np.flatnonzero(chosen))
        if dtype != quantization.DTYPE:
            return batch
        levels, scales = quantization.split(batch)
        values = shared_memory.empty(levels.shape, np.float16)
        for row, row_scales, out in zip(levels, scales, values, strict=True):
            torch.from_numpy(out).copy_(torch.from_numpy(row * row_scales))
        return values

    def _read_clip(self, row: int, random: Randomness) -> dict[str, Any]:
        """Return the fields of a random window of one clip. A shorter clip is padded with zeros."""
        total = self.store.stored_shape("moments", row)[-1]
        length = self._window or total
        steps = min(total, length)
        start = int(random.integers(total - steps + 1)[0])
        moments = self.store.read_window("moments", row, start, start + steps)
        values = self._transform.apply(moments[None].copy(), random)[0]
        conventions, seconds = self._moments.conventions, float(self._metadata.seconds[row])
        seconds_per_step = conventions["downsampling"] / conventions["sampling_rate"]
        return {
            self._transform.field: torch.from_numpy(np.pad(values, [(0, 0), (0, length - steps)])),
            "mask": torch.from_numpy(np.arange(length) < steps),
            "start_seconds": start * seconds_per_step,
            "total_seconds": total * seconds_per_step if math.isnan(seconds) else seconds,
        }


class _TextReader:
    """A reader gives one text encoder's hidden states, and its pooled output if it has one."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self.name = store, name
        columns = {field: f"{field}/{name}" for field in ("text", "text_pooled")}
        self.columns = {field: c for field, c in columns.items() if c in store.columns}

    def read(self, row: int | None) -> dict[str, torch.Tensor]:
        """Return a row's text fields, or those of the empty caption if `row` is None."""
        if row is None:
            arrays = {field: array.copy() for field, array in self._empty_caption.items()}
        else:
            arrays = {field: self._store.read(c, [row])[0] for field, c in self.columns.items()}
        tensors = {field: torch.from_numpy(array) for field, array in arrays.items()}
        return tensors | {"text_mask": torch.ones(len(tensors["text"]), dtype=torch.bool)}

    @cached_property
    def _empty_caption(self) -> dict[str, NDArray[Any]]:
        return {field: self._store.read_empty(column) for field, column in self.columns.items()}


def require_one_of(what: str, value: object, known: Collection[str]) -> None:
    if value not in known:
        raise ValueError(f"{what} is {value!r}. {suggest(str(value), known)}")
