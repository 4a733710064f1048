"""This module reads from NVML how busy the GPU is."""

import threading
import time
from contextlib import suppress
from statistics import mean

import torch

_SECONDS_BETWEEN_READINGS = 0.05


class Utilization:
    """A thread reads NVML at even intervals, so that idle times count as much as busy ones."""

    def __init__(self) -> None:
        self._readings: list[tuple[float, int]] = []
        if torch.cuda.is_available():
            threading.Thread(target=self._read, daemon=True).start()

    def percent(self, since: float, until: float) -> float | None:
        """The times are those of `time.perf_counter`. Without a reading, the result is None."""
        percents = [percent for at, percent in self._readings if since <= at <= until]
        return mean(percents) if percents else None

    def _read(self) -> None:
        with suppress(ModuleNotFoundError):  # torch needs nvidia-ml-py for this.
            while True:
                self._readings.append((time.perf_counter(), torch.cuda.utilization()))
                time.sleep(_SECONDS_BETWEEN_READINGS)
