"""This module times the work around the models: the whole pipeline, the crops, and the writer."""

import math
import multiprocessing
import os
import re
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import host
import numpy as np
import ours
import photos
import torch
from baselines import SIZE, crop_of
from host import TOKENS
from measuring import (
    CORES,
    Result,
    SteadyClock,
    in_new_process,
    print_table,
    rate_cells,
    take_turns,
)
from synthetic import column_for, table_for

from latent_assets.media import INPUT, ImageLoader
from latent_assets.models.device import find_device
from latent_assets.models.storing import summarize
from latent_assets.recipe import ImageSettings
from latent_assets.statistics import ChannelStats
from latent_assets.store import ColumnWriter, Ledger

ROUNDS = 5
IMAGES_PER_CORE, WARM_UP_PER_CORE = 2048, 128
CROP_ROUNDS = 25
THREAD_ROUNDS, THREAD_IMAGES = 3, min(IMAGES_PER_CORE * CORES, 16384)
WRITTEN_ROWS, WRITTEN_BATCH = 4096, 16
THREADS = {
    "the main thread": "main",
    "the thread that reads shards": "read_shards",
    "the busiest that feeds or drains the model": "(?!main|read_shards|decoding|writing)",
    "the busiest that tends a decoder": "decoding",
    "the busiest that writes": "writing",
}


def compare_pipelines(folder: Path) -> None:
    paths = photos.write_jpegs(folder / "images", IMAGES_PER_CORE * CORES)
    settings = {"source": str(folder / "images"), "vae": {"model": "builtin:tiny"}}
    run = partial(ours.run, model_is_free=True)
    fast = settings | {"image": {"crop": "fast"}}
    contenders = {
        "Pillow alone: decode and crop": partial(_bare_pillow, paths),
        "latent-assets, files to store": partial(run, settings, WARM_UP_PER_CORE * CORES),
        "with `crop: fast`": partial(run, fast, WARM_UP_PER_CORE * CORES),
    }
    _print_rates("with a model that costs nothing", "images", contenders, folder)
    compare_threads(folder)


def _bare_pillow(paths: list[Path], _: Path) -> Result:
    clock = SteadyClock(WARM_UP_PER_CORE * CORES)
    with multiprocessing.get_context("fork").Pool(CORES) as pool:
        for count in pool.imap_unordered(_crop_and_drop, paths, chunksize=16):
            clock.count(count)
        return Result(clock.rate())


def _crop_and_drop(path: Path) -> int:
    crop_of(path)
    return 1


def compare_threads(folder: Path) -> None:
    """No thread may need more than a tenth of Pillow's CPU seconds, or cores would go unused."""
    source, warm_up, out = folder / "measured", folder / "warm-up", folder / "out"
    paths = photos.write_jpegs(source, THREAD_IMAGES)
    photos.write_jpegs(warm_up, host.BATCH)
    runs, pillow = {"float16": [], "float32": []}, []
    for _ in range(THREAD_ROUNDS):
        with multiprocessing.get_context("fork").Pool(CORES) as pool:
            pillow.append(sum(pool.imap_unordered(_cpu_seconds_to_crop, paths, chunksize=16)))
        for storage, found in runs.items():
            found.append(in_new_process(host.run, source, warm_up, storage, out)[0])
            shutil.rmtree(out)

    def row(title: str, seconds_of: Callable[[host.Spent], float]) -> list[str]:
        medians = (median(map(seconds_of, found)) for found in runs.values())
        return [title, *(f"{s:.2f} s, {s / median(pillow):.3f}x" for s in medians)]

    rows = [row("Pillow alone: decode and crop", lambda _: median(pillow))]
    rows += [row(title, partial(_busiest, pattern)) for title, pattern in THREADS.items()]
    rows.append(row("all threads together", lambda spent: spent.by_process))
    rates = (len(paths) / median(spent.elapsed for spent in found) for found in runs.values())
    rows.append(["images a second, with start-up", *(f"{rate:,.0f}" for rate in rates)])
    device = "a GPU" if host.HAS_GPU else "a stand-in for a GPU"
    print_table([f"CPU seconds for {len(paths):,} images, on {device}", *runs], rows)


