"""Whole runs with a real model, from JPEG files to stored values."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import baselines
import numpy as np
import ours
import torch
from measuring import CORES, in_new_process, median_rate, print_table, rate_cells, take_turns
from networks import Dinov2, Vae
from photos import write_jpegs
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

ON_GPU = baselines.DEVICE == "cuda"
TUNED_NAME = "compiled in float16" if ON_GPU else "under OpenVINO"
TUNED = baselines.compiled_in_float16 if ON_GPU else baselines.under_openvino
OURS = "latent-assets"
GPU_BATCH, GPU_WARM_UP, GPU_IMAGES = 64, 1024, 16_384


def compare_vaes(folder: Path) -> None:
    batch_size = GPU_BATCH if ON_GPU else 4
    loops = {
        "diffusers loop": (baselines.eager, batch_size),
        "with `torch.compile`": (baselines.compiled, batch_size),
        TUNED_NAME: (TUNED, batch_size),
    }
    settings = {"vae": {"model": str(folder / "weights")}}
    _compare("SD VAE", Vae, settings, loops, folder, warm_up=8, images=24)


def compare_encoders(folder: Path) -> None:
    small, large = (GPU_BATCH, 4 * GPU_BATCH) if ON_GPU else (4, 16)
    loops = {
        f"timm loop, batches of {small}": (baselines.eager, small),
        f"timm loop, batches of {large}": (baselines.eager, large),
        "with `torch.compile`": (baselines.compiled, small),
        TUNED_NAME: (TUNED, small),
    }
    feature = {"name": "dinov2-vit-b", "weights": str(folder / "weights/model.safetensors")}
    settings = {"vae": {"model": "builtin:tiny"}, "features": [feature]}
    _compare("DINOv2-B", Dinov2, settings, loops, folder, warm_up=16, images=48)


def _compare(
    title: str,
    network: type[Vae | Dinov2],
    settings: dict[str, Any],
    loops: dict[str, tuple[Callable, int]],
    folder: Path,
    warm_up: int,
    images: int,
) -> None:
    if ON_GPU:  # This stands for a long job, which would be compiled.
        warm_up, images, settings = GPU_WARM_UP, GPU_IMAGES, settings | {"compile": True}
    paths = write_jpegs(folder / "images", images)
    network.save_seeded(folder / "weights")
    load = partial(network, folder / "weights")
    (exact, operations), _ = in_new_process(_exact_values_and_cost, load, paths[-ours.CHECKED :])
    contenders = {
        name: partial(baselines.loop, load, runtime, batch_size, paths, warm_up)
        for name, (runtime, batch_size) in loops.items()
    }
    settings = settings | {"source": str(folder / "images"), "storage": "float32"}
    contenders[OURS] = partial(ours.run, settings, warm_up)
    results = take_turns(contenders, folder / "out")
    matrix_rate, _ = in_new_process(_matrix_rate)

    print_table(
        [title, "images a second", "ratio", "of the matrix rate", "peak memory", "error"],
        (
            [
                name,
                *rate_cells(found, next(iter(results.values()))),
                f"{median_rate(found) * operations / matrix_rate:.0%}",
                f"{max(result.megabytes for result in found):,.0f} MB"
                + f", {found[-1].gpu_megabytes:,.0f} MB on the GPU" * ON_GPU,
                f"{max(_worst_error(result.checked, exact) for result in found):.0e}",
            ]
            for name, found in results.items()
        ),
    )
    host = f"{torch.cuda.get_device_name()}, float16" if ON_GPU else f"{CORES} cores, float32"
    print(
        f"\nComputed directly, an image takes {operations / 1e9:,.0f} GFLOP. The matrix rate is "
        f"{matrix_rate / 1e9:,.0f} GFLOP/s ({host}).\n{results[OURS][-1].note}"
    )


def _exact_values_and_cost(load: Callable, paths: list[Path]) -> tuple[np.ndarray, float]:
    """On the CPU, where float32 is never TF32."""
    network, pixels = load().eval().requires_grad_(False), torch.stack([*baselines.Crops(paths)])
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        values = network(pixels / 255)
    return values.numpy(), counter.get_total_flops() / len(paths)


def _worst_error(values: Any, exact: np.ndarray) -> float:
    pairs = zip(values, exact, strict=True)
    return max(np.linalg.norm(found - right) / np.linalg.norm(right) for found, right in pairs)


def _matrix_rate() -> float:
    """The best of many large products. On a CPU, oneDNN may be well ahead of MKL."""
    side, dtype = (8192, torch.float16) if ON_GPU else (2048, torch.float32)
    matrix = torch.randn(side, side, dtype=dtype, device=baselines.DEVICE)
    products = [lambda: matrix @ matrix]
    if not ON_GPU:
        packed = torch.ops.mkldnn._reorder_linear_weight(matrix, side)
        products.append(
            partial(torch.ops.mkldnn._linear_pointwise, matrix, packed, None, "none", [], "")
        )
    best = float("inf")
    for product in products * 30:
        started = time.perf_counter()
        product()[0, 0].item()  # waits for a GPU
        best = min(best, time.perf_counter() - started)
    return 2 * side**3 / best
