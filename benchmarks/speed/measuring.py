"""This module runs contenders in turn, each in a new process, so that none inherits a heap."""

import math
import multiprocessing
import os
import shutil
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

ROUNDS = 3
CORES = len(os.sched_getaffinity(0))


class Result(NamedTuple):
    rate: float
    """The rate is in samples a second."""
    checked: Any = None
    """These values of a few samples are compared with float32."""
    note: str = ""
    megabytes: float = 0.0
    gpu_megabytes: float = 0.0
    busy_percent: float | None = None


class SteadyClock:
    """The clock starts once the first samples are done, which leaves out loading and compiling."""

    def __init__(self, warm_up: int) -> None:
        self._warm_up, self.timed = warm_up, 0
        self.started = 0.0

    def count(self, samples: int) -> None:
        if self._warm_up > 0:
            self._warm_up -= samples
            self.started = time.perf_counter()
        else:
            self.timed += samples

    def rate(self) -> float:
        return self.timed / (time.perf_counter() - self.started)


def peak_gpu_megabytes() -> float:
    return torch.cuda.max_memory_reserved() / 1e6 if torch.cuda.is_initialized() else 0.0


def in_new_process(
    function: Callable[..., Any], *arguments: Any, deadline: float = math.inf
) -> tuple[Any, float]:
    """Return the result, and the peak megabytes of all processes, shared pages counted once."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        call, peak = pool.submit(function, *arguments), 0
        while wait([call], timeout=1).not_done:
            if time.monotonic() > deadline:
                _kill_workers()
                raise TimeoutError("No time was left.")
            peak = max(peak, _bytes_of_descendants())
        return call.result(), peak / 1e6


def _bytes_of_descendants() -> int:
    total = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # A worker that has ended must not hide the others.
            total += process.memory_full_info().pss
    return total


def _kill_workers() -> None:
    """Kill the processes that multiprocessing has started here, and their own workers."""
    for child in multiprocessing.active_children():
        with suppress(psutil.Error):
            worker = psutil.Process(child.pid)
            for process in [worker, *worker.children(recursive=True)]:
                process.kill()


def take_turns(
    contenders: dict[str, Callable[[Path], Result]], out: Path, rounds: int = ROUNDS
) -> dict[str, list[Result]]:
    """Each contender is given an empty folder to write to."""
    results = {name: [] for name in contenders}
    for number in range(1, rounds + 1):
        for name, contender in contenders.items():
            out.mkdir()
            os.sync()
            started = time.perf_counter()
            result, megabytes = in_new_process(contender, out)
            print(
                f"In round {number} of {rounds}, {name} took {time.perf_counter() - started:.0f} s "
                f"in all, and its steady rate was {result.rate:,.3f} a second.",
                file=sys.stderr,
            )
            results[name].append(result._replace(megabytes=megabytes))
            shutil.rmtree(out)
    return results


def median_rate(results: list[Result]) -> float:
    return statistics.median(result.rate for result in results)


def rate_cells(results: list[Result], baseline: list[Result]) -> list[str]:
    """Show the median with the range, and the ratio of the medians."""
    rates, median = [result.rate for result in results], median_rate(results)
    style = ",.0f" if median >= 100 else "#.3g"
    spread = f"{min(rates):{style}} to {max(rates):{style}}"
    return [f"{median:{style}} ({spread})", f"{median / median_rate(baseline):.2f}x"]


def print_table(headings: list[str], rows: Iterable[list[str]]) -> None:
    print(f"\n| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
