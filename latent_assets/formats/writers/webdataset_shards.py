"""The format `webdataset` is k-diffusion's tars of sampled latents, and their statistics."""

import io
import tarfile
from typing import TYPE_CHECKING

import numpy as np

from latent_assets.errors import get_logger
from latent_assets.formats.contract import Format, Rows
from latent_assets.formats.destinations import Destination

if TYPE_CHECKING:
    from torch import Tensor

logger = get_logger(__name__)

SAMPLES_PER_SHARD = 10_000
BYTES_PER_SHARD = 3 * 10**9


def write_webdataset(rows: Rows, out: Destination) -> None:
    import torch  # The import takes seconds, and no other format needs torch.

    labels, total = rows.required_labels(), len(rows.keys)
    is_float16 = rows.store.snapshot.recipe["precision"] == "float16"

    def latent_of(row: int) -> "Tensor":
        if is_float16:
            return torch.from_numpy(rows.as_float16(row, rows.sample(row)))
        return torch.from_numpy(rows.sample(row)).bfloat16()

    # The trainer shuffles only through a small buffer, so the classes must be mixed here.
    order = np.random.default_rng(rows.options.seed).permutation(total)
    per_shard = min(SAMPLES_PER_SHARD, max(BYTES_PER_SHARD // len(_torch_file(latent_of(0))), 1))
    sums = torch.zeros(2, len(latent_of(0)), dtype=torch.float64)
    for shard, start in enumerate(range(0, total, per_shard)):
        with (
            out.open(f"wds/{shard:05d}.tar") as file,
            tarfile.open(fileobj=file, mode="w", format=tarfile.USTAR_FORMAT) as archive,
        ):
            for position, row in enumerate(rows.each(order[start : start + per_shard]), start):
                latent = latent_of(row)
                _add_member(archive, f"{position}.cls.txt", b"%d" % labels[row])
                _add_member(archive, f"{position}.latent.pth", _torch_file(latent))
                exact = latent.double().flatten(1)
                sums += torch.stack([exact.mean(1), exact.square().mean(1)])
    means, squares = ((part / total).float() for part in sums)
    for name, statistic in (("val", means), ("sq", squares)):
        with out.open(f"avg/{name}.pt") as file:
            file.write(_torch_file(statistic))
    logger.info('"channel_means": %s, "channel_squares": %s', means.tolist(), squares.tolist())


def _torch_file(tensor: "Tensor") -> bytes:
    import torch

    buffer = io.BytesIO()
    torch.save(tensor, buffer)
    return buffer.getvalue()


def _add_member(archive: tarfile.TarFile, name: str, data: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size, member.mode = len(data), 0o444
    member.uname = member.gname = "bigdata"
    archive.addfile(member, io.BytesIO(data))


WEBDATASET = Format(write_webdataset, ("kdiffusion-512",), other_models=("sdxl-vae-fp16-fix",))
