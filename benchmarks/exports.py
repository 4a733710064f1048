"""This benchmark compares the trainers' exports with plain writes of the same files.

    python benchmarks/exports.py [FOLDER]

The plain writes create files of the same names and sizes from one buffer, in one thread, and read
nothing. They are timed twice: until the bytes are in the page cache ("unsynced"), and until every
file has been fsynced ("synced"). An export is always timed until its files have been fsynced. It
uses up to four threads, and finds its store in the page cache. Each figure is a median.

The stores hold random rows of the published models' shapes. Each export runs in a process of its
own, whose peak memory is measured on a store and on one of a quarter the size.
"""

import io
import json
import logging
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

import latent_assets as la
from latent_assets.hashing import digest_bytes
from latent_assets.sources import stamps
from latent_assets.statistics import ChannelStats
from latent_assets.store import (
    Column,
    ColumnWriter,
    Ledger,
    PlannedShard,
    PublishedShard,
    SampleTable,
    Snapshot,
    Sums,
)

REPEATS = 5
SHARD_SIZE = 4096
SYNCING_THREADS = 16


class Case(NamedTuple):
    format: str
    rows: int
    shapes: dict[str, tuple[int, ...]]
    vae_class: str = "AutoencoderKL"


CASES = {
    "kohya-sdxl": Case(
        "kohya",
        1000,
        {"moments": (8, 128, 128), "text/clip-l": (77, 768), "text/clip-g": (77, 1280)}
        | {"text_pooled/clip-g": (1280,)},
    ),
    "kohya-flux": Case(
        "kohya",
        100,
        {"moments": (32, 128, 128), "text/clip": (40, 768), "text_pooled/clip": (768,)}
        | {"text/t5": (512, 4096), "text_mask/t5": (512,)},
    ),
    "musubi-qwen-image": Case(
        "musubi", 1000, {"moments": (32, 128, 128), "text/qwen": (60, 3584)}, "AutoencoderKLWan"
    ),
    "vavae-256": Case(
        "lightningdit", 12_000, {"moments": (64, 16, 16), "moments_flip": (64, 16, 16)}
    ),
}


def write_store(folder: Path, preset: str, count: int) -> Path:
    """Write a source and its store, as a run of the preset would."""
    recipe = la.Recipe(preset=preset, source=folder / "images", store=folder / "store.zarr")
    ledger, shards = Ledger(recipe.store), []
    ledger.create()
    random = np.random.default_rng(0)
    columns = [describe(name, recipe) for name in CASES[preset].shapes]
    for start in range(0, count, SHARD_SIZE):
        name, numbers = f"{len(shards):05d}", range(start, min(start + SHARD_SIZE, count))
        table = ledger.tables(name).commit(write_source(folder / "images", numbers, recipe))
        ledger.extend_plan(
            len(shards) + 1, {name: PlannedShard(kind="files", files=table.record.keys)}
        )
        for column in columns:
            writer = ColumnWriter(ledger, column, name)
            row = random.standard_normal(CASES[preset].shapes[column.name]).astype(column.dtype)
            for _ in numbers:
                writer.append(row[None], None)
            if column.is_of_captions:
                writer.append_extra(row)
            writer.commit(table, {})
        contents = {
            "content": table.record.content,
            "caption_content": table.record.caption_content,
        }
        receipts = dict.fromkeys(CASES[preset].shapes, 1)
        shards.append(
            PublishedShard(
                name=name, rows=len(numbers), rejected=0, table=1, receipts=receipts, **contents
            )
        )
    channels = columns[0].conventions["latent_channels"]
    stats = {"latents": Sums.of(ChannelStats(1, np.zeros(channels), np.ones(channels)))}
    ledger.snapshots.commit(
        Snapshot(
            recipe=recipe.recorded(), classes=[], columns=columns, shards=shards, statistics=stats
        )
    )
    return Path(recipe.store)


def write_source(folder: Path, numbers: range, recipe: la.Recipe) -> SampleTable:
    """Write the images, which can be tiny since no export decodes them, and their captions."""
    Image.new("RGB", (8, 8)).save(image := io.BytesIO(), "JPEG")
    keys = [f"1_dog/{number:06d}.jpg" for number in numbers]
    captions = [f"a photo of dog number {number}" for number in numbers] if recipe.text else []
    (folder / "1_dog").mkdir(parents=True, exist_ok=True)
    for key in keys:
        (folder / key).write_bytes(image.getvalue())
    for key, caption in zip(keys, captions, strict=False):
        (folder / key).with_suffix(".txt").write_text(caption)
    return SampleTable(
        keys=keys,
        labels=[0] * len(keys),
        hashes=[digest_bytes(image.getvalue())] * len(keys),
        file_stamps=[stamps.stamp_sample(stamps.file_status(f"{folder}/{key}")) for key in keys],
        captions=captions,
        frames=[[2000, 2000, 1024, 1024, 0, 0, 0]] * len(keys) if recipe.image.has_buckets else [],
        rejects={},
        stamp="",
        decode="",
        decoders="",
    )


