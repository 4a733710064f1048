"""The format `safetensors` is ERW's shards of sampled latents, labels and features.

Each shard holds one bucket. Captions and text embeddings lie in files of their own beside it.
"""

import json
from collections.abc import Iterable
from functools import partial
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from latent_assets.formats.contract import Rows
from latent_assets.formats.destinations import Destination
from latent_assets.formats.tensor_files import (
    Layout,
    TensorFile,
    Tensors,
    write_stacked,
    write_tensors,
)
from latent_assets.formats.writers import sharded
from latent_assets.formats.writers.repa import REPA

FILE_BYTES = 16 * 2**30


def write_safetensors(rows: Rows, out: Destination) -> None:
    tensors_of = partial(_tensors_of, rows, sharded.labels_if_any(rows))
    features = [rows.store.column(f"features/{name}") for name in rows.store.feature_names]
    # The oldest stores name no family, as DINOv2 was then the only one.
    families = [column.conventions.get("family", "dinov2") for column in features]
    has_descriptions, text_columns = sharded.has_descriptions(rows), sharded.text_columns(rows)

    shards: list[tuple[str, NDArray[np.int64]]] = []
    for bucket, members in rows.by_bucket().items():
        row_bytes = sum(tensor.nbytes for tensor in tensors_of(members[0]).values())
        length = max(FILE_BYTES // row_bytes, 1)
        shards += [(bucket, members[n : n + length]) for n in range(0, len(members), length)]

    for number, (bucket, members) in enumerate(shards):
        name = f"shard{number:02d}_of_{len(shards):02d}"
        metadata = {
            "total_size": str(len(members)),
            "dtype": "torch.float32",
            "encoder_types": ",".join(families),
            "shard": str(number),
            "num_shards": str(len(shards)),
        }
        if bucket:
            metadata["bucket"] = bucket
        if has_descriptions:
            with out.open(f"samples_{name}.jsonl") as file:
                for row in members.tolist():
                    file.write(json.dumps(sharded.describe(rows, row)).encode() + b"\n")
        if text_columns:
            with out.open(f"text_{name}.safetensors") as file:
                _write_text(rows, members.tolist(), file)
        with out.open(f"latents_{name}.safetensors") as file:
            write_stacked(file, map(tensors_of, rows.each(members)), len(members), metadata)

    if text_columns:
        with out.open("empty_caption.safetensors") as file:
            columns = _widest_first(rows, text_columns)
            write_tensors(file, {column: rows.store.read_empty(column) for column in columns}, {})
    index: dict[str, Any] = {
        "num_shards": len(shards),
        "total_samples": len(rows.keys),
        "encoder_types": families,
    }
    if rows.has_buckets:
        index["buckets"] = [bucket for bucket, _ in shards]
    out.write_json("dataset_index.json", index)


def _tensors_of(rows: Rows, labels: NDArray[np.int64] | None, row: int) -> Tensors:
    tensors: Tensors = {} if labels is None else {"labels": np.asarray(labels[row], "<i8")}
    tensors["latents"] = rows.scaled_sample(row).astype("<f4")
    for number, name in enumerate(rows.store.feature_names):
        tensors[f"encoder_{number}_features"] = rows.read(row, f"features/{name}").astype("<f4")
    return tensors


def _write_text(rows: Rows, members: list[int], file: IO[bytes]) -> None:
    """Write each text column with all captions joined, and the offsets that divide it again."""
    numbers = [sharded.embedded_captions(rows, row) for row in members]
    captions = [(row, n) for row, own in zip(members, numbers, strict=True) for n in own]
    columns = _widest_first(rows, sharded.text_columns(rows))
    offsets, layouts = {"caption_offsets": _offsets(map(len, numbers))}, {}
    for column in columns:
        example = rows.store.read_empty(column)
        if rows.store.column(column).kind == "text_pooled":
            layouts[column] = Layout(example.dtype, (len(captions), *example.shape))
        else:
            # The header comes first, so the embeddings are read once more for their lengths.
            ends = _offsets(len(rows.read_text(row, column, n)) for row, n in captions)
            offsets[f"offsets/{column}"] = ends
            layouts[column] = Layout(example.dtype, (int(ends[-1]), *example.shape[1:]))
    layouts = {name: Layout(ends.dtype, ends.shape) for name, ends in offsets.items()} | layouts
    tensors = TensorFile(file, layouts, {})
    tensors.append(offsets)
    for column in columns:
        for row, number in captions:
            tensors.append({column: rows.read_text(row, column, number)})


def _offsets(lengths: Iterable[int]) -> NDArray[np.int64]:
    return np.cumsum([0, *lengths], dtype="<i8")


def _widest_first(rows: Rows, columns: list[str]) -> list[str]:
    return sorted(columns, key=lambda name: -np.dtype(rows.store.column(name).dtype).itemsize)


# ERW trains on the same latents and features as REPA.
SAFETENSORS = REPA._replace(
    write=write_safetensors,
    subfolder="{split}_{size}",
    default_split="train",
    has_features=True,
    holds=sharded.EXTRAS,
)
