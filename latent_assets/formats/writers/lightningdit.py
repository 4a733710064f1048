"""The format `lightningdit` is LightningDiT's shards of sampled latents, and their statistics."""

import math

import numpy as np

from latent_assets.formats.contract import Format, Rows
from latent_assets.formats.destinations import Destination
from latent_assets.formats.needs import needs_mirror_images
from latent_assets.formats.tensor_files import Layout, TensorFile, Tensors
from latent_assets.formats.threads import in_threads

ROWS_PER_FILE = 10_000
# Rows are drawn in blocks that fit in the CPU's cache. Another size would give other noise.
_VALUES_IN_A_BLOCK = 2**17


def write_lightningdit(rows: Rows, out: Destination) -> None:
    labels, total = rows.required_labels(), len(rows.keys)

    def tensors_of(block: range) -> Tensors:
        return {
            "labels": labels[block.start : block.stop].astype("<i8"),
            "latents": rows.quick_samples(block, "moments"),
            "latents_flip": rows.quick_samples(block, "moments_flip"),
        }

    channels, *sides = rows.store.stored_shape("moments", 0)
    files = _divide(range(total), ROWS_PER_FILE)
    for name, members in zip(file_names(len(files)), files, strict=True):
        latents = Layout(np.dtype("<f4"), (len(members), channels // 2, *sides))
        layouts = {"labels": Layout(np.dtype("<i8"), (len(members),))}
        layouts |= {"latents": latents, "latents_flip": latents}
        metadata = {"total_size": str(len(members)), "dtype": "torch.float32", "device": "cpu"}
        blocks = _divide(members, max(_VALUES_IN_A_BLOCK // math.prod(latents.shape[1:]), 1))
        with out.open(name) as file, in_threads(tensors_of, blocks) as drawn:
            shard = TensorFile(file, layouts, metadata)
            for block, tensors in zip(blocks, drawn, strict=True):
                shard.append(tensors)
                rows.count_as_written(block)
    _write_statistics(rows, out)


def _divide(members: range, length: int) -> list[range]:
    return [members[start : start + length] for start in range(0, len(members), length)]


def file_names(count: int) -> list[str]:
    """Return names that keep the rows in order, although the trainer sorts the names as text."""
    digits = max(len(str(count - 1)), 3)
    return [f"latents_rank00_shard{number:0{digits}d}.safetensors" for number in range(count)]


def _write_statistics(rows: Rows, out: Destination) -> None:
    """Write the store's exact statistics, which the trainer would estimate from 10,000 rows."""
    import torch  # The import takes seconds, so the command line must not start with it.

    stats = rows.store.stats("latents")
    mean, std = (torch.tensor(part).float().view(1, -1, 1, 1) for part in (stats.mean, stats.std))
    with out.open("latents_stats.pt") as file:
        torch.save({"mean": mean, "std": std}, file)


LIGHTNINGDIT = Format(write_lightningdit, ("vavae-256",), unmet_needs=needs_mirror_images)
