"""The baselines are what users write today: a DataLoader, a model, and a file for each sample.

torch's defaults stand, so on a GPU their float32 convolutions run in TF32.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from measuring import CORES, Result, SteadyClock, peak_gpu_megabytes
from ours import CHECKED
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from utilization import Utilization

from latent_assets.media.images.crops import adm_crop

SIZE = 256
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

Forward = Callable[[torch.Tensor], torch.Tensor]


def crop_of(path: Path, size: int = SIZE) -> np.ndarray:
    """ADM's crop is Pillow alone."""
    with Image.open(path) as image:
        return adm_crop(image if image.mode == "RGB" else image.convert("RGB"), size)


class Crops(Dataset):
    def __init__(self, paths: list[Path], size: int = SIZE) -> None:
        self._paths, self._size = paths, size

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.tensor(crop_of(self._paths[index], self._size)).permute(2, 0, 1)


def eager(network: torch.nn.Module, batch_size: int) -> Forward:
    return network


def compiled(network: torch.nn.Module, batch_size: int) -> Forward:
    return torch.compile(network)


def compiled_in_float16(network: torch.nn.Module, batch_size: int) -> Forward:
    forward = torch.compile(network.to(torch.float16, memory_format=torch.channels_last))
    return lambda pixels: forward(pixels.to(torch.float16, memory_format=torch.channels_last))


def under_openvino(network: torch.nn.Module, batch_size: int) -> Forward:
    sys.modules["openvino_telemetry"] = None  # OpenVINO then reports nothing.
    import openvino

    example = torch.rand(batch_size, 3, SIZE, SIZE)
    with torch.no_grad():
        model = openvino.convert_model(network, example_input=example, input=[*example.shape])
    runtime = openvino.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda pixels: torch.from_numpy(runtime(pixels.numpy())[0])


def loop(
    load: Callable[[], torch.nn.Module],
    runtime: Callable[[torch.nn.Module, int], Forward],
    batch_size: int,
    paths: list[Path],
    warm_up: int,
    out: Path,
    size: int = SIZE,
) -> Result:
    forward = runtime(load().eval().to(DEVICE), batch_size)
    loader = DataLoader(
        Crops(paths, size),
        batch_size,
        num_workers=CORES,
        pin_memory=DEVICE == "cuda",
        multiprocessing_context="fork",
    )
    clock, saved, batches = SteadyClock(warm_up), 0, iter(loader)
    utilization = Utilization()  # Its thread starts after the workers have been forked.
    with torch.inference_mode():
        for pixels in batches:
            for values in forward(pixels.to(DEVICE, non_blocking=True) / 255).cpu().numpy():
                np.save(out / f"{saved}.npy", values)
                saved += 1
            clock.count(len(pixels))
            # The clock stops before the loader ends its workers.
            rate = clock.rate() if clock.timed else 0.0
    busy = utilization.percent(clock.started, clock.started + clock.timed / rate)
    checked = [np.load(out / f"{n}.npy") for n in range(saved - CHECKED, saved)]
    return Result(rate, checked, gpu_megabytes=peak_gpu_megabytes(), busy_percent=busy)
