"""This module measures how far a call has come, and tells a progress bar or the caller."""

import math
import threading
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple, Self

import rich.progress

from latent_assets.api.host import stderr
from latent_assets.errors import RecipeError
from latent_assets.pipeline import Observer
from latent_assets.pipeline.timings import describe_progress
from latent_assets.recipe import Recipe

_SECONDS_BETWEEN_LOG_LINES = 30
_SECONDS_BETWEEN_CELL_UPDATES = 0.25
# A terminal can redraw only one bar, so a call in another thread prints lines as in a log file.
_terminal_in_use = threading.Lock()


class Progress(NamedTuple):
    """A function that is given as `progress=` receives these events, in the calling thread.

    Attributes:
        samples: How many samples this pass has finished. Each clip of a video is a sample, and
            `verify` counts each sample once for each column.
        fraction: The share of this pass that is done, from 0 to 1.
        seconds: How long this pass has taken so far.
        pass_number: Which pass over the data this is, from 1. A run needs more than one if it must
            first hash files that look changed, or try a shard again.

    Example:
        >>> la.run("recipe.yaml", progress=lambda event: print(f"{event.fraction:.0%}"))
    """

    samples: int
    fraction: float
    seconds: float
    pass_number: int


ProgressArgument = bool | Callable[[Progress], object]


class ProgressMeter(Observer):
    """A meter adds up the pipeline's steps into `Progress` events, for a bar or a user's function.

    The meter measures a pass in source bytes, as an archive's samples can be counted only at its
    end. The bar takes its word for a sample from the `recipe`, if there is one. Leaving a `with`
    block closes the bar.
    """

    def __init__(self, progress: ProgressArgument, recipe: Recipe | None = None) -> None:
        if progress and not (progress is True or callable(progress)):
            raise RecipeError(f"`progress` is {progress!r}, but must be True, False or a function.")
        self._bar = _Bar(recipe) if progress is True else None
        self._function = progress if callable(progress) else None
        self._passes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.close()

    def work_found(self, source_bytes: int) -> None:
        self._passes += 1
        self._total, self._done, self._samples = source_bytes, 0.0, 0
        self._began = time.monotonic()
        self._send(Progress(0, 0.0, 0.0, self._passes))

    def advanced(self, samples: int, source_bytes: float) -> None:
        self._samples += samples
        self._done += source_bytes
        # The steps are rounded shares of a shard, so their sum can just miss the total.
        fraction = min(round(self._done / self._total, 9), 1.0) if self._total else 1.0
        seconds = time.monotonic() - self._began
        self._send(Progress(self._samples, fraction, seconds, self._passes))

    def count(self, samples: int, total: int) -> None:
        """Add finished samples to a single pass whose `total` number of samples is known."""
        if not self._passes:
            self.work_found(total)
        self.advanced(samples, samples)

    def _send(self, event: Progress) -> None:
        if self._bar:
            self._bar.show(event)
        elif self._function:
            self._function(event)


class _Bar:
    """The bar is redrawn in a terminal or a notebook. A log file gets a line now and then."""

    def __init__(self, recipe: Recipe | None) -> None:
        self._recipe = recipe
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=30),
            rich.progress.TaskProgressColumn(),
            "{task.description},",
            rich.progress.TimeRemainingColumn(),
            "left",
            console=stderr,
            redirect_stdout=False,
            speed_estimate_period=120,
        )
        self._in_notebook = rich.get_console().is_jupyter
        self._cell_output: Any = None
        self._is_live = False
        self._drawn_at = 0.0

    def show(self, event: Progress) -> None:
        if event.pass_number > len(self._bar.tasks):
            self._begin_pass()
        text = describe_progress(event.samples, event.seconds, self._recipe)
        self._bar.update(self._bar.task_ids[-1], completed=event.fraction, description=text)
        wait = _SECONDS_BETWEEN_CELL_UPDATES if self._in_notebook else _SECONDS_BETWEEN_LOG_LINES
        if not self._is_live and event.seconds - self._drawn_at > wait:
            self._draw()
            self._drawn_at = event.seconds

    def close(self) -> None:
        if self._is_live:
            self._bar.stop()
            _terminal_in_use.release()
        elif self._bar.tasks:
            self._draw()

    def _begin_pass(self) -> None:
        self._bar.add_task("0 samples", total=1)
        self._drawn_at = -math.inf if self._in_notebook else 0.0
        if stderr.is_interactive and not self._in_notebook and _terminal_in_use.acquire(False):
            self._is_live = True
            self._bar.start()

    def _draw(self) -> None:
        if not self._in_notebook:
            stderr.print(self._bar)
        elif self._cell_output:
            self._cell_output.update(self._bar)
        else:
            # rich's own live display would need ipywidgets.
            self._cell_output = import_module("IPython.display").display(self._bar, display_id=True)
