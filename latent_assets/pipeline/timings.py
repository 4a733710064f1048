"""This module records where a run's time goes, and says which setting would help."""

import threading
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Literal, TypeVar, get_args

from latent_assets.cores import usable_cores
from latent_assets.media import modality_of
from latent_assets.media.images.modality import Images
from latent_assets.recipe import Recipe

T = TypeVar("T")

Step = Literal["start_up", "read", "decode", "model", "write"]

_ANEW = "(other values, so it encodes anew)"


class Timings:
    """The timings say how long each step was busy. Parallel work is averaged over its workers."""

    def __init__(self, reads_archives: bool = False) -> None:
        self._reads_archives = reads_archives
        self.seconds: dict[Step, float] = dict.fromkeys(get_args(Step), 0.0)
        self.decode_workers = 0
        self.is_on_gpu = False
        self._adding = threading.Lock()

    def add(self, step: Step, seconds: float) -> None:
        with self._adding:
            self.seconds[step] += seconds

    @contextmanager
    def timing(self, step: Step) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.add(step, time.perf_counter() - started)

    def timing_each(self, step: Step, items: Iterable[T]) -> Generator[T, None, None]:
        """Yield the items, and add the time that it takes to make them."""
        started = time.perf_counter()
        for item in items:
            self.add(step, time.perf_counter() - started)
            yield item
            started = time.perf_counter()

    @property
    def bottleneck(self) -> Step | None:
        """Return the step that took longest, or None if nothing was written."""
        return max(self.seconds, key=self.seconds.__getitem__) if self.seconds["write"] else None

    def describe(self, recipe: Recipe) -> str | None:
        if not (step := self.bottleneck):
            return None
        spent = ", ".join(f"{name} {seconds:,.1f} s" for name, seconds in self.seconds.items())
        summary = f"Time: {spent}. Bottleneck: {step}.".replace("_", "-")
        return f"{summary} {self._advice(step, recipe)}"

    def _advice(self, step: Step, recipe: Recipe) -> str:
        if step == "start_up":
            return "Try `compile: auto`." if recipe.compile is True else "The run is just short."
        gpu, cropping = self.is_on_gpu, recipe.cropping
        has_slow_crop = cropping.crop != "fast" and not cropping.has_buckets
        crops_slowly = has_slow_crop and isinstance(modality_of(recipe), Images)
        encodes_float32 = recipe.storage != "float16" and not recipe.cache_format
        has_float_features = any(feature.storage != "int8" for feature in recipe.features)
        remedies: dict[Step, dict[str, bool]] = {
            "read": {
                "a higher `num_workers`": True,
                "a faster disk for the source": True,
                "archives that are not compressed": self._reads_archives,
            },
            "decode": {
                "a higher `num_workers`": self.decode_workers < usable_cores(),
                f"`image.crop: fast` {_ANEW}": crops_slowly,
                "more cores": True,
            },
            "model": {
                f"`precision: auto` {_ANEW}": gpu and recipe.precision in ("float32", "tf32"),
                "`compile: auto`": gpu and not recipe.compile,
                "`compile: false`": not gpu and recipe.compile is True,
                f"`precision: float32` {_ANEW}": not gpu and "16" in recipe.precision,
                "more GPUs" if gpu else "a GPU": True,
            },
            "write": {
                "`compression: none`": recipe.compression != "none",
                f"`storage: float16` {_ANEW}": encodes_float32,
                f"`storage: int8` for the features {_ANEW}": has_float_features,
                "a faster disk for the store": True,
            },
        }
        return f"Try {', or '.join(name for name, helps in remedies[step].items() if helps)}."


def describe_progress(samples: int, seconds: float, recipe: Recipe | None = None) -> str:
    """Return a text such as `25 samples, 12.5/s`. A recipe for video counts clips, not files."""
    noun = "clips" if recipe and recipe.video else "samples"
    one = modality_of(recipe).one_sample if recipe else "a sample"
    return f"{samples:,} {noun}, {describe_rate(samples, seconds, one)}"


def describe_rate(samples: float, seconds: float, one: str = "a sample") -> str:
    """Return a text such as `12.5/s`, or `25.0 s an image` below one sample a second."""
    if not (samples and seconds):
        return "no rate yet"
    return (
        f"{samples / seconds:,.1f}/s" if samples >= seconds else f"{seconds / samples:,.1f} s {one}"
    )
