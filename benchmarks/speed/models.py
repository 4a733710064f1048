"""This module times whole runs with a real model on the CPU, from JPEG files to stored values."""

import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import baselines
import engines
import numpy as np
import ours
import torch
from measuring import (
    CORES,
    Result,
    in_new_process,
    median_rate,
    print_table,
    rate_cells,
    take_turns,
)
from networks import Dinov2, Vae
from photos import write_jpegs
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

BATCH, LARGE_BATCH = 4, 16
TOLERANCE = 1e-4
CONTENDERS = {
    "loop": f"plain loop, batches of {BATCH}",
    "large-batches": f"plain loop, batches of {LARGE_BATCH}",
    "compile": "with `torch.compile`",
    "openvino": "under OpenVINO",
    "ray": "Ray Data",
    "daft": "Daft",
    "ours": "latent-assets",
}
"""Each contender has a name on the command line, and a title for its row."""
ENGINES = {"ray", "daft"}


class Options(NamedTuple):
    """The command line makes these choices."""

    contenders: list[str]
    rounds: int
    images: int | None
    """Each run times this many images after its warm-up. None leaves the choice to the model."""


class Workload(NamedTuple):
    """A model is warmed up on some images, and then timed on others."""

    title: str
    network: type[Vae | Dinov2]
    settings: dict[str, Any]
    warm_up: int
    images: int


def compare_vaes(options: Options, folder: Path) -> None:
    settings = {"vae": {"model": str(folder / "weights")}}
    _compare(Workload("SD VAE", Vae, settings, warm_up=8, images=16), options, folder)


def compare_encoders(options: Options, folder: Path) -> None:
    feature = {"name": "dinov2-vit-b", "weights": str(folder / "weights/model.safetensors")}
    settings = {"vae": {"model": "builtin:tiny"}, "features": [feature]}
    _compare(Workload("DINOv2-B", Dinov2, settings, warm_up=16, images=64), options, folder)


def _compare(workload: Workload, options: Options, folder: Path) -> None:
    # OpenVINO is compiled for one batch size, so the last batch has to be full.
    timed = BATCH * math.ceil((options.images or workload.images) / BATCH)
    if ENGINES.intersection(options.contenders):
        timed = max(timed, engines.FEWEST_BATCHES * BATCH - workload.warm_up)
    paths = write_jpegs(folder / "images", workload.warm_up + timed)
    workload.network.save_seeded(folder / "weights")
    load = partial(workload.network, folder / "weights")
    contenders = {
        name: contender
        for name, contender in _contenders(workload, load, paths).items()
        if name in options.contenders
    }
    if not contenders:
        raise SystemExit(f"None of the chosen contenders runs {workload.title}.")
    (exact, operations), _ = in_new_process(_exact_values_and_cost, load, paths[-ours.CHECKED :])
    results = take_turns(contenders, folder / "out", options.rounds)
    errors = {name: _worst_error(found, exact) for name, found in results.items()}
    _report(workload.title, results, errors, operations)
    if wrong := [name for name, error in errors.items() if not error <= TOLERANCE]:
        raise SystemExit(
            f"The values of {', '.join(wrong)} are more than {TOLERANCE:.0e} from the plain loop's."
        )


def _contenders(
    workload: Workload, load: engines.Load, paths: list[Path]
) -> dict[str, Callable[[Path], Result]]:
    def loop(runtime: Callable, batch_size: int = BATCH) -> Callable[[Path], Result]:
        return partial(baselines.loop, load, runtime, batch_size, paths, workload.warm_up)

    settings = workload.settings | {"source": str(paths[0].parent), "storage": "float32"}
    contenders = {
        "loop": loop(baselines.eager),
        "large-batches": loop(baselines.eager, LARGE_BATCH),
        "compile": loop(baselines.compiled),
        "openvino": loop(baselines.under_openvino),
        "ray": partial(engines.with_ray_data, load, BATCH, paths),
        "daft": partial(engines.with_daft, load, BATCH, paths),
        "ours": partial(ours.run, settings, workload.warm_up),
    }
    if workload.warm_up < LARGE_BATCH:  # The warm-up has to hold one whole batch.
        del contenders["large-batches"]
    return contenders


def _report(
    title: str, results: dict[str, list[Result]], errors: dict[str, float], operations: float
) -> None:
    """Print the table, in which speed and memory are given as ratios to the first row."""
    matrix_rate, _ = in_new_process(_matrix_rate)
    rates = {name: median_rate(found) for name, found in results.items()}
    peaks = {name: max(result.megabytes for result in found) for name, found in results.items()}
    first = next(iter(results))
    print_table(
        [title, "images a second", "ratio", "of the matrix rate", "peak memory", "error"],
        (
            [
                CONTENDERS[name],
                *rate_cells(found, results[first]),
                f"{rates[name] * operations / matrix_rate:.0%}",
                f"{peaks[name]:,.0f} MB ({peaks[name] / peaks[first]:.2f}x)",
                f"{errors[name]:.0e}",
            ]
            for name, found in results.items()
        ),
    )
    print(
        f"\nComputed directly, an image takes {operations / 1e9:,.0f} GFLOP. The matrix rate is "
        f"{matrix_rate / 1e9:,.0f} GFLOP/s ({CORES} cores, float32)."
    )
    if "ours" in rates and (peers := rates.keys() - {"ours"}):
        fastest = max(peers, key=rates.get)
        ratio = rates["ours"] / rates[fastest]
        print(f"latent-assets has {ratio:.2f}x the rate of the fastest peer ({fastest}).")
    for found in results.values():
        if found[-1].note:
            print(found[-1].note, flush=True)


def _exact_values_and_cost(load: Callable, paths: list[Path]) -> tuple[np.ndarray, float]:
    """Return the plain loop's values for these files, and the operations for one image."""
    network, pixels = load().eval().requires_grad_(False), torch.stack([*baselines.Crops(paths)])
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        values = network(pixels / 255)
    return values.numpy(), counter.get_total_flops() / len(paths)


def _worst_error(results: list[Result], exact: np.ndarray) -> float:
    """Return the largest relative error of any checked sample, or NaN if one of them has NaN."""
    errors = [
        np.linalg.norm(found - right) / np.linalg.norm(right)
        for result in results
        for found, right in zip(result.checked, exact, strict=True)
    ]
    return float(np.max(errors))


def _matrix_rate() -> float:
    """Return the best rate of many large products. oneDNN may be well ahead of MKL."""
    side = 2048
    matrix = torch.randn(side, side)
    packed = torch.ops.mkldnn._reorder_linear_weight(matrix, side)
    products = [
        partial(torch.matmul, matrix, matrix),
        partial(torch.ops.mkldnn._linear_pointwise, matrix, packed, None, "none", [], ""),
    ]
    best = float("inf")
    for product in products * 30:
        started = time.perf_counter()
        product()
        best = min(best, time.perf_counter() - started)
    return 2 * side**3 / best
