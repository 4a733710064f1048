"""This module counts each thread's CPU seconds in the main process, when the model is free."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import ours
from synthetic import column_for

from latent_assets.models import Description, EncodedBatch, Usage
from latent_assets.models.device import CudaDevice, Device
from latent_assets.models.runner import Runner
from latent_assets.pipeline import encode_shards, prepare_run, publish
from latent_assets.pipeline.columns.model_pool import ModelPool
from latent_assets.recipe import load_recipe

TOKENS = Description({}, {"model": "free"}, ("token", "channel"), (256, 768))
BATCH = 64
HAS_GPU = ours.ONE_DEVICE != "cpu"


class Spent(NamedTuple):
    by_thread: Counter[str]
    """Threads that follow one another under one name count as one."""
    by_process: float
    elapsed: float


def run(source: Path, warm_up: Path, storage: str, out: Path) -> Spent:
    """Measure a whole run, from listing to publishing. One on `warm_up` makes the imports."""
    with nullcontext() if HAS_GPU else _stand_in_for_a_gpu(storage):
        _encode(warm_up, storage, out / "warm.zarr")
        started, before = time.perf_counter(), time.process_time()
        with _cpu_seconds_by_thread() as by_thread:
            _encode(source, storage, out / "store.zarr")
        return Spent(by_thread, time.process_time() - before, time.perf_counter() - started)


def _encode(source: Path, storage: str, store: Path) -> None:
    settings = {
        "source": str(source),
        "store": str(store),
        "vae": {"model": "builtin:tiny"},
        "storage": storage,
        "precision": "float32",
        "compile": False,
        "batch_size": BATCH,
        "devices": ours.ONE_DEVICE,
    }
    prepared = prepare_run(load_recipe(None, settings))
    column = column_for("features/vit", np.empty((0, *TOKENS.shape), storage))
    model = ours.FreeModel(TOKENS)
    producer = replace(prepared.producers[0], column=column, description=TOKENS, model=model)
    prepared = replace(prepared, producers=[producer])
    list(encode_shards(prepared, prepared.shards, [producer.stage]))
    assert publish(prepared).complete


@contextmanager
def _stand_in_for_a_gpu(storage: str) -> Iterator[None]:
    """A GPU scales the pixels, casts the rows and takes their statistics, so these are free too.

    What remains is the host's part of `CudaDevice`: a thread gathers each batch into one buffer.
    The time that torch takes to launch kernels is missing.
    """
    rows = np.random.default_rng(0).standard_normal((BATCH, *TOKENS.shape)).astype(storage)
    stats = TOKENS.statistics_of(rows)

    def start(_runner: Runner, _inputs: np.ndarray, keys: list[str]) -> object:
        return lambda: EncodedBatch(rows[: len(keys)], stats, Usage())

    with (
        mock.patch.object(ModelPool, "is_on_gpu", True),
        mock.patch.object(Device, "batches_ahead", CudaDevice.batches_ahead),
        mock.patch.object(Device, "upload", staticmethod(np.stack)),
        mock.patch.object(Runner, "start", start),
    ):
        yield


@contextmanager
def _cpu_seconds_by_thread() -> Iterator[Counter[str]]:
    """Count this thread and all that start and end in the context."""
    spent, run_thread, adding = Counter(), threading.Thread.run, threading.Lock()

    def run_and_count(thread: threading.Thread) -> None:
        try:
            run_thread(thread)
        finally:
            with adding:
                spent[thread.name] += time.thread_time()

    before = time.thread_time()
    with mock.patch.object(threading.Thread, "run", run_and_count):
        yield spent
    spent["main"] = time.thread_time() - before
