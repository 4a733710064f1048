"""The format `safetensors` is ERW's shards of sampled latents, labels and features.

The safetensors library wants a whole file in memory, and orders its metadata at random. A
file is only a JSON header and then the raw tensors, so this module writes it, row by row.
"""

import json
import math
from itertools import accumulate
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from latent_assets.formats.contract import Rows
from latent_assets.formats.destinations import Destination
from latent_assets.formats.writers.repa import REPA

FILE_BYTES = 16 * 2**30
_TYPE_NAMES = {"float32": "F32", "int64": "I64"}

Tensors = dict[str, NDArray[Any]]


def write_safetensors(rows: Rows, out: Destination) -> None:
    labels = rows.required_labels()
    features = [f"features/{name}" for name in rows.store.feature_names]
    # The oldest stores name no family, as DINOv2 was then the only one.
    families = [rows.store.column(name).conventions.get("family", "dinov2") for name in features]

    def tensors_of(row: int) -> Tensors:
        return {
            "labels": np.asarray(labels[row], "<i8"),  # Coming first keeps its 8 bytes aligned.
            "latents": rows.scaled_sample(row).astype("<f4"),
            **{
                f"encoder_{number}_features": rows.read(row, name).astype("<f4")
                for number, name in enumerate(features)
            },
        }

    example, total = tensors_of(0), len(rows.keys)
    rows_per_file = max(FILE_BYTES // sum(tensor.nbytes for tensor in example.values()), 1)
    shards = math.ceil(total / rows_per_file)
    for shard in range(shards):
        members = range(shard * rows_per_file, min((shard + 1) * rows_per_file, total))
        metadata = {
            "total_size": str(len(members)),
            "dtype": "torch.float32",
            "encoder_types": ",".join(families),
            "shard": str(shard),
            "num_shards": str(shards),
        }
        with out.open(f"latents_shard{shard:02d}_of_{shards:02d}.safetensors") as file:
            starts = _write_header(file, example, len(members), metadata)
            for position, row in enumerate(rows.each(members)):
                for name, tensor in tensors_of(row).items():
                    file.seek(starts[name] + position * tensor.nbytes)
                    file.write(tensor.tobytes())
    index = {"num_shards": shards, "total_samples": total, "encoder_types": families}
    out.write_json("dataset_index.json", index)


def _write_header(
    file: IO[bytes], example: Tensors, rows: int, metadata: dict[str, str]
) -> dict[str, int]:
    """Write the header for `rows` rows like `example`, and return each tensor's file offset."""
    bounds = [0, *accumulate(rows * tensor.nbytes for tensor in example.values())]
    entries = {
        name: {
            "dtype": _TYPE_NAMES[tensor.dtype.name],
            "shape": [rows, *tensor.shape],
            "data_offsets": bounds[number : number + 2],
        }
        for number, (name, tensor) in enumerate(example.items())
    }
    header = json.dumps({"__metadata__": metadata, **entries}).encode()
    header += b" " * (-len(header) % 8)
    file.write(len(header).to_bytes(8, "little") + header)
    return {name: file.tell() + start for name, start in zip(example, bounds, strict=False)}


# ERW trains on the same latents and features as REPA.
SAFETENSORS = REPA._replace(
    write=write_safetensors, subfolder="{split}_{size}", default_split="train", has_features=True
)
