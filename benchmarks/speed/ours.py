"""This module times our pipeline from files to a published store, as the assets call it."""

import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from measuring import Result, SteadyClock, peak_gpu_megabytes
from utilization import Utilization

from latent_assets import open_store
from latent_assets.models import Description
from latent_assets.models.contract import Network
from latent_assets.pipeline import Observer, encode_shards, prepare_run, publish
from latent_assets.recipe import load_recipe

CHECKED = 4
"""The last samples are compared with float32, since our own check has seen the first."""
ONE_DEVICE = "0" if torch.cuda.is_available() else "cpu"
_LARGEST_BATCH = 64


class _Counter(Observer):
    def __init__(self, clock: SteadyClock) -> None:
        self._clock = clock

    def advanced(self, samples: int, source_bytes: float) -> None:
        self._clock.count(samples)


@dataclass(frozen=True, eq=False)
class FreeModel:
    """This model gives the same moments for every batch."""

    description: Description

    def load(self) -> Network:
        moments = torch.randn(_LARGEST_BATCH, *self.description.shape)

        class Constant(torch.nn.Module):
            def forward(self, pixels: torch.Tensor) -> torch.Tensor:
                return self.moments[: len(pixels)]

        body = Constant()
        body.register_buffer("moments", moments)
        return Network(torch.nn.Identity(), body)


def run(settings: dict[str, Any], warm_up: int, out: Path, model_is_free: bool = False) -> Result:
    """Only the recipe's last column is timed, on one device as the baselines are."""
    settings = settings | {"devices": ONE_DEVICE}
    prepared = prepare_run(load_recipe(None, settings | {"store": str(out / "store.zarr")}))
    producer = prepared.producers[-1]
    if model_is_free:
        producer = replace(producer, model=FreeModel(producer.description))
    prepared, clock = replace(prepared, producers=[producer]), SteadyClock(warm_up)
    utilization = Utilization()
    reports = list(encode_shards(prepared, prepared.shards, [producer.stage], _Counter(clock)))
    publish(prepared)
    rate, busy = clock.rate(), utilization.percent(clock.started, time.perf_counter())
    store = open_store(prepared.ledger.path)
    form = reports[-1].usage[producer.column.name].forms[-1]._replace(model="The model ran")
    note = " ".join(
        filter(None, [f"{form.describe()}.", prepared.timings.describe(prepared.recipe)])
    )
    checked = store.read(producer.column.name, range(-CHECKED, 0))
    return Result(rate, checked, note, gpu_megabytes=peak_gpu_megabytes(), busy_percent=busy)
