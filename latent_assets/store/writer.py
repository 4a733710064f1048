"""This module writes one column of one shard: first its Zarr arrays, and last its receipt.

Several threads stream the rows into the arrays' files. A file holds chunks, each followed by its
CRC-32C, and ends with an index of their offsets and sizes. `rows.py` reads the files back.
"""

import math
import secrets
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latent_assets.conventions import Compression
from latent_assets.statistics import ChannelStats
from latent_assets.store import nodes
from latent_assets.store.files import Files, NewFile
from latent_assets.store.leases import Lease
from latent_assets.store.ledger import Ledger, column_node
from latent_assets.store.nodes import CHECKSUM_BYTES, checksum
from latent_assets.store.records import (
    ArrayRecord,
    Column,
    Receipt,
    SampleTable,
    Sums,
    Versioned,
)

FILE_BYTES = 128 * 2**20
# Rows arrive one file at a time, so the queue must hold several files for writes to overlap.
MAX_WAITING_BYTES = 512 * 2**20
_THREADS = 8
_SEQUENCE_CHUNK_LENGTH = 64
_MAX_CHUNKS_PER_FILE = 2**16  # This limit keeps the index small when rows are tiny.
_ABSENT_CHUNK = 2**64 - 1


class ColumnWriter:
    """A column writer fills arrays of one row shape each. Readers see nothing before `commit`."""

    def __init__(
        self, ledger: Ledger, column: Column, shard: str, compression: Compression = "none"
    ) -> None:
        self._ledger, self._column, self._shard = ledger, column, shard
        self._compression = compression
        # A random name gives every file one writer, however many runs work on this shard.
        self._attempt = f"{column_node(column)}/{shard}/{secrets.token_hex(8)}"
        self._threads = _WriterThreads()
        self._arrays: list[ArrayWriter] = []
        self._last_rows: dict[tuple[int, ...], dict[int, int]] = defaultdict(dict)
        """For each shape, this maps the number of each array to the last row that it holds."""
        self._array_of_row: dict[int, int] = {}
        self._extra_rows = 0
        self._truncated: list[int] = []
        self._with_unknown_tokens: list[int] = []
        self._lengths: list[int] = []
        self._stats: ChannelStats | None = None
        nodes.create_group(ledger.files, column_node(column), column.model_dump())
        nodes.create_group(ledger.files, f"{column_node(column)}/{shard}", {})

    def append(
        self,
        rows: NDArray[Any],
        stats: ChannelStats | None,
        at: Sequence[int] | None = None,
        *,
        is_truncated: bool = False,
        has_unknown_tokens: bool = False,
    ) -> None:
        """Add rows of one shape, (N, *dimensions). `stats` is None if they are counted already.

        `at` gives their places in the sample table in ascending order, if those are not the next
        ones. Other threads write the rows later, so the caller must not change them, and a later
        call may raise their error.
        """
        at = at or range(len(self._array_of_row), len(self._array_of_row) + len(rows))
        if is_truncated:
            self._truncated += at
        if has_unknown_tokens:
            self._with_unknown_tokens += at
        entries = rows
        if (axis := self._column.sequence_axis) is not None:
            self._lengths += [rows.shape[axis + 1]] * len(rows)
            entries = np.concatenate(np.moveaxis(rows, axis + 1, 1))
        number = self._array_for(entries.shape[1:], at)
        self._arrays[number].append(entries)
        self._array_of_row |= dict.fromkeys(at, number)
        if stats:
            self._stats = self._stats.merge(stats) if self._stats else stats

    def _array_for(self, shape: tuple[int, ...], rows: Sequence[int]) -> int:
        """Return the number of an array that these rows can follow, and begin one if none exists.

        An array holds its rows in the table's order. Batches of different buckets overtake each
        other, and their rows may still have one shape, as pooled vectors do.
        """
        last_rows = self._last_rows[shape]
        fitting = [number for number, last in last_rows.items() if last < rows[0]]
        # Taking the array that ends latest keeps the arrays as few as the buckets, or fewer.
        number = max(fitting, key=last_rows.__getitem__, default=len(self._arrays))
        if not fitting:
            files, path = self._ledger.files, f"{self._attempt}-{number}"
            self._arrays.append(
                ArrayWriter(files, self._threads, path, self._column, shape, self._compression)
            )
        last_rows[number] = rows[-1]
        return number

    def append_extra(
        self, row: NDArray[Any], stats: ChannelStats | None = None, **flags: bool
    ) -> None:
        """Add a row after all the samples' rows. The `flags` are those of `append`."""
        self.append(row[None], stats, at=None, **flags)
        self._extra_rows += 1

    def commit(
        self, table: Versioned[SampleTable], provenance: dict[str, Any], lease: Lease | None = None
    ) -> Receipt:
        """Make the rows durable, and then record in a receipt that they are those of `table`."""
        rows = len(self._array_of_row) - self._extra_rows
        if rows != len(table.record.keys):
            raise ValueError(f"{rows} rows were written for {len(table.record.keys)} samples")
        array_of_row = [self._array_of_row[row] for row in range(len(self._array_of_row))]
        receipt = Receipt(
            content=table.record.content_for(self._column),
            table=table.version,
            rows=rows,
            arrays=[array.finish() for array in self._arrays],
            array_of_row=array_of_row if len(self._arrays) > 1 else None,
            lengths=None if self._column.sequence_axis is None else self._lengths,
            sums=Sums.of(self._stats) if self._stats else None,
            provenance=provenance,
            extra_rows=self._extra_rows,
            truncated=self._truncated,
            with_unknown_tokens=self._with_unknown_tokens,
        )
        self._threads.close()
        if lease:  # Check the lease last, since a stall is most likely during the fsyncs above.
            lease.renew()
        return self._ledger.commit_receipt(self._column, self._shard, receipt)

    def close(self) -> None:
        """Stop the threads, and abandon whatever has not been committed."""
        self._threads.close()
        for array in self._arrays:
            array.close()


