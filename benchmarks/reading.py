"""This benchmark measures the rows a second from our store, and from other caches of the same rows.

python benchmarks/reading.py [moments|features]

It needs 25 GB of disk and the `benchmarks` extra, which docs/development.md says how to install.
Each measurement runs in a new process, so that none inherits another's heap or mapped files.
"""

import gc
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import chain, islice, product, repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from rivals import RIVALS, RandomAccess
from synthetic import write_store
from torch.utils.data import DataLoader, default_collate

from latent_assets import LatentDataset, ResumableSampler, open_store

OURS = "latent-assets"
BATCH = 64
REPEATS = 3
SECONDS = 1.5
"""A measurement ends after this time. With a cold cache, it ends after one epoch at the latest."""
WARM_UP_BATCHES = 10
WORKERS = 2
OUR_NAMES = {"moments": "moments", "features": "features/dinov2-vit-b"}
SHAPES = {"moments": (8, 32, 32), "features": (256, 768)}


class Workload(NamedTuple):
    names: list[str]
    """A training batch has these columns. A bare read takes only the last."""
    count: int


WORKLOADS = {
    "16 kB moments": Workload(["moments"], 65_536),
    "393 kB features": Workload(["moments", "features"], 6144),
}


class Case(NamedTuple):
    is_cold: bool = False
    workers: int | None = None
    """None means bare reads, without a DataLoader."""
    on_one_core: bool = False
    """One core is fairer to the rivals, since only we and zarr-python read with several threads."""


CASES = {
    "read, warm": Case(),
    "on one core": Case(on_one_core=True),
    "batches, warm, no workers": Case(workers=0),
    f"batches, warm, {WORKERS} workers": Case(workers=WORKERS),
    "read, cold": Case(is_cold=True),
    f"batches, cold, {WORKERS} workers": Case(is_cold=True, workers=WORKERS),
}


def folder_of(root: Path, name: str) -> Path:
    return root / str([OURS, *RIVALS].index(name))


def write_all(root: Path, workload: Workload) -> None:
    random = np.random.default_rng(0)
    columns = {
        name: random.standard_normal((workload.count, *SHAPES[name]), np.float32).astype("f2")
        for name in workload.names
    }
    write_store(folder_of(root, OURS), {OUR_NAMES[name]: rows for name, rows in columns.items()})
    for name, rival in RIVALS.items():
        folder_of(root, name).mkdir()
        rival(folder_of(root, name), *workload).write(columns)
    os.sync()


def set_cache(folder: Path, is_cold: bool) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb", buffering=0) as file:
            if is_cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            else:
                while file.read(2**20):
                    pass


def bare_reads(name: str, folder: Path, workload: Workload, epochs: int) -> Iterator[np.ndarray]:
    column, random = workload.names[-1], np.random.default_rng()
    store = open_store(folder) if name == OURS else None
    rival = None if store else RIVALS[name](folder, [column], workload.count)
    dataset = rival and rival.dataset()
    for _ in range(epochs):
        order = random.permutation(workload.count).reshape(-1, BATCH).tolist()
        if store:
            yield from (store.read(OUR_NAMES[column], rows) for rows in order)
        elif isinstance(rival, RandomAccess):
            yield from (rival.read_batch(column, rows) for rows in order)
        else:
            stream = (sample[column] for sample in dataset)
            yield from (np.stack(list(islice(stream, BATCH))) for _ in order)


def collate_with_noise(samples: list[dict[str, np.ndarray]]) -> dict[str, object]:
    """Draw a rival's latents for the whole batch, so a sample's noise depends on its batch."""
    moments = torch.from_numpy(np.stack([sample["moments"] for sample in samples])).float()
    mean, log_variance = moments.chunk(2, 1)
    std = log_variance.clamp_(-30, 20).mul_(0.5).exp_()
    latents = torch.randn(mean.shape).mul_(std).add_(mean).mul_(0.18215)
    others = [{name: row for name, row in s.items() if name == "features"} for s in samples]
    return {"latents": latents, "features": default_collate(others)}


def training_batches(
    name: str, folder: Path, workload: Workload, epochs: int, workers: int
) -> Iterator[torch.Tensor]:
    if name == OURS:
        dataset = LatentDataset(folder)
        options = {"batch_sampler": ResumableSampler(dataset, BATCH)}
    else:
        dataset = RIVALS[name](folder, *workload).dataset()
        shuffle = isinstance(dataset, RandomAccess) or None
        options = {"batch_size": BATCH, "shuffle": shuffle, "collate_fn": collate_with_noise}
    if workers:
        options |= {"multiprocessing_context": "fork", "persistent_workers": True}
    loader, pinned = DataLoader(dataset, num_workers=workers, **options), {}
    for batch in chain.from_iterable(repeat(loader, epochs)):
        # Every byte is copied out, as it would be on its way to a GPU.
        for tensor in [batch["latents"], *batch["features"].values()]:
            if tensor.shape not in pinned:
                pinned[tensor.shape] = torch.empty_like(tensor)
            pinned[tensor.shape].copy_(tensor)
        yield batch["latents"]


def rows_per_second(name: str, folder: Path, workload: Workload, case: Case) -> float:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if case.on_one_core:
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    gc.freeze()
    set_cache(folder, case.is_cold)
    arguments = name, folder, workload, 1 if case.is_cold else 1000
    batches = (
        bare_reads(*arguments)
        if case.workers is None
        else training_batches(*arguments, case.workers)
    )
    deque(islice(batches, WARM_UP_BATCHES), maxlen=0)
    rows, started, ended = 0, time.perf_counter(), 0.0
    for batch in batches:
        rows, ended = rows + len(batch), time.perf_counter()
        if ended - started > SECONDS:
            break
    return rows / (ended - started)


def compare(title: str, workload: Workload) -> None:
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["rivals", "latent_assets.training"])
    rates = {name: {case: [] for case in CASES} for name in [OURS, *RIVALS]}
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, processes, max_tasks_per_child=1) as pool,
    ):
        pool.submit(write_all, Path(folder), workload).result()
        for _, name, (case_name, case) in product(range(REPEATS), rates, CASES.items()):
            arguments = name, folder_of(Path(folder), name), workload, case
            rates[name][case_name].append(pool.submit(rows_per_second, *arguments).result())

    medians = {name: [*map(statistics.median, found.values())] for name, found in rates.items()}
    baseline = medians[next(iter(RIVALS))]
    print(f"\n| {title} | {' | '.join(CASES)} |\n{'|---' * (len(CASES) + 1)}|")
    for name, found in medians.items():
        cells = (
            f"{rate:,.0f} ({rate / base:.1f}x)" for rate, base in zip(found, baseline, strict=True)
        )
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    for title, workload in WORKLOADS.items():
        if workload.names[-1] in (sys.argv[1:] or SHAPES):
            compare(title, workload)
