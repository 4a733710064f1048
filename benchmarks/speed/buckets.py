"""Does encoding in buckets keep up with encoding squares? It compares pixels, as areas differ."""

import math
import time
from functools import partial
from pathlib import Path

import photos
from measuring import Result, print_table, rate_cells, take_turns
from networks import Vae
from ours import ONE_DEVICE

from latent_assets import open_store
from latent_assets.pipeline import STAGES, Observer, encode_shards, prepare_run, publish
from latent_assets.recipe import load_recipe

MIXED = photos.Kind(
    [(500, 375), (375, 500), (500, 333), (333, 500), (400, 400), (640, 360), (300, 600)],
    90,
    "4:2:0",
)


class _Start(Observer):
    """The clock starts once the first batch, on which the model's form is chosen, is written."""

    def __init__(self) -> None:
        self.time, self.samples = 0.0, 0

    def advanced(self, samples: int, source_bytes: float) -> None:
        if not self.time:
            self.time, self.samples = time.perf_counter(), samples


def compare_buckets(folder: Path) -> None:
    Vae.save_seeded(folder / "vae")
    for title, model, count in [
        ("SD VAE", str(folder / "vae"), 64),
        ("`builtin:tiny`", "builtin:tiny", 1024),
    ]:
        (source := folder / f"images-{count}").mkdir()
        for number, data in enumerate(photos.jpegs(MIXED, count)):
            (source / f"{number:06d}.jpg").write_bytes(data)
        settings = {"source": str(source), "vae": {"model": model}, "devices": ONE_DEVICE}
        # A GPU's own batch could hold all the images, and leave none to be timed.
        settings["batch_size"] = 8
        contenders = {
            f"`crop: {crop}`": partial(_megapixels_a_second, settings | {"image": {"crop": crop}})
            for crop in ("adm", "bucket")
        }
        results = take_turns(contenders, folder / "out")
        rows = (
            [name, *rate_cells(found, results["`crop: adm`"])] for name, found in results.items()
        )
        print_table([f"{title}, {count:,} images", "megapixels a second", "ratio"], rows)


def _megapixels_a_second(settings: dict, out: Path) -> Result:
    prepared, start = (
        prepare_run(load_recipe(None, settings | {"store": str(out / "store")})),
        _Start(),
    )
    list(encode_shards(prepared, prepared.shards, STAGES, start))
    publish(prepared)
    seconds, store = time.perf_counter() - start.time, open_store(out / "store")
    latents = sum(math.prod(store.stored_shape("moments", row)[1:]) for row in range(len(store)))
    pixels = latents * store.column("moments").conventions["downsampling"] ** 2
    return Result(pixels * (1 - start.samples / len(store)) / seconds / 1e6)
