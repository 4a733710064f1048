"""Where a run's time goes, and which setting would help."""

import threading
import time
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Literal, TypeVar, get_args

from latent_assets.cores import usable_cores
from latent_assets.recipe import Recipe

T = TypeVar("T")

Step = Literal["start_up", "read", "decode", "model", "write"]

_ANEW = "(other values, so it encodes anew)"


class Timings:
    """How long each step was busy. Work that workers share is divided by their number."""

    def __init__(self, reads_archives: bool = False) -> None:
        self._reads_archives = reads_archives
        self.seconds: dict[Step, float] = dict.fromkeys(get_args(Step), 0.0)
        self.workers = 0
        self.is_on_gpu = False
        self._adding = threading.Lock()

    def add(self, step: Step, seconds: float) -> None:
        with self._adding:
            self.seconds[step] += seconds

    def take_in(
        self, seconds: Mapping[Step, float], is_on_gpu: bool, workers: int, share: float = 1.0
    ) -> None:
        """What a device has spent. Those that work side by side each count by their share."""
        for step, spent in seconds.items():
            self.add(step, spent * share)
        self.is_on_gpu |= is_on_gpu
        self.workers = round(workers / share)

    @contextmanager
    def timing(self, step: Step) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.add(step, time.perf_counter() - started)

    def timing_each(self, step: Step, items: Iterable[T]) -> Generator[T, None, None]:
        """The same items. The time that it takes to make them is added."""
        started = time.perf_counter()
        for item in items:
            self.add(step, time.perf_counter() - started)
            yield item
            started = time.perf_counter()

    @property
    def bottleneck(self) -> Step | None:
        """None if nothing was written."""
        return max(self.seconds, key=self.seconds.__getitem__) if self.seconds["write"] else None

    def describe(self, recipe: Recipe) -> str | None:
        if not (step := self.bottleneck):
            return None
        spent = ", ".join(f"{_name(s)} {seconds:,.1f} s" for s, seconds in self.seconds.items())
        return f"Time: {spent}. Bottleneck: {_name(step)}. {self._advice(step, recipe)}"

    def _advice(self, step: Step, recipe: Recipe) -> str:
        if step == "start_up":
            return "Try `compile: auto`." if recipe.compile is True else "The run is just short."
        decodes_images = not (recipe.audio or recipe.cache_format)
        encodes_float32 = recipe.storage != "float16" and not recipe.cache_format
        has_float_features = any(feature.storage != "int8" for feature in recipe.features)
        remedies: dict[Step, dict[str, bool]] = {
            "read": {
                "a higher `num_workers`": True,
                "a faster disk for the source": True,
                "archives that are not compressed": self._reads_archives,
            },
            "decode": {
                "a higher `num_workers`": self.workers < usable_cores(),
                f"`image.crop: fast` {_ANEW}": decodes_images
                and recipe.image.crop not in ("fast", "bucket"),
                "more cores": True,
            },
            "model": {
                f"`precision: auto` {_ANEW}": self.is_on_gpu
                and recipe.precision in ("float32", "tf32"),
                "`compile: auto`": self.is_on_gpu and not recipe.compile,
                "`compile: false`": not self.is_on_gpu and recipe.compile is True,
                f"`precision: float32` {_ANEW}": not self.is_on_gpu and "16" in recipe.precision,
                "more GPUs" if self.is_on_gpu else "a GPU": True,
            },
            "write": {
                "`compression: none`": recipe.compression != "none",
                f"`storage: float16` {_ANEW}": encodes_float32,
                f"`storage: int8` for the features {_ANEW}": has_float_features,
                "a faster disk for the store": True,
            },
        }
        return f"Try {', or '.join(name for name, helps in remedies[step].items() if helps)}."


def _name(step: Step) -> str:
    return step.replace("_", "-")