class _WriterThreads:
    """These threads write one column's files. Only one caller at a time may use them.

    Each file is assigned to one thread, since Linux lets only one thread at a time write to a file.
    """

    def __init__(self) -> None:
        self._threads = [ThreadPoolExecutor(1, f"writing-{number}") for number in range(_THREADS)]
        self.turns = cycle(self._threads)
        self._writes: deque[tuple[Future[None], int]] = deque()
        self._waiting_bytes = 0

    def submit(self, thread: ThreadPoolExecutor, write: Callable[[], None], size: int) -> None:
        """Queue a write of `size` bytes once there is room. Raise an earlier write's error."""
        while self._writes and (
            self._writes[0][0].done() or self._waiting_bytes + size > MAX_WAITING_BYTES
        ):
            self._wait_for_oldest()
        self._writes.append((thread.submit(write), size))
        self._waiting_bytes += size

    def wait(self) -> None:
        """Return once every write has succeeded, or raise the error of the first that failed."""
        while self._writes:
            self._wait_for_oldest()

    def close(self) -> None:
        """Cancel the queued writes, and wait for the running ones."""
        for thread in self._threads:
            thread.shutdown(wait=False, cancel_futures=True)
        for thread in self._threads:
            thread.shutdown()

    def _wait_for_oldest(self) -> None:
        # A write that failed stays in the queue, so that no later `wait` can succeed.
        self._writes[0][0].result()
        self._waiting_bytes -= self._writes.popleft()[1]


