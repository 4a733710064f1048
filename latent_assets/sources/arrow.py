"""This module reads Arrow files, as Hugging Face's `datasets` saves and caches them.

It chooses the files that make up a dataset, and reads their rows for `sources.rows`.
"""

import mmap
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import IO, Any

from latent_assets.errors import SourceError, UnreadableError, abridge
from latent_assets.sources.contract import BrokenArchiveError, size_problem
from latent_assets.sources.labels.label_map import parse_json_file
from latent_assets.sources.layout.inventory import by_folder, split_key
from latent_assets.sources.members import open_archive
from latent_assets.sources.paths import SourcePath, join_key, open_seekable
from latent_assets.sources.rows import (
    ROWS_AT_ONCE,
    Row,
    RowFiles,
    RowReader,
    arrows_faults_ignored,
    marked_classes,
    plain_columns,
)
from latent_assets.sources.selection import KeyFilter
from latent_assets.sources.streams import CHUNK_BYTES
from latent_assets.sources.videos import hold_video

_STATE = "state.json"
_INFO = "dataset_info.json"
_FILE_MAGIC = b"ARROW1"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
# `map`, `filter` and `shuffle` leave their results beside a dataset, and a download its beginning.
_BY_PRODUCT = re.compile(r"(^|/)cache-[^/]*$|\.incomplete/")
_SHARD_NUMBER = re.compile(r"(-\d+-of-\d+)?\.arrow$")
_ONLY_A_PATH = (
    "the row holds only its file's path, so name the files' folder as the source, or embed them "
    "with `save_to_disk`"
)


def choose_files(
    root: SourcePath, keys: Sequence[str], key_filter: KeyFilter, is_whole_folder: bool
) -> tuple[list[str], list[str]]:
    """Return those of the Arrow files that hold the dataset's rows, and those that it lacks."""
    chosen, missing = [], []
    in_split = (key for key in keys if not key_filter.split or key_filter.is_in_split(key))
    for prefix, names in by_folder(in_split).items():
        own = [prefix + name for name in names if not _BY_PRODUCT.search(prefix + name)]
        if listed := _saved_files(root, prefix):
            # Saving to a folder again leaves the files of the earlier save there.
            own = [key for key in own if key in listed]
            absent = (key for key in listed if key not in own)
            missing += [key for key in absent if not key_filter.excludes(f"{key}/")]
        chosen += own
    if not is_whole_folder:
        return (list(keys) if len(keys) == 1 and not key_filter.split else chosen), []
    datasets = sorted({_SHARD_NUMBER.sub("", key) for key in chosen})
    described = [name for name in datasets if join_key(root, split_key(name)[0] + _INFO).exists()]
    if len(described) > 1:
        raise SourceError(
            f"{root} holds several splits or datasets: {abridge(described)}. Name one in `split` "
            f"or as the source, or name those that are meant with a pattern such as "
            f"`{described[0]}*.arrow`."
        )
    return chosen, missing


def is_finished(file: IO[bytes]) -> bool:
    """Tell whether an Arrow file has been written to its end."""
    file.seek(max(file.seek(0, os.SEEK_END) - len(_END_OF_STREAM), 0))
    return file.tell() > 0 and file.read().endswith((_END_OF_STREAM, _FILE_MAGIC))


class ArrowFiles(RowFiles):
    def _files_beside(self) -> list[str]:
        return [split_key(archive)[0] + _INFO for archive in self._archives]

    def _open_rows(self, archive: str, file: IO[bytes]) -> RowReader:
        # Arrow itself takes a stream that is cut between two batches for a whole one.
        if not is_finished(file):
            raise BrokenArchiveError("it lacks Arrow's end marker")
        info = {}
        if not _BY_PRODUCT.search(archive):  # The result of a `map` has columns of its own.
            info = _read_object(join_key(self._root, split_key(archive)[0] + _INFO))
        return _ArrowReader(
            join_key(self._root, archive), file, info.get("features"), self._options.takes_videos
        )


