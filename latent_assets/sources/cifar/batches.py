"""This module reads a batch of CIFAR, or a download's archive, as rows for `sources.rows`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from latent_assets.errors import SourceError, UnreadableError
from latent_assets.recipe.user_files import decode_text
from latent_assets.sources import members
from latent_assets.sources.cifar.pickles import as_array, parse_pickle
from latent_assets.sources.cifar.versions import Version, version_of_archive, version_of_batch
from latent_assets.sources.contract import BrokenArchiveError, size_problem
from latent_assets.sources.description import missing_files
from latent_assets.sources.labels import ranking
from latent_assets.sources.layout.inventory import Inventory, split_key
from latent_assets.sources.paths import join_key
from latent_assets.sources.pixels import as_ppm
from latent_assets.sources.placeholders import why_not_data
from latent_assets.sources.rows import ColumnNames, Row, RowFiles, RowReader

_SHAPE = (3, 32, 32)
_IMAGE_BYTES = 3 * 32 * 32


class _Batch(NamedTuple):
    images: NDArray[np.uint8]
    """The images have the shape (N, 3, 32, 32)."""
    labels: dict[str, list[int]]


class CifarFiles(RowFiles):
    """This shard is one batch of CIFAR, or the batches of one split in a download's archive."""

    _lacking: Sequence[str] = ()

    def peek(self) -> Inventory | None:
        origin = ranking.named_origin(self._options) or "CIFAR's batches"
        table = self._context.caption_table
        inventory = Inventory(self._context, {}, self._archives[0], is_whole=False)
        inventory.label_origin, inventory.caption_origin = origin, table.name if table else None
        return inventory

    def _files_beside(self) -> list[str]:
        versions = ((key, version_of_batch(self._root, key)) for key in self._archives)
        return [split_key(k)[0] + name for k, v in versions if v for name in v.columns.values()]

    def _open_rows(self, archive: str, file: IO[bytes]) -> RowReader:
        if version := version_of_batch(self._root, archive):
            names: dict[str, list[str]] = {}
            for key in self._files_beside():
                if (path := join_key(self._root, key)).exists():
                    with members.open_archive(path) as opened:
                        names |= _class_names(version, split_key(key)[1], _read_whole(opened))
            return _CifarReader(version, {"": _parse_batch(version, _read_whole(file))}, names)
        if version := version_of_archive(self._root, archive):
            return self._read_archive(version, archive, file)
        raise BrokenArchiveError("it does not start with a folder of CIFAR")

    def _read_archive(self, version: Version, archive: str, file: IO[bytes]) -> RowReader:
        """Read the split's batches whole, since the published archives have them out of order."""
        read_members, key_filter = members.reader_of(archive), self._options.key_filter
        assert read_members
        wanted, prefix = version.batches_of(key_filter.split), f"{version.folder}/"
        batches, names, found = {}, dict[str, list[str]](), []
        for member in members.named_members(read_members(file)):
            name = member.name.removeprefix(prefix)
            found.append(name)
            try:
                if name in wanted:
                    batches[name] = _parse_batch(version, b"".join(member.chunks()))
                elif name in version.columns.values():
                    names |= _class_names(version, name, b"".join(member.chunks()))
            except (BrokenArchiveError, UnreadableError) as error:
                raise BrokenArchiveError(f"{member.name}: {error}") from error
            if self._options.content.includes(name):
                raise SourceError(f"{archive} holds both CIFAR and {member.name}. Unpack it.")
        self._lacking = version.lacking(f"{archive}/{prefix}", found, key_filter)
        in_order = {f"{prefix}{name}/": batches[name] for name in wanted if name in batches}
        return _CifarReader(version, in_order, names)

    def _inventory(self, archive: str, reader: RowReader, columns: ColumnNames) -> Inventory:
        inventory = super()._inventory(archive, reader, columns)
        if self._lacking:
            inventory.noted["missing-files"] = missing_files(self._lacking)
        return inventory

    def _takes(self, key: str) -> bool:
        # The split is already chosen, by batches such as `data_batch_1` that are not named for it.
        return not self._options.key_filter.excludes(key)

    def _usual_label_column(self, archive: str, reader: RowReader) -> str | None:
        return str(reader.schema.names[-1])