class ArrayWriter:
    """An array writer appends entries, which are rows or a sequence's steps, to a new array.

    zarr-python needs an array's length before the first write, rewrites a whole file to add to it,
    never fsyncs, and is several times slower (benchmarks/zarr_python.py), so it is not used here.
    """

    def __init__(
        self,
        files: Files,
        threads: _WriterThreads,
        path: str,
        column: Column,
        entry_shape: tuple[int, ...],
        compression: Compression,
    ) -> None:
        self._files, self._threads = files, threads
        names, axis = list(column.dimensions), column.sequence_axis
        self._remainder = np.empty((0, *entry_shape), np.dtype(column.dtype).newbyteorder("<"))
        chunk_length = 1 if axis is None else _SEQUENCE_CHUNK_LENGTH
        chunk_bytes = chunk_length * math.prod(entry_shape) * self._remainder.itemsize
        self._array = ArrayRecord(
            path=path,
            shape=[0, *entry_shape],
            dtype=column.dtype,
            dimensions=["sample" if axis is None else names.pop(axis), *names],
            chunk_length=chunk_length,
            chunks_per_file=min(max(FILE_BYTES // chunk_bytes, 1), _MAX_CHUNKS_PER_FILE),
            compression=compression,
            file_sizes=[],
        )
        self._chunks = 0
        self._begun: list[_ArrayFile] = []
        self._file_sizes: list[Future[int]] = []

    def append(self, entries: NDArray[Any]) -> None:
        """Add entries. Other threads write them later, so the caller must not change them."""
        entries = entries.astype(self._remainder.dtype, casting="equiv", copy=False)
        if len(self._remainder):
            entries = np.concatenate([self._remainder, entries])
        whole = len(entries) - len(entries) % self._array.chunk_length
        self._queue(entries[:whole].reshape(-1, self._array.chunk_length, *entries.shape[1:]))
        self._remainder = entries[whole:].copy()

    def finish(self) -> ArrayRecord:
        """Make the array durable, and return its description for the receipt."""
        array, left = self._array, len(self._remainder)
        shape = [self._chunks * array.chunk_length + left, *array.shape[1:]]
        if left:
            self.append(np.zeros((array.chunk_length - left, *shape[1:]), array.dtype))
        # A lone file needs no index entries beyond its own chunks.
        index_length = min(array.chunks_per_file, self._chunks or 1)
        if len(self._file_sizes) < len(self._begun):
            self._end_file(index_length)
        array = array.model_copy(update={"shape": shape, "chunks_per_file": index_length})
        metadata = nodes.array_metadata(array)  # This step imports zarr while the threads work.
        self._threads.wait()
        sizes = [size.result() for size in self._file_sizes]
        self._files.create(nodes.metadata_path(array.path), metadata)
        return array.model_copy(update={"file_sizes": sizes})

    def close(self) -> None:
        """Abandon the unfinished files. The threads must be closed first."""
        for file in self._begun:
            if file.output:
                file.output.close()

    def _queue(self, chunks: NDArray[Any]) -> None:
        array = self._array
        while len(chunks):
            room = array.chunks_per_file - self._chunks % array.chunks_per_file
            if room == array.chunks_per_file:
                name = array.file_name(len(self._begun))
                self._begun.append(_ArrayFile(self._files, name, next(self._threads.turns)))
            file, part, chunks = self._begun[-1], chunks[:room], chunks[room:]
            write = partial(file.write, part, array.compression)
            self._threads.submit(file.thread, write, part.nbytes)
            self._chunks += len(part)
            if len(part) == room:
                self._end_file(array.chunks_per_file)

    def _end_file(self, index_length: int) -> None:
        file = self._begun[-1]
        self._file_sizes.append(file.thread.submit(file.finish, index_length))


class _ArrayFile:
    """An array file collects chunks, and then their index. Its methods run on its `thread`."""

    def __init__(self, files: Files, name: str, thread: ThreadPoolExecutor) -> None:
        self._open = partial(files.open_new, name)
        self._chunk_sizes: list[int] = []
        self.thread = thread
        self.output: NewFile | None = None

    def write(self, chunks: NDArray[Any], compression: Compression) -> None:
        self.output = self.output or self._open()
        pieces: list[bytes | memoryview] = []
        for chunk in np.ascontiguousarray(chunks).reshape(len(chunks), -1).view(np.uint8):
            data = chunk.data
            if compression == "zstd":
                data = nodes.blosc_codec(chunks.itemsize).encode(data)
            pieces += data, checksum(data)
            self._chunk_sizes.append(len(data) + CHECKSUM_BYTES)
        self.output.write(pieces)

    def finish(self, index_length: int) -> int:
        """Write the index, make the file durable, and return the file's size."""
        assert self.output
        sizes = np.array(self._chunk_sizes)
        index = np.full((index_length, 2), _ABSENT_CHUNK, "<u8")
        index[: len(sizes)] = np.stack([np.cumsum(sizes) - sizes, sizes], axis=1)
        self.output.write([index.tobytes(), checksum(index.tobytes())])
        self.output.finish()
        return sum(self._chunk_sizes) + index.nbytes + CHECKSUM_BYTES
