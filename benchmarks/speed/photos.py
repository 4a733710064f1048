"""This module makes JPEGs of random views of the demo's photos, with a camera's grain."""

import io
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

import latent_assets.demo

ORIGINALS = sorted(Path(latent_assets.demo.__file__).with_name("photos").glob("*.jpg"))
DISTINCT = 64


class Kind(NamedTuple):
    sizes: list[tuple[int, int]]
    quality: int
    subsampling: str


IMAGENET = Kind([(500, 375), (500, 333), (375, 500), (333, 500)], 96, "4:4:4")
WEB = Kind(IMAGENET.sizes, 90, "4:2:0")
ODD = Kind([(1025, 1537), (1199, 899), (2057, 2057)], 90, "4:2:0")
LARGE = Kind([(2250, 1500), (1500, 2250)], 92, "4:2:0")
PHONE = Kind([(4000, 3000)], 92, "4:2:0")


def jpegs(kind: Kind, count: int) -> Iterator[bytes]:
    """Decoders ignore what follows the image, so a number there gives each a hash of its own."""
    with ThreadPoolExecutor() as pool:
        distinct = list(pool.map(partial(_jpeg, kind), range(min(count, DISTINCT))))
    return (distinct[number % DISTINCT] + b"%d" % number for number in range(count))


def write_jpegs(folder: Path, count: int, kind: Kind = IMAGENET) -> list[Path]:
    folder.mkdir(parents=True)
    paths = [folder / f"{number:06d}.jpg" for number in range(count)]
    for path, data in zip(paths, jpegs(kind, count), strict=True):
        path.write_bytes(data)
    return paths


def _jpeg(kind: Kind, seed: int) -> bytes:
    random = np.random.default_rng(seed)
    size = kind.sizes[random.integers(len(kind.sizes))]
    with Image.open(ORIGINALS[seed % len(ORIGINALS)]) as photo:
        left, top = random.uniform(0, 0.2, 2) * photo.size
        box = left, top, left + 0.8 * photo.width, top + 0.8 * photo.height
        view = np.asarray(photo.resize(size, Image.Resampling.BICUBIC, box))
    grainy = view + 2.4 * random.standard_normal(view.shape, np.float32)
    buffer = io.BytesIO()
    image = Image.fromarray(grainy.clip(0, 255).astype(np.uint8))
    image.save(buffer, "JPEG", quality=kind.quality, subsampling=kind.subsampling)
    return buffer.getvalue()
