"""This module chooses a dataset's items: by number, key, slice, mask, class, or a key's hash."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch.utils.data import Dataset

from latent_assets.errors import abridge, get_logger, suggest
from latent_assets.store import file_of
from latent_assets.training.collation import Batch
from latent_assets.training.metadata import decode

if TYPE_CHECKING:
    from latent_assets.training.subsets import LatentSubset

logger = get_logger(__name__)

# Hugging Face numbers its files anew when a dataset grows, as in `train-00001-of-00004.parquet`.
# A row that is known only by its place in the file keeps that number, or it would equal the rows
# at that place in all other files.
_FILE_NUMBER = re.compile(rb"-\d{5}-of-\d{5}(-[0-9a-f]{16})?(?=\.(arrow|parquet)/(?!\d{6}$))")


class SelectableDataset(Dataset[dict[str, Any]]):
    """This base class gives `LatentDataset` and `LatentSubset` their ways to choose samples.

    `keys`, `labels` and `classes` are cached properties, so that a subclass may assign its own.
    """

    def __len__(self) -> int:
        raise NotImplementedError

    def as_subset(self) -> "LatentSubset":
        """Return a subset that has all the items."""
        raise NotImplementedError

    def read_batches(self, indices: Sequence[int]) -> list[Batch]:
        """Return these items as one batch, or as a batch each if their shapes differ."""
        raise NotImplementedError

    def _index_of(self, key: str) -> int:
        raise NotImplementedError

    def _read_item(self, index: int) -> dict[str, Any]:
        return self.read_batches([index])[0].items()[0]

    @overload
    def __getitem__(self, index: int | str) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: slice) -> "LatentSubset": ...
    def __getitem__(self, index: int | str | slice) -> "dict[str, Any] | LatentSubset":
        """Return the item with this number or this key, or the subset in this slice."""
        if isinstance(index, slice):
            return self.as_subset().take(index)
        if isinstance(index, str):
            return self._read_item(self._index_of(index))
        if not hasattr(index, "__index__"):
            raise TypeError(
                f"an index is an integer, a key or a slice, not {type(index).__name__}. Give a "
                "mask or several keys to `select`, and give a ResumableSampler to the DataLoader "
                "as `batch_sampler`."
            )
        return self._read_item(int(index))

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        if len(indices) and isinstance(indices[0], list | str):
            return [self[index] for index in indices]  # `__getitem__` finds a key, or explains.
        return [item for batch in self.read_batches(indices) for item in batch.items()]

    @cached_property
    def keys(self) -> list[str]:
        """Return each item's key."""
        packed = (
            one.store_reader.metadata.keys.take(rows) for one, rows in self.as_subset().runs()
        )
        return [decode(key) for keys in packed for key in keys]

    @cached_property
    def labels(self) -> NDArray[np.int64]:
        """Return each item's label, or -1 where an item has none."""
        labels = self._stored_labels()
        labels.flags.writeable = False
        return labels

    @cached_property
    def classes(self) -> list[str]:
        """Return the name of each label. A subset keeps the numbers and names of all classes."""
        return list(self.as_subset().datasets[0].store_reader.classes)

    def select(
        self,
        mask: ArrayLike | None = None,
        *,
        keys: Iterable[str] | None = None,
        classes: Iterable[str | int] | str | int | None = None,
    ) -> "LatentSubset":
        """Return the items that meet all the given conditions, in this dataset's order.

        The items keep their labels, their scaling and their noise.

        Args:
            mask: A boolean for each item.
            keys: The keys to keep. In a mixture, each dataset that has a key keeps it.
            classes: The names or the labels of the classes to keep.

        Raises:
            UnknownKeyError: No item has one of the keys. The error is a `KeyError`.
            ValueError: A class is unknown, or the mask has another length or is not boolean.

        Example:
            >>> pets = dataset.select(classes=["cat", "dog"])
            >>> first_hundred = dataset.select(dataset.labels < 100)
        """
        if mask is None and keys is None and classes is None:
            raise TypeError("select needs a mask, `keys` or `classes`.")
        whole, kept = self.as_subset(), np.ones(len(self), bool)
        if mask is not None:
            kept &= _checked_mask(mask, len(self))
        if keys is not None:
            kept &= whole.has_keys([keys] if isinstance(keys, str) else keys)
        if classes is not None:
            kept &= np.isin(self._stored_labels(), _labels_of(classes, whole))
        return whole.take(kept)

    def split(self, share: float, *, seed: int = 0) -> tuple["LatentSubset", "LatentSubset"]:
        """Hold out about this share of the items, by a hash of each key.

        A key stays on its side when the store grows or shrinks, and in any other store. The repeats
        of a row stay together, and so do the clips of a video.

        Args:
            share: The share to hold out, from 0 to 1. A larger share includes a smaller one's keys.
            seed: Another seed holds out other keys. The dataset's own seed has no effect.

        Returns:
            The rest, and then the held-out items. Either may be split again.

        Raises:
            ValueError: The share is not between 0 and 1.

        Example:
            >>> training, validation = dataset.split(0.01)
        """
        if not (isinstance(share, Real) and 0 <= share <= 1):
            raise ValueError(
                f"the share is {share!r}, but split takes a number from 0 to 1. To hold out about "
                "N items, give N / len(dataset)."
            )
        whole = self.as_subset()
        hashes = [np.empty(0, np.uint64)]
        prefix = b"split %d %d " % (seed, whole.earlier_splits)
        for one, rows in whole.runs():
            metadata = one.store_reader.metadata
            name_of = partial(_name_for_split, prefix, metadata.clip_frames is not None)
            hashes.append(metadata.keys.hashes(rows, name_of))
        is_held_out = (np.concatenate(hashes) >> 11) * 2.0**-53 < float(share)
        if 0 < share < 1 and is_held_out.sum() in (0, len(self)):
            logger.warning(
                "split(%s) holds out %d of %d samples, so one side is empty. Use another share or "
                "another seed.",
                *(share, is_held_out.sum(), len(self)),
            )
        whole = whole.counting_a_split()
        return whole.take(~is_held_out), whole.take(is_held_out)

    def key_hashes(self) -> NDArray[np.uint64]:
        """Return a hash of each item's key, by which a loader finds the keys that come twice."""
        runs = self.as_subset().runs()
        hashes = [one.store_reader.metadata.keys.hashes(rows) for one, rows in runs]
        return np.concatenate([np.empty(0, np.uint64), *hashes])

    def _stored_labels(self) -> NDArray[np.int64]:
        labels = [one.store_reader.labels[rows] for one, rows in self.as_subset().runs()]
        return np.concatenate([np.empty(0, np.int64), *labels])


