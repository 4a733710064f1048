"""Does memory grow with the shard or the dataset? Runs each layout at two sizes, ten times apart.

python benchmarks/scaling.py [IMAGES]
"""

import io
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

RECIPE = """
source: source
store: store.zarr
shard_size: {shard_size}
image: {{size: 64}}
vae: {{model: "builtin:tiny"}}
"""
LAYOUTS = {"folder, shards of 500": 500, "folder, one shard": 10**9, "one tar": 1}


def write_source(folder: Path, images: int, as_tar: bool) -> None:
    """Copies of one noisy JPEG of 60 kB, so that holding the files would show."""
    noise = np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(noise).save(buffer, "JPEG", quality=90)
    data = buffer.getvalue()
    folder.mkdir()
    if not as_tar:
        for number in range(images):
            (folder / f"{number}.jpg").write_bytes(data)
        return
    with tarfile.open(folder / "images.tar", "w") as archive:
        for number in range(images):
            member = tarfile.TarInfo(f"{number}.jpg")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def peak_megabytes(recipe: Path) -> float:
    """The largest resident memory of a run and its workers together, sampled every 0.1 s."""
    command = [Path(sys.executable).with_name("latent-assets"), "run", recipe]
    peak = 0
    with psutil.Popen(command, stderr=subprocess.DEVNULL) as run:
        while run.poll() is None:
            with suppress(psutil.NoSuchProcess):
                family = [run, *run.children(recursive=True)]
                peak = max(peak, sum(process.memory_info().rss for process in family))
            time.sleep(0.1)
    if run.returncode:
        raise subprocess.CalledProcessError(run.returncode, command)
    return peak / 1e6


def measure(layout: str, images: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        write_source(Path(folder, "source"), images, as_tar="tar" in layout)
        recipe = Path(folder, "recipe.yaml")
        recipe.write_text(RECIPE.format(shard_size=LAYOUTS[layout]))
        return peak_megabytes(recipe)


if __name__ == "__main__":
    few = int(sys.argv[1]) if len(sys.argv) > 1 else 2000
    print(f"| source | {few:,} images | {10 * few:,} images | ratio |\n|---|---|---|---|")
    for layout in LAYOUTS:
        small, large = measure(layout, few), measure(layout, 10 * few)
        print(f"| {layout} | {small:,.0f} MB | {large:,.0f} MB | {large / small:.2f} |", flush=True)