def describe(name: str, recipe: la.Recipe) -> Column:
    case, (kind, _, encoder) = CASES[recipe.preset], name.partition("/")
    shape, dimensions = case.shapes[name], ["channel", "height", "width"]
    conventions: dict[str, Any] = recipe.image.model_dump() | {"model": recipe.vae.model}
    conventions |= {"step": 64, "min_side": 256, "buckets": "list", "pixel_range": [-1, 1]}
    conventions |= {"latent_channels": shape[0] // 2, "downsampling": 8, "scaling_factor": 1.0}
    conventions |= {"latents_mean": [0.1] * (shape[0] // 2), "latents_std": [2] * (shape[0] // 2)}
    if encoder:
        entry = next(entry for entry in recipe.text if entry.name == encoder)
        family = {"t5": "t5", "qwen": "decoder"}.get(encoder, "clip")
        conventions = entry.model_dump() | {"family": family}
        dimensions = ["position", "channel"][: len(shape)]
    return Column(
        name=name,
        fingerprint="0" * 32,
        settings={"model": {"class": case.vae_class}},
        conventions=conventions,
        dtype="uint8" if kind == "text_mask" else recipe.storage,
        dimensions=dimensions,
        sequence_axis=0 if kind in ("text", "text_mask") else None,
        statistics=name,
    )


def write_plainly(sizes: dict[Path, int | None], out: Path) -> tuple[float, float]:
    """Return the seconds until all is written, and until it is synced. A link has no size."""
    buffer = memoryview(os.urandom(2**24))
    started = time.perf_counter()
    for folder in {name.parent for name in sizes}:
        (out / folder).mkdir(parents=True, exist_ok=True)
    for name, size in sizes.items():
        if size is None:
            (out / name).symlink_to("elsewhere")
            continue
        with (out / name).open("wb") as file:
            for start in range(0, size, len(buffer)):
                file.write(buffer[: size - start])
    written = time.perf_counter()

    def sync(name: Path) -> None:
        with (out / name).open("rb") as file:
            os.fsync(file.fileno())

    with ThreadPoolExecutor(SYNCING_THREADS) as threads:
        list(threads.map(sync, (name for name, size in sizes.items() if size is not None)))
    return written - started, time.perf_counter() - started


def export_here(store: str, format: str, out: str) -> None:
    """Print an export's seconds without the imports, and this process's peak memory in bytes."""
    if format == "lightningdit":
        import torch  # noqa: F401
    export = la.export
    logging.disable()
    started = time.perf_counter()
    export(store, format, out, progress=False)
    seconds = time.perf_counter() - started
    peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    print(json.dumps([seconds, int(peak) * 1024]))


def export_apart(store: Path, format: str, out: Path) -> list[float]:
    command = [sys.executable, __file__, "--child", store, format, out]
    return json.loads(subprocess.check_output(command))


def clear(folder: Path) -> None:
    shutil.rmtree(folder)
    os.sync()


def measure(folder: Path, preset: str) -> str:
    case, out = CASES[preset], folder / "out"
    _, small_peak = export_apart(
        write_store(folder / "small", preset, case.rows // 4), case.format, out
    )
    store = write_store(folder / "large", preset, case.rows)
    store_bytes = sum(path.stat().st_size for path in store.rglob("*"))
    clear(out)
    export_apart(store, case.format, out)  # This export brings the store into the page cache.
    runs = []
    for _ in range(REPEATS):
        clear(out)
        seconds, peak = export_apart(store, case.format, out)
        sizes = {
            path.relative_to(out): None if path.is_symlink() else path.stat().st_size
            for path in out.rglob("*")
            if path.is_file()
        }
        clear(out)
        runs.append((seconds, *write_plainly(sizes, out), peak))
    seconds, unsynced, synced, peak = map(statistics.median, zip(*runs, strict=True))
    megabytes = sum(filter(None, sizes.values())) / 1e6
    return (
        f"| `{case.format}`, `{preset}` | {megabytes / seconds:.0f} MB/s "
        f"| {megabytes / synced:.0f} MB/s | {synced / seconds:.2f} "
        f"| {megabytes / unsynced:.0f} MB/s | {unsynced / seconds:.2f} "
        f"| {store_bytes / 1e6:.0f} MB | {peak / 1e6:.0f} MB | {small_peak / 1e6:.0f} MB |"
    )


def main(place: str | None = None) -> None:
    print(
        "| export | rate, synced | plain writes, synced | ratio | plain writes, unsynced | ratio "
        "| store | peak memory | at a quarter of the rows |\n|" + "---|" * 9
    )
    for preset in CASES:
        with tempfile.TemporaryDirectory(dir=place) as folder:
            print(measure(Path(folder), preset), flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        export_here(*sys.argv[2:])
    else:
        main(*sys.argv[1:])