def _name_for_split(prefix: bytes, is_clip: bool, key: bytes | bytearray) -> bytes:
    """Return the text whose hash decides a key's side. A clip goes by the key of its video."""
    if is_clip:
        key = file_of(key.decode("latin-1")).encode("latin-1")
    return prefix + (_FILE_NUMBER.sub(b"", key) if b"-of-" in key else key)


def _checked_mask(mask: ArrayLike, length: int) -> NDArray[np.bool_]:
    array = np.asarray(mask)
    if array.shape != (length,) or (array.size and array.dtype != bool):
        raise ValueError(
            f"the mask is {array.dtype} with the shape {array.shape}, but select takes a boolean "
            f"for each of the {length:,} items. Give keys as `keys=` and classes as `classes=`, "
            "and turn indices into a mask with np.isin(range(len(dataset)), indices)."
        )
    return array.astype(bool, copy=False)


def _labels_of(classes: Any, subset: "LatentSubset") -> list[int]:
    """Return the labels of classes that are given by name or by label. An unknown one raises."""
    readers = [dataset.store_reader for dataset in subset.datasets]
    labels_named = defaultdict(list)  # Two classes may share a name, as ImageNet's cranes do.
    for label, name in enumerate(readers[0].classes):
        labels_named[name].append(label)
    known = set(range(-1, len(readers[0].classes)))
    if not labels_named:
        distinct = {id(reader.labels): reader.labels for reader in readers}
        known = known.union(*(np.unique(labels).tolist() for labels in distinct.values()))
    if hasattr(classes, "tolist"):
        classes = classes.tolist()
    if isinstance(classes, str) or not isinstance(classes, Iterable):
        classes = [classes]
    labels = []
    for wanted in classes:
        if isinstance(wanted, str) and wanted in labels_named:
            labels += labels_named[wanted]
        elif isinstance(wanted, Integral) and not isinstance(wanted, bool) and wanted in known:
            labels.append(int(wanted))
        elif isinstance(wanted, str) and labels_named:
            raise ValueError(f"there is no class {wanted!r}. {suggest(wanted, labels_named)}")
        else:
            raise ValueError(
                f"there is no class {wanted!r}. Give one of the labels as an integer: "
                f"{abridge(map(str, sorted(known)))}."
            )
    return labels