class _CifarReader:
    """This reader gives each image as a PPM file, whose path is its batch's prefix and its row."""

    def __init__(
        self, version: Version, batches: Mapping[str, _Batch], class_names: dict[str, list[str]]
    ) -> None:
        import pyarrow

        file = pyarrow.struct({"bytes": pyarrow.binary(), "path": pyarrow.string()})
        self.schema = pyarrow.schema(
            {"image": file, **dict.fromkeys(version.columns, pyarrow.int64())}
        )
        self.class_names = class_names
        self.row_share = 1 / max(sum(len(batch.images) for batch in batches.values()), 1)
        self._batches = batches
        for column, names in class_names.items():
            highest = max((max(batch.labels[column]) for batch in batches.values()), default=0)
            if highest >= len(names):
                raise BrokenArchiveError(
                    f"it has the {column} {highest}, but {version.columns[column]} names only "
                    f"{len(names)} classes"
                )

    def rows(self, files: Sequence[str], others: Sequence[str]) -> Iterator[Row]:
        for prefix, batch in self._batches.items():
            for number, image in enumerate(batch.images):
                file = {"bytes": as_ppm(image.transpose(1, 2, 0)), "path": f"{prefix}{number:05d}"}
                yield {files[0]: file} | {
                    name: cells[number] for name, cells in batch.labels.items()
                }

    def first_rows(self) -> list[Row]:
        return []


def _read_whole(file: IO[bytes]) -> bytes:
    if problem := size_problem(file.seek(0, os.SEEK_END)):
        raise BrokenArchiveError(problem)
    file.seek(0)
    return file.read()


def _parse_batch(version: Version, data: bytes) -> _Batch:
    with _as_damage():
        if version.is_binary:
            size = len(version.columns) + _IMAGE_BYTES
            if len(data) % size:
                raise ValueError(f"its {len(data):,} bytes are not records of {size:,}")
            records = np.frombuffer(data, np.uint8).reshape(-1, size)
            pixels, columns = records[:, -_IMAGE_BYTES:], list(records.T[: len(version.columns)])
        else:
            entries = parse_pickle(data)
            pixels = as_array(entries["data"])
            columns = [as_array(entries[f"{column}s"]) for column in version.columns]
        if pixels.dtype != np.uint8 or pixels.shape[1:] != (_IMAGE_BYTES,) or not len(pixels):
            raise ValueError(f"its images are {pixels.dtype} {pixels.shape}, not uint8 (N, 3072)")
        if any(labels.shape != (len(pixels),) for labels in columns):
            raise ValueError(f"it has {len(pixels):,} images, but not as many labels")
    labels = {name: cells.tolist() for name, cells in zip(version.columns, columns, strict=True)}
    return _Batch(pixels.reshape(-1, *_SHAPE), labels)


def _class_names(version: Version, name: str, data: bytes) -> dict[str, list[str]]:
    """Return the names in one of a version's lists of classes, by their column of labels."""
    columns = [column for column, file in version.columns.items() if file == name]
    with _as_damage():
        if why_not_data(data):
            raise ValueError("it is a placeholder")
        if version.is_binary:
            return {columns[0]: [line.strip() for line in decode_text(data).strip().splitlines()]}
        entries: Any = parse_pickle(data)
        return {column: list(map(str.strip, entries[f"{column}_names"])) for column in columns}


@contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise BrokenArchiveError(f"it has no entry {error}") from None
    except (ValueError, TypeError, OverflowError) as error:
        raise BrokenArchiveError(f"{error!s:.200}") from None
