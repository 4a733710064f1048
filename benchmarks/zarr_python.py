"""This benchmark times the store's own code against zarr-python, at each job that both can do.

python benchmarks/zarr_python.py

Each figure is the median of alternating rounds, and a ratio above 1 means that zarr-python is
slower. Both sides use the same layout and codecs. Only ours syncs its files to the disk, and ours
always writes in batches. Writing all at once is zarr-python's best case, which a run cannot offer.
"""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import zarr
from synthetic import column_for, table_for, write_store

from latent_assets.store import ColumnWriter, Ledger, ShardRows
from latent_assets.store.nodes import array_metadata, read_attributes

ROUNDS = 5
BATCH = 64
ROWS_READ = 200
SHAPES = {"16 kB moments": (2048, 8, 32, 32), "393 kB features": (256, 256, 768)}
OPEN_AND_READ = "import sys, latent_assets as la; la.open_store(sys.argv[1]).read('moments', [0])"


def compare(job: str, ours: Callable[[], object], theirs: Callable[[], object]) -> None:
    rounds = [[seconds(ours), seconds(theirs)] for _ in range(ROUNDS)]
    our_time, their_time = map(statistics.median, zip(*rounds, strict=True))
    times = f"{our_time * 1e3:,.2f} ms | {their_time * 1e3:,.2f} ms"
    print(f"| {job} | {times} | {their_time / our_time:.1f}x |", flush=True)


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def compare_opening(store: Path) -> None:
    write_store(store, {"moments": np.zeros((BATCH, 8, 1, 1), np.float16)})
    compare(
        "a process that opens a store, without and with `import zarr`",
        lambda: subprocess.check_call([sys.executable, "-c", OPEN_AND_READ, store]),
        lambda: subprocess.check_call(
            [sys.executable, "-c", f"import zarr; {OPEN_AND_READ}", store]
        ),
    )
    files, receipt = Ledger(store).files, f"columns/moments/{'0' * 32}/00000/000001"
    compare(
        "reading a receipt",
        lambda: read_attributes(files, receipt),
        lambda: zarr.open_group(store / receipt, mode="r", zarr_format=3).attrs.asdict(),
    )


def compare_arrays(folder: Path, name: str, rows: np.ndarray, compression: str) -> None:
    ledger, column = Ledger(folder / "ours"), column_for("moments", rows)
    ledger.create()
    table = ledger.tables("00000").commit(table_for(range(len(rows))))

    def write_with_ours():
        writer = ColumnWriter(ledger, column, "00000", compression)
        for start in range(0, len(rows), BATCH):
            writer.append(rows[start : start + BATCH], None)
        return writer.commit(table, {})

    receipt = write_with_ours()
    (array,) = receipt.arrays

    def write_with_zarr(step: int) -> None:
        path = Path(tempfile.mkdtemp(dir=folder))
        (path / "zarr.json").write_bytes(array_metadata(array))
        target = zarr.open_array(path, mode="r+")
        for start in range(0, len(rows), step):
            target[start : start + step] = rows[start : start + step]

    case = f"{name}, {compression}"
    compare(f"{case}: writing in batches", write_with_ours, lambda: write_with_zarr(BATCH))
    compare(f"{case}: writing all at once", write_with_ours, lambda: write_with_zarr(len(rows)))
    ours, theirs = ShardRows(ledger.files, column, receipt), zarr.open(ledger.path / array.path)
    picked = np.random.default_rng(0).permutation(len(rows))[:ROWS_READ].tolist()
    compare(
        f"{case}: reading {ROWS_READ} rows by the general path",
        lambda: [ours.read(row) for row in picked],
        lambda: theirs.oindex[picked],
    )
    shutil.rmtree(folder)


if __name__ == "__main__":
    print("| job | ours | zarr-python | ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        compare_opening(Path(scratch, "small.zarr"))
        for name, shape in SHAPES.items():
            rows = np.random.default_rng(0).standard_normal(shape, np.float32).astype(np.float16)
            for compression in ("none", "zstd"):
                compare_arrays(Path(scratch, compression), name, rows, compression)
