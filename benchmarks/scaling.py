"""This script runs each layout at two sizes, ten times apart, and then with nothing to do.

python benchmarks/scaling.py [IMAGES]
"""

import io
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from PIL import Image

RECIPE = """
source: source
store: store.zarr
image: {size: 32}
vae: {model: "builtin:tiny"}
"""
START_UP_IMAGES = 10
IMAGES_PER_CLASS = 1000
REPEATS = 5
SHORT_REPEATS = 3


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def lay_out(folder: Path, images: int, as_tar: bool) -> Path:
    """Write noisy JPEGs of 9 kB, so that holding the files would show. Return the recipe."""
    noise = np.random.default_rng(0).integers(0, 256, (96, 96, 3), np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(noise).save(buffer, "JPEG", quality=90)
    # Decoders ignore what follows the image, and it gives each file a hash of its own.
    files = ((f"n{n:08d}.jpg", buffer.getvalue() + b"%d" % n) for n in range(images))
    source = folder / "source"
    source.mkdir(parents=True)
    if as_tar:
        with tarfile.open(source / "images.tar", "w") as archive:
            for name, data in files:
                member = tarfile.TarInfo(name)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    else:
        for number, (name, data) in enumerate(files):
            path = source / f"class-{number // IMAGES_PER_CLASS}" / name
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(data)
    (folder / "recipe.yaml").write_text(RECIPE)
    return folder / "recipe.yaml"


def command(recipe: Path) -> list[Path | str]:
    return [Path(sys.executable).with_name("latent-assets"), "run", recipe]


def first_run(recipe: Path) -> Cost:
    """The memory is the largest of the run and its workers together, sampled every 0.1 s."""
    shutil.rmtree(recipe.with_name("store.zarr"), ignore_errors=True)
    peak, started = 0, time.perf_counter()
    with psutil.Popen(command(recipe), stderr=subprocess.DEVNULL) as run:
        while run.poll() is None:
            with suppress(psutil.NoSuchProcess):
                family = [run, *run.children(recursive=True)]
                peak = max(peak, sum(process.memory_info().rss for process in family))
            time.sleep(0.1)
    if run.returncode:
        raise subprocess.CalledProcessError(run.returncode, command(recipe))
    return Cost(time.perf_counter() - started, peak / 1e6)


def idle_run(recipe: Path) -> float:
    started = time.perf_counter()
    subprocess.run(command(recipe), stderr=subprocess.DEVNULL, check=True)
    return time.perf_counter() - started


def bare_walk(source: Path) -> float:
    started = time.perf_counter()
    for folder, _, names in os.walk(source):
        for name in names:
            os.stat(f"{folder}/{name}")
    return time.perf_counter() - started


def compare_sizes(folder: Path, few: int, as_tar: bool) -> list[Path]:
    """Print a row of the table. Return the recipes, from that of start-up to the largest."""
    sizes = START_UP_IMAGES, few, 10 * few
    recipes = [lay_out(folder / str(images), images, as_tar) for images in sizes]
    os.sync()  # The runs must not wait for the sources to reach the disk.
    # Start-up is as long as the smaller run's work, so noise in either would swing the ratio.
    rounds = [[first_run(recipe) for recipe in recipes[:2]] for _ in range(SHORT_REPEATS)]
    start_up, small = (sorted(costs)[SHORT_REPEATS // 2] for costs in zip(*rounds, strict=True))
    large = first_run(recipes[2])
    each_small = 1e3 * (small.seconds - start_up.seconds) / few
    each_large = 1e3 * (large.seconds - start_up.seconds) / (10 * few)
    files = sum(path.is_file() for path in recipes[-1].with_name("store.zarr").rglob("*"))
    print(
        f"| {'one tar' if as_tar else 'class folders'} "
        f"| {each_small:.2f}, {each_large:.2f} ms | {each_large / each_small:.2f} "
        f"| {small.megabytes:,.0f}, {large.megabytes:,.0f} MB "
        f"| {large.megabytes / small.megabytes:.2f} | {files:,} |",
        flush=True,
    )
    return recipes


def compare_idle(start_up: Path, large: Path) -> None:
    rounds = [
        (idle_run(large), idle_run(start_up), bare_walk(large.with_name("source")))
        for _ in range(REPEATS)
    ]
    idle, fixed, walk = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"\nWith nothing to do: {idle:.2f} s, of which start-up is {fixed:.2f} s. "
        f"A bare walk takes {walk:.2f} s. Ratio: {(idle - fixed) / walk:.2f}"
    )


if __name__ == "__main__":
    few = int(sys.argv[1]) if len(sys.argv) > 1 else 20_000
    print(f"At {few:,} and {10 * few:,} images:\n")
    print("| source | time per image | ratio | peak memory | ratio | files in the larger store |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        compare_sizes(Path(folder), few, as_tar=True)
    with tempfile.TemporaryDirectory() as folder:
        start_up, _, large = compare_sizes(Path(folder), few, as_tar=False)
        compare_idle(start_up, large)
