"""The format `webdataset` is k-diffusion's tars of sampled latents, and their statistics.

Each tar holds one bucket. Captions and text embeddings are further members of their samples.
"""

import io
import json
import tarfile
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from latent_assets.errors import get_logger
from latent_assets.formats.contract import Format, Rows
from latent_assets.formats.destinations import Destination
from latent_assets.formats.writers import sharded

if TYPE_CHECKING:
    from torch import Tensor

logger = get_logger(__name__)

SAMPLES_PER_SHARD = 10_000
BYTES_PER_SHARD = 3 * 10**9


def write_webdataset(rows: Rows, out: Destination) -> None:
    import torch  # The import takes seconds, so the command line must not start with it.

    labels, has_descriptions = sharded.labels_if_any(rows), sharded.has_descriptions(rows)
    sums = torch.zeros(2, len(_latent_of(rows, 0)), dtype=torch.float64)
    index = []
    for number, (bucket, members) in enumerate(_shuffled_shards(rows)):
        name = f"wds/{number:05d}.tar"
        index.append({"file": name, "bucket": bucket, "samples": len(members)})
        with (
            out.open(name) as file,
            tarfile.open(fileobj=file, mode="w", format=tarfile.PAX_FORMAT) as archive,
        ):
            for position, row in enumerate(rows.each(members), len(rows.written_keys)):
                latent = _latent_of(rows, row)
                files = {} if labels is None else {"cls.txt": b"%d" % labels[row]}
                files["latent.pth"] = _torch_file(latent)
                if has_descriptions:
                    files["json"] = json.dumps(sharded.describe(rows, row)).encode()
                for ending, data in (files | _text_files(rows, row)).items():
                    _add_member(archive, f"{position}.{ending}", data)
                exact = latent.double().flatten(1)
                sums += torch.stack([exact.mean(1), exact.square().mean(1)])
    if rows.has_buckets:
        out.write_json("buckets.json", index)
    for column in sharded.text_columns(rows):
        with out.open(f"empty_caption/{_ending(column)}") as file:
            file.write(_torch_file(torch.from_numpy(rows.store.read_empty(column))))
    means, squares = ((part / len(rows.keys)).float() for part in sums)
    for name, statistic in (("val", means), ("sq", squares)):
        with out.open(f"avg/{name}.pt") as file:
            file.write(_torch_file(statistic))
    logger.info('"channel_means": %s, "channel_squares": %s', means.tolist(), squares.tolist())


def _shuffled_shards(rows: Rows) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yield each tar's bucket and rows. The trainer shuffles only through a small buffer."""
    random = np.random.default_rng(rows.options.seed)
    for bucket, members in rows.by_bucket().items():
        first = int(members[0])
        files = _torch_file(_latent_of(rows, first)), *_text_files(rows, first).values()
        length = min(SAMPLES_PER_SHARD, max(BYTES_PER_SHARD // sum(map(len, files)), 1))
        order = members[random.permutation(len(members))]
        for start in range(0, len(order), length):
            yield bucket, order[start : start + length]


def _latent_of(rows: Rows, row: int) -> "Tensor":
    import torch

    if rows.store.snapshot.recipe["precision"] == "float16":
        return torch.from_numpy(rows.as_float16(row, rows.sample(row)))
    return torch.from_numpy(rows.sample(row)).bfloat16()


def _text_files(rows: Rows, row: int) -> dict[str, bytes]:
    """Return a row's first caption and the embeddings of all its captions, by their endings."""
    import torch

    files = {}
    if "captions" in rows.extras:
        # Every sample gets the member, since WebDataset's `to_tuple` fails on one without it.
        files["txt"] = "".join(rows.captions[row][:1]).encode(errors="replace")
    for column in sharded.text_columns(rows):
        for number in sharded.embedded_captions(rows, row):
            values = torch.from_numpy(rows.read_text(row, column, number))
            files[_ending(column, number)] = _torch_file(values)
    return files


def _ending(column: str, caption: int = 0) -> str:
    """Return an ending such as `text.t5.pth`, or `1.text.t5.pth` for the second caption."""
    ending = f"{column.replace('/', '.')}.pth"
    return f"{caption}.{ending}" if caption else ending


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


WEBDATASET = Format(
    write_webdataset, ("kdiffusion-512",), other_models=("sdxl-vae-fp16-fix",), holds=sharded.EXTRAS
)
