"""A shard in a tar archive, plain or gzip, streamed once, with WebDataset's labels."""

import gzip
import logging
import os
import re
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, cast

from latent_assets.errors import SourceError, UnreadableError
from latent_assets.sources.contract import NO_LABEL, Sample, size_problem
from latent_assets.sources.names import Skipped, is_clutter_file, is_clutter_folder, is_image
from latent_assets.sources.stamps import Stamp, stamp_files

logger = logging.getLogger(__name__)

_GZIP_MAGIC = b"\x1f\x8b"
_LABEL_SUFFIX = ".cls"
_SIDECAR_SUFFIXES = (".json", ".txt")
_READ_BUFFER = 2**20


class TarArchives:
    def __init__(self, root: Path, archives: Sequence[str]) -> None:
        self._root = root
        self._archives = archives
        self._labels: dict[str, int] = {}

    def stamp(self) -> Stamp:
        return stamp_files(str(self._root), self._archives)

    def samples(self) -> Iterator[Sample]:
        for archive in self._archives:
            path = self._root / archive
            try:
                with path.open("rb", buffering=_READ_BUFFER) as file:
                    yield from self._read(archive, file)
            except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
                raise SourceError(
                    f"{path} is cut short or damaged ({error}). Replace it or remove it."
                ) from error
            except OSError as error:
                raise SourceError(f"cannot read {path}: {error.strerror}.") from error

    def label(self, key: str) -> int:
        # `a.b.jpg` takes `a.b.cls` if there is one, and else WebDataset's `a.cls`.
        folder, _, stem = key.rpartition("/")
        while stem := stem.rpartition(".")[0]:
            if (label := self._labels.get(f"{folder}/{stem}")) is not None:
                return label
        return NO_LABEL

    def _read(self, archive: str, file: IO[bytes]) -> Iterator[Sample]:
        seen: set[str] = set()
        skipped = Skipped()
        position, size = 0, os.fstat(file.fileno()).st_size
        for member, content in _members(file):
            *folders, name = member.name.split("/")
            if member.isdir() or is_clutter_file(name) or name.endswith(_SIDECAR_SUFFIXES):
                continue
            folders = [folder for folder in folders if folder != "."]
            is_label = name.lower().endswith(_LABEL_SUFFIX)
            if any(map(is_clutter_folder, folders)) or not (is_label or is_image(name)):
                skipped.add(name)
                continue
            name = "/".join([*folders, name])
            key = f"{archive}/{name}"
            if key in seen:
                raise SourceError(f"{archive} holds {name} twice. Pack it again with one.")
            seen.add(key)
            problem = size_problem(member.size) if content else "a link or device in the archive"
            data = content.read() if content and not problem else b""
            if is_label:
                self._labels[key[: -len(_LABEL_SUFFIX)]] = _parse_label(key, data)
            else:
                share = (file.tell() - position) / size
                yield Sample(key, partial(_deliver, data, problem), share)
                position = file.tell()
        if skipped:
            logger.info("Skipped in %s, being hidden or no images: %s.", archive, skipped)


def _deliver(data: bytes, problem: str | None) -> bytes:
    if problem:
        raise UnreadableError(problem)
    return data


def _members(file: IO[bytes]) -> Iterator[tuple[tarfile.TarInfo, IO[bytes] | None]]:
    """Each member, with its content if it is a file. Raises unless the archive is whole."""
    compressed = file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
    file.seek(0)
    stream = _Blocks(cast(IO[bytes], gzip.GzipFile(fileobj=file)) if compressed else file)
    # Reading past the end marker finds archives joined by `cat`, and reaches gzip's checksum.
    while stream.skip_padding():
        with tarfile.open(fileobj=cast(IO[bytes], stream), mode="r:") as archive:
            while member := archive.next():
                yield member, archive.extractfile(member) if member.isreg() else None
                archive.members.clear()  # type: ignore[attr-defined]  # else it keeps them all
        # tarfile stops without a word at a missing or damaged header, too.
        if stream.last_read != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("a header is missing or invalid")
    if not stream.tell():
        raise tarfile.ReadError("the file is empty")


class _Blocks:
    """A stream that is read forward only and remembers the last read."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._ahead = b""
        self.last_read = b""

    def skip_padding(self) -> bool:
        """Move to the next block that is not zeros. False at the end of the stream."""
        while block := self.read(tarfile.BLOCKSIZE):
            if any(block):
                self._ahead = block
                return True
        return False

    def read(self, size: int) -> bytes:
        head, self._ahead = self._ahead[:size], self._ahead[size:]
        self.last_read = head + self._stream.read(size - len(head))
        return self.last_read

    def tell(self) -> int:
        return self._stream.tell() - len(self._ahead)

    def seek(self, position: int) -> int:
        if position != self.tell():
            self._ahead = b""
            self._stream.seek(position)
        return position

    def seekable(self) -> bool:
        return True


def _parse_label(key: str, data: bytes) -> int:
    if not (number := re.fullmatch(rb"(?:\xef\xbb\xbf)?\s*(-1|\d{1,18})\s*", data)):
        raise SourceError(f"{key} holds {data[:40]!r}, but a label must be a whole number from 0.")
    return int(number[1])
