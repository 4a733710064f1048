"""This module reads the rows of a batch, from one store or from the stores of a mixture.

Each column is read into one array for the whole batch, and the latents are drawn from that array in
one go. So a mixture costs little more than a single store.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from latent_assets import quantization
from latent_assets.store import Store
from latent_assets.training import shared_memory
from latent_assets.training.collation import Batch
from latent_assets.training.columns import FIRST_FRAME, LOSS_MASK, MOMENTS
from latent_assets.training.conditioning import crop_conditioning, first_frame_input, loss_weights
from latent_assets.training.metadata import decode
from latent_assets.training.noise import Randomness, randomness_for
from latent_assets.training.store_reader import SeededReader, StoreReader

_Sample = tuple[StoreReader, int]
"""A sample is named by its store's reader and its row in that store."""


def read_batches(readers: Sequence[SeededReader], items: Sequence[int]) -> list[Batch]:
    """Read each item with its reader, as one batch, or one by one if they cannot share a batch."""
    samples, keys = [], []
    names: list[bytes | bytearray] = []
    for (reader, _, _), item in zip(readers, items, strict=True):
        row, repeat = reader.repeats.locate(item)
        key = reader.metadata.keys[row]
        samples.append((reader, row))
        keys.append(key)
        # No path has a null byte, so a repeat's randomness is not that of any other key.
        names.append(key + b"\0%d" % repeat if repeat else key)
    random = randomness_for([(seeded.seed, seeded.epoch) for seeded in readers], names)
    if samples and _can_share_a_batch(samples):
        return [_read_batch(samples, keys, random)]
    singles = (slice(n, n + 1) for n in range(len(samples)))
    return [_read_batch(samples[one], keys[one], random[one]) for one in singles]


def _can_share_a_batch(samples: list[_Sample]) -> bool:
    first, *others = readers = {reader for reader, _ in samples}
    if any(other.layout != first.layout for other in others):
        return False
    if any(reader.further_sizes for reader in readers):
        sizes = {tuple(each[row] for each in reader.further_sizes) for reader, row in samples}
        if len(sizes) > 1:
            return False
    if not first.metadata.has_buckets:
        return True
    return len({reader.metadata.bucket_sizes[row].tobytes() for reader, row in samples}) == 1


def _read_batch(samples: list[_Sample], keys: list[bytearray], random: Randomness) -> Batch:
    # The readers of one batch agree in their roles, their types and their transform.
    first = samples[0][0]
    columns, transform = first.columns, first.transform
    flipped = random.coins() & [reader.columns.flips for reader, _ in samples]
    caption_numbers = _draw_caption_numbers(samples, random)
    draws = zip(samples, caption_numbers, random.uniform().tolist(), strict=True)
    captions = [
        "" if chance < reader.caption_dropout else reader.metadata.caption(row, number)
        for (reader, row), number, chance in draws
    ]
    fields: dict[str, NDArray[Any]] = {
        "label": np.array([reader.labels.item(row) for reader, row in samples], np.int64),
        "flipped": flipped,
        "has_caption": np.array(list(map(bool, captions))),
    }
    if first.place_in_mixture is not None:
        fields["dataset"] = np.array([reader.place_in_mixture for reader, _ in samples], np.int64)
    if first.metadata.has_buckets:
        crops = np.array([reader.metadata.crops[row] for reader, row in samples], np.int64)
        fields |= crop_conditioning(crops, flipped)
    if MOMENTS in columns.by_role and not columns.is_audio:
        fields[transform.field] = transform.apply(_read_column(MOMENTS, samples, flipped), random)
    if FIRST_FRAME in columns.by_role:
        moments = _read_column(FIRST_FRAME, samples, flipped)
        conventions = columns.by_role[FIRST_FRAME].stored.conventions
        fields[FIRST_FRAME] = first_frame_input(moments, conventions, transform)
    if LOSS_MASK in columns.by_role:
        masks = _read_column(LOSS_MASK, samples, flipped)
        fields[LOSS_MASK] = loss_weights(masks, flipped, first.latent_size(samples[0][1]))

    features = {
        n: _read_column(f"features/{n}", samples, flipped) for n in columns.names("features")
    }
    groups = {"features": features}
    for name in columns.names("controls"):
        role = f"controls/{name}"
        latents = transform.apply(_read_column(role, samples, flipped), random.for_purpose(role))
        groups.setdefault("controls", {})[name] = latents
    sequences = _read_sequences(samples, captions, caption_numbers, random)
    return Batch(fields, list(map(decode, keys)), captions, groups, sequences)


def _draw_caption_numbers(samples: list[_Sample], random: Randomness) -> list[int]:
    """Return which of its captions each sample gets. Each caption is equally likely."""
    if not any(reader.draws_captions for reader, _ in samples):
        return [0] * len(samples)
    chances = random.for_purpose("caption").uniform().tolist()
    return [
        int(chance * reader.metadata.caption_count(row)) if reader.draws_captions else 0
        for (reader, row), chance in zip(samples, chances, strict=True)
    ]


def _read_column(role: str, samples: list[_Sample], flipped: NDArray[np.bool_]) -> NDArray[Any]:
    """Return the samples' rows as one array, with the flipped ones from the mirrored column."""
    first, first_row = samples[0]
    column = first.columns.by_role[role]
    stored_shape = first.store.stored_shape(column.stored.name, first_row)
    shape = quantization.value_shape(stored_shape, column.stored.dtype)
    batch = shared_memory.empty((len(samples), *shape), column.dtype)

    places_of = defaultdict(list)
    for place, ((reader, _), is_flipped) in enumerate(zip(samples, flipped.tolist(), strict=True)):
        column = reader.columns.by_role[role]
        places_of[reader.store, column.mirror if is_flipped else column.stored.name].append(place)
    for (store, name), places in places_of.items():
        _read_into(store, name, [samples[place][1] for place in places], batch, places)
    return batch


def _read_into(
    store: Store, name: str, rows: list[int], batch: NDArray[Any], places: list[int]
) -> None:
    """Read rows of a column into these places of the batch, and convert them to its type."""
    dtype = store.column(name).dtype
    if dtype == batch.dtype:
        store.read_into(name, rows, batch, places)
        return
    shape = len(rows), *store.stored_shape(name, rows[0])
    stored = shared_memory.empty(shape, dtype)
    store.read_into(name, rows, stored)
    for place, row in zip(places, stored, strict=True):
        # numpy converts to and from float16 several times slower than torch.
        torch.from_numpy(batch[place]).copy_(torch.from_numpy(quantization.as_values(row)))


def _read_sequences(
    samples: list[_Sample], captions: list[str], caption_numbers: list[int], random: Randomness
) -> list[dict[str, Any]]:
    """Return each item's audio and texts, which differ in length, or nothing if it has none."""
    columns = samples[0][0].columns
    has_audio = columns.is_audio and MOMENTS in columns.by_role
    text_names = columns.names("text")
    if not has_audio and not text_names:
        return []
    sequences = []
    for n, (reader, row) in enumerate(samples):
        fields = reader.read_audio(row, random[n : n + 1]) if has_audio else {}
        for name in text_names:
            # An encoder that sees controls gives each row without a caption its own embedding.
            has_own_text = captions[n] or columns.by_role[f"text/{name}"].sees_controls
            texts = reader.read_text(name, row if has_own_text else None, caption_numbers[n])
            for field, values in texts.items():
                fields.setdefault(field, {})[name] = values
        sequences.append(fields)
    return sequences