class _ArrowReader:
    """This reader maps a local file, since one batch of rows may be as large as the whole file."""

    def __init__(self, path: SourcePath, file: IO[bytes], features: Any, has_videos: bool) -> None:
        self._has_videos = has_videos
        self._size = file.seek(0, os.SEEK_END)
        self._file = file
        self._map = None
        if isinstance(path, Path):
            with open_seekable(path) as local:
                self._map = mmap.mmap(local.fileno(), 0, access=mmap.ACCESS_READ)
        self.schema, _ = self._open()
        self.class_names = marked_classes(self.schema, features)
        self.row_share = 0.0

    def rows(self, files: Sequence[str], others: Sequence[str]) -> Iterator[Row]:
        for row in self._cells([*files, *others], files[0] if self._has_videos else None):
            for column in files:
                cell = row[column]
                if isinstance(cell, dict) and cell["bytes"] is None and cell.get("path"):
                    row[column] = {"bytes": UnreadableError(_ONLY_A_PATH)}
            yield row

    def first_rows(self) -> list[Row]:
        with arrows_faults_ignored():
            return list(islice(self._cells(plain_columns(self.schema)), ROWS_AT_ONCE))
        return []

    def _open(self) -> tuple[Any, Iterator[Any]]:
        """Return the schema, and the batches from the start of the file."""
        import pyarrow

        self._file.seek(0)
        is_stream = self._file.read(len(_FILE_MAGIC)) != _FILE_MAGIC
        self._file.seek(0)
        data = pyarrow.py_buffer(self._map) if self._map else self._file
        if is_stream:
            stream = pyarrow.ipc.open_stream(data)
            return stream.schema, iter(stream)
        table = pyarrow.ipc.open_file(data)
        return table.schema, map(table.get_batch, range(table.num_record_batches))

    def _cells(self, columns: Sequence[str], videos: str | None = None) -> Iterator[Row]:
        for batch in self._open()[1]:
            wanted = batch.select(list(dict.fromkeys(columns)))
            wanted.validate(full=True)  # Arrow would follow a damaged offset, and crash.
            self.row_share = min(batch.nbytes / self._size, 1) / max(len(batch), 1)
            for number in range(len(wanted)):
                row = wanted.slice(number, 1)
                if videos:
                    cells = {name: row[name][0].as_py() for name in columns if name != videos}
                    yield cells | {videos: self._video_cell(row[videos][0])}
                else:
                    yield from row.to_pylist()
                self._check_map(releases_pages=number % ROWS_AT_ONCE == 0)

    def _video_cell(self, cell: Any) -> Row | None:
        """Return a video's cell without copying all of its bytes into memory."""
        if not cell.is_valid:
            return None
        fields = dict(cell.items()) if isinstance(cell, Mapping) else {"bytes": cell}
        path = fields["path"].as_py() if "path" in fields else None
        data = fields["bytes"].as_buffer()
        video = None if data is None else hold_video(len(data), self._chunks_of(memoryview(data)))
        return {"bytes": video, "path": path}

    def _chunks_of(self, data: memoryview) -> Iterator[bytes]:
        for start in range(0, len(data), CHUNK_BYTES):
            yield bytes(data[start : start + CHUNK_BYTES])
            self._check_map(releases_pages=True)

    def _check_map(self, releases_pages: bool) -> None:
        if not self._map:
            return
        # Touching a page beyond the end of a shortened file would kill the process.
        if self._map.size() < self._size:
            raise BrokenArchiveError("it was overwritten while it was read")
        if releases_pages:
            self._map.madvise(mmap.MADV_DONTNEED)


def _saved_files(root: SourcePath, prefix: str) -> list[str]:
    """Return the keys of the files that a folder's `state.json` lists, if it has one."""
    path = join_key(root, prefix + _STATE)
    state = _read_object(path)
    if state.get("_indices_data_files"):
        raise SourceError(
            f"{path} selects rows through a file of indices, which is not read. Save the dataset "
            "again after `flatten_indices()`."
        )
    try:
        return [prefix + entry["filename"] for entry in state.get("_data_files", ())]
    except (TypeError, KeyError):
        raise SourceError(
            f"{path} does not list its `_data_files`. Save the dataset again."
        ) from None


def _read_object(path: SourcePath) -> dict[str, Any]:
    """Return the object in a JSON file, or an empty one if there is no such file."""
    if not path.exists():
        return {}
    with open_archive(path) as file:
        if problem := size_problem(file.seek(0, os.SEEK_END)):
            raise SourceError(f"cannot read {path}: {problem}.")
        file.seek(0)
        document = parse_json_file(file.read(), path, SourceError)
    return document if isinstance(document, dict) else {}
