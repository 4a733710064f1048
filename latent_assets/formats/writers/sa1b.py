"""The format `sa1b-npy` has a pickled dictionary of ids and sampled latents for each SA-1B tar."""

import math
import pickle
import posixpath
import re
from collections import defaultdict
from typing import IO, Any, cast

import numpy as np

from latent_assets.errors import ExportError, abridge, get_logger
from latent_assets.formats.contract import Format, Rows
from latent_assets.formats.destinations import Destination
from latent_assets.sources import archive_kind

logger = get_logger(__name__)

_ID = re.compile(r"(?:sa_)?([0-9]+)")
_MARKER = b"the latents go here"
# Later protocols use length-prefixed frames, which replacing the marker would invalidate.
_PICKLE_PROTOCOL = 3


def write_sa1b(rows: Rows, out: Destination) -> None:
    groups = _group_by_archive(rows)
    rows.refuse_collisions((members[0][1], _file_name(name)) for name, members in groups.items())
    for name, members in groups.items():
        rows.refuse_collisions((row, f"id {n} in {_file_name(name)}") for n, row in members)
    for name, members in groups.items():
        with out.open(_file_name(name)) as file:
            _write_file(rows, sorted(members), file)


def _group_by_archive(rows: Rows) -> dict[str, list[tuple[int, int]]]:
    """Return the id and the row of each sample, grouped by its archive, or else by its folder."""
    groups, unnumbered = defaultdict(list), []
    for row, key in enumerate(rows.keys):
        *folders, name = key.split("/")
        if number := _ID.fullmatch(posixpath.splitext(name)[0]):
            depth = next((n for n, part in enumerate(folders, 1) if archive_kind(part)), None)
            groups["/".join(folders[:depth])].append((int(number[1]), row))
        else:
            unnumbered.append(key)
    problem = f"have no id, as sa_123.jpg has: {abridge(unnumbered)}"
    if not groups:
        raise ExportError(f"the trainer finds latents by id, but all samples {problem}.")
    if unnumbered:
        logger.warning("%d samples are left out, since they %s.", len(unnumbered), problem)
    return groups


def _file_name(group: str) -> str:
    name = posixpath.basename(group) or "latents"
    return (posixpath.splitext(name)[0] if archive_kind(name) else name) + ".npy"


def _write_file(rows: Rows, members: list[tuple[int, int]], file: IO[bytes]) -> None:
    """Write what `np.save` would, without holding a whole archive's latents in memory.

    The dictionary is pickled with a marker for the array's bytes, and the rows take its place.
    """
    shape = len(members), *rows.sample(members[0][1]).shape
    content = {"indices": [number for number, _ in members], "latents": _Placeholder(shape)}
    boxed = np.array(content, dtype=object)
    marker = pickle.SHORT_BINBYTES + bytes([len(_MARKER)]) + _MARKER
    before, _, after = pickle.dumps(boxed, _PICKLE_PROTOCOL).partition(marker)
    np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(boxed))
    file.write(before + pickle.BINBYTES8 + (2 * math.prod(shape)).to_bytes(8, "little"))
    for row in rows.each(row for _, row in members):
        file.write(rows.as_float16(row, rows.scaled_sample(row)).tobytes())
    file.write(after)


class _Placeholder:
    """This object pickles as a float16 array, with the marker in the place of the bytes."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape

    def __reduce__(self) -> tuple[Any, ...]:
        rebuild, arguments, (version, *_) = cast(Any, np.empty(0).__reduce__())
        return rebuild, arguments, (version, self._shape, np.dtype("<f2"), False, _MARKER)


SA1B_NPY = Format(write_sa1b, ("sdxl-1024",), subfolder="latents")
