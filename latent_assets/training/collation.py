"""This module splits a batch into items, and teaches torch's default collation to join them again.

A DataLoader wants a list of items, but the dataset reads whole arrays. So each item remembers the
arrays that it is a row of, and collation returns those without a copy. It also pads sequences.
A `LatentLoader` with the default collation skips the items altogether.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from latent_assets.training.shared_memory import as_sendable_tensor

_Arrays = Mapping[str, NDArray[Any]]
_PADDED_ALONG_TIME = ("latents", "moments", "mask")
_PADDED_ALONG_TOKENS = ("text", "text_mask")
_CLIP_AXES = 4


class _SplitArray:
    """This class pairs one field's batched array with the rows that the items hold."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.array = array
        self.rows = array.tolist() if array.ndim == 1 else torch.from_numpy(array).unbind()


class _Item(dict[str, Any]):
    """An item holds one sample's fields, and remembers the batch that they were read with."""

    batch: Sequence[_SplitArray] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the item without its batch, and as a type that `torch.load` accepts."""
        return OrderedDict, (list(self.items()),)


class Batch(NamedTuple):
    """A batch holds the samples' fields as they were read, with a row for each sample."""

    fields: _Arrays
    keys: list[str]
    captions: list[str]
    groups: Mapping[str, _Arrays]
    """The fields `features` and `controls` each have an array for every name."""
    sequences: list[dict[str, Any]]
    """Each sample has the fields of its clip and its texts here, unless the dataset has none."""

    def items(self) -> list[dict[str, Any]]:
        split_fields = {name: _SplitArray(array) for name, array in self.fields.items()}
        split_groups = {
            field: {name: _SplitArray(array) for name, array in arrays.items()}
            for field, arrays in self.groups.items()
        }
        batch = [
            one for splits in (split_fields, *split_groups.values()) for one in splits.values()
        ]
        items: list[dict[str, Any]] = []
        for n, key in enumerate(self.keys):
            item = _Item({name: split.rows[n] for name, split in split_fields.items()})
            item["key"], item["caption"] = key, self.captions[n]
            for field, splits in split_groups.items():
                item[field] = {name: split.rows[n] for name, split in splits.items()}
            if self.sequences:
                item.update(self.sequences[n])
            item.batch = batch
            items.append(item)
        return items


def collate_with(collate_fn: Callable[[Any], Any], read: Batch | list[Any]) -> Any:
    """Return what `collate_fn` makes of the items, without making the items where possible."""
    if not isinstance(read, Batch):
        return collate_fn(read)
    if collate_fn is not default_collate or read.sequences:
        return collate_fn(read.items())
    return {
        **_as_tensors(read.fields),
        "key": read.keys,
        "caption": read.captions,
        **{field: _as_tensors(arrays) for field, arrays in read.groups.items()},
    }


def _as_tensors(arrays: _Arrays) -> dict[str, torch.Tensor]:
    return {name: as_sendable_tensor(array) for name, array in arrays.items()}


def _collate_items(items: Sequence[_Item], *, collate_fn_map: Any = None) -> Any:
    if difference := _difference_in_shape(items):
        raise ValueError(
            f"this batch has {difference}. "
            "A LatentLoader keeps them apart, and so does a ResumableSampler. They see through a "
            "wrapper of your own only if it has the same rows, and keeps the dataset in `.dataset`."
        )
    padded = [dict(item) for item in items]
    _pad_audio(padded)
    _pad_texts(padded)
    return _stack(padded, items[0].batch, collate_fn_map)


def _difference_in_shape(items: Sequence[_Item]) -> str | None:
    """Describe what keeps these items from being stacked, if anything does."""
    sizes = {tuple(map(int, item.get("target_size", ()))) for item in items}
    if len(sizes) > 1:
        names = ", ".join(f"{width}x{height}" for height, width in sorted(filter(None, sizes)))
        return f"samples of several buckets, including {names} (width x height)"
    shapes = (np.shape(item.get("latents", item.get("moments", 0))) for item in items)
    lengths = {shape[1] for shape in shapes if len(shape) == _CLIP_AXES}
    if len(lengths) > 1:
        return f"clips of several lengths, with {sorted(lengths)} latent frames"
    for name in items[0].get("controls", ()):
        found = {tuple(np.shape(item.get("controls", {}).get(name))) for item in items}
        if len(found) > 1:
            return f"samples whose control {name} has several shapes, {sorted(found)}"
    return None


def _pad_audio(items: Sequence[dict[str, Any]]) -> None:
    # A loss mask has the same name as an audio clip's mask, but always has the length 1.
    longest = max(len(item.get("mask", ())) for item in items)
    for item in items:
        if missing := longest - len(item.get("mask", ())):
            for field in item.keys() & _PADDED_ALONG_TIME:
                item[field] = pad(item[field], (0, missing))


def _pad_texts(items: Sequence[dict[str, Any]]) -> None:
    for field in items[0].keys() & _PADDED_ALONG_TOKENS:
        texts = [item[field] for item in items]
        padded = {name: pad_sequence([text[name] for text in texts], True) for name in texts[0]}
        for n, item in enumerate(items):
            item[field] = {name: batch[n] for name, batch in padded.items()}


def _stack(values: Sequence[Any], batch: Sequence[_SplitArray], collate_fn_map: Any) -> Any:
    if type(values[0]) is dict:
        return {
            name: _stack([value[name] for value in values], batch, collate_fn_map)
            for name in values[0]
        }
    # Unless the caller has replaced or reordered something, the stacked array exists already.
    for split in batch:
        if len(values) == len(split.rows) and all(map(is_, values, split.rows)):
            return as_sendable_tensor(split.array)
    return collate(values, collate_fn_map=collate_fn_map)


# The documentation of `default_collate` names this table as its extension point.
default_collate_fn_map[_Item] = _collate_items