def _cpu_seconds_to_crop(path: Path) -> float:
    started = time.thread_time()
    crop_of(path)
    return time.thread_time() - started


def _busiest(pattern: str, spent: host.Spent) -> float:
    return max(seconds for name, seconds in spent.by_thread.items() if re.match(pattern, name))


def compare_crops(_: Path) -> None:
    loaders = {crop: ImageLoader(ImageSettings(size=SIZE, crop=crop)) for crop in ("adm", "fast")}
    bicubic = ImageLoader(ImageSettings(size=SIZE, crop="bicubic"))
    rows = []
    for title, (kind, count) in {
        "ImageNet's sizes, quality 96, 4:4:4": (photos.IMAGENET, 32),
        "the same at quality 90, 4:2:0": (photos.WEB, 32),
        "odd sizes of 1 to 4 megapixels, quality 90, 4:2:0": (photos.ODD, 8),
        "12 megapixels, quality 92, 4:2:0": (photos.PHONE, 4),
    }.items():
        files, results = list(photos.jpegs(kind, count)), {crop: [] for crop in loaders}
        for crop in [*loaders] * CROP_ROUNDS:
            started = time.perf_counter()
            crops = [loaders[crop].load(data).arrays[INPUT] for data in files]
            results[crop].append(Result(count / (time.perf_counter() - started)))
        gaps = np.array(crops, float) - [bicubic.load(data).arrays[INPUT] for data in files]
        psnr = 10 * math.log10(255**2 / np.mean(gaps**2))
        rows.append(
            [
                f"{title}, {sum(map(len, files)) / count / 1e3:,.0f} kB",
                rate_cells(results["adm"], results["adm"])[0],
                *rate_cells(results["fast"], results["adm"]),
                f"{psnr:.0f} dB, {np.abs(gaps).max():.0f} at most",
            ]
        )
    print_table(["JPEGs", "`adm`", "`fast`", "ratio", "`fast` against `bicubic`"], rows)


def compare_writers(folder: Path) -> None:
    contenders = {
        "plain writes, then `fsync`": partial(_plain_writes, True),
        "plain writes, left in the page cache": partial(_plain_writes, False),
        "latent-assets, committed": _our_writes,
    }
    _print_rates("393 kB features", "rows", contenders, folder)


def _plain_writes(syncs: bool, out: Path) -> Result:
    batch, started = _features().numpy(), time.perf_counter()
    with (out / "rows").open("wb") as file:
        for _ in range(WRITTEN_ROWS // WRITTEN_BATCH):
            file.write(batch)
        if syncs:
            os.fsync(file.fileno())
    return Result(WRITTEN_ROWS / (time.perf_counter() - started))


def _our_writes(out: Path) -> Result:
    device, ledger = find_device(), Ledger(out / "store.zarr")
    ledger.create()
    column, table = column_for("features/vit", _features().numpy()), table_for(range(WRITTEN_ROWS))
    batch, started = _features().to(device.torch_device), time.perf_counter()
    writer = ColumnWriter(ledger, column, "00000")
    for _ in range(WRITTEN_ROWS // WRITTEN_BATCH):
        count, *summary = summarize(batch, TOKENS)
        values, mean, deviations, _ = device.download(batch, *summary)()
        writer.append(values, ChannelStats(count, mean, deviations))
    writer.commit(ledger.tables("00000").commit(table), {})
    return Result(WRITTEN_ROWS / (time.perf_counter() - started))


def _features() -> torch.Tensor:
    return torch.randn(WRITTEN_BATCH, *TOKENS.shape).half()


def _print_rates(title: str, unit: str, contenders: dict, folder: Path) -> None:
    results = take_turns(contenders, folder / "out", ROUNDS)
    first = next(iter(results.values()))
    rows = ([name, *rate_cells(found, first)] for name, found in results.items())
    print_table([title, f"{unit} a second", "ratio"], rows)
