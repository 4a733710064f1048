"""This module times Wan's full VAE on clips that are in memory, so no decoding is counted."""

import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from baselines import DEVICE
from measuring import (
    Result,
    SteadyClock,
    in_new_process,
    peak_gpu_megabytes,
    print_table,
    rate_cells,
    take_turns,
)
from networks import Wan
from photos import ORIGINALS
from PIL import Image
from utilization import Utilization

from latent_assets.models import find_video_vae, host
from latent_assets.models.device import arithmetic, find_device
from latent_assets.models.runner import Runner
from latent_assets.recipe import Precision, VaeSettings, VideoSettings

TOLERANCE = 1e-4
WARM_UP = 2
"""The clock starts after this many clips."""


class Clips(NamedTuple):
    count: int
    frames: int
    size: int

    def make(self, number: int) -> np.ndarray:
        """Return a pan across one of the demo's photos, as (frames, size, size, 3)."""
        with Image.open(ORIGINALS[number % len(ORIGINALS)]) as photo:
            pixels = np.asarray(photo.resize((self.size + 2 * self.frames, self.size)))
        return np.stack([pixels[:, 2 * n : 2 * n + self.size] for n in range(self.frames)])


def compare_wan(folder: Path) -> None:
    clips, weights = Clips(count=8, frames=9, size=128), folder / "weights"
    Wan.save_seeded(weights)
    contenders = {
        "plain loop": partial(plain_loop, weights, clips),
        "latent-assets": partial(ours, weights, clips, "float32"),
    }
    results = take_turns(contenders, folder / "out")
    errors = {
        name: in_new_process(error_of, weights, clips, [each.checked for each in found])[0]
        for name, found in results.items()
    }
    title = f"Wan's VAE, {clips.frames} frames of {clips.size} px"
    print_table(
        [title, "frames a second", "ratio", "peak memory", "error"],
        (
            [
                name,
                *rate_cells(found, results["plain loop"]),
                f"{max(result.megabytes for result in found):,.0f} MB",
                f"{errors[name]:.0e}",
            ]
            for name, found in results.items()
        ),
    )
    print(f"\n{results['latent-assets'][-1].note}", flush=True)
    if not all(error <= TOLERANCE for error in errors.values()):
        raise SystemExit(f"The values are more than {TOLERANCE:.0e} from the plain loop's.")


def plain_loop(weights: Path, clips: Clips, out: Path) -> Result:
    network, inputs = Wan(weights).eval().to(DEVICE), list(map(clips.make, range(clips.count)))
    clock, utilization = SteadyClock(WARM_UP * clips.frames), Utilization()
    for number, clip in enumerate(inputs):
        np.save(out / f"{number}.npy", moments := _encode(network, clip))
        clock.count(clips.frames)
    return _result(clock, utilization, moments)


def ours(weights: Path, clips: Clips, precision: Precision, out: Path) -> Result:
    """Run the model as a pass does, which queues each batch before it waits for the last one."""
    video = VideoSettings(size=clips.size, frames=clips.frames)
    device, inputs = find_device(), list(map(clips.make, range(clips.count)))
    vae = find_video_vae(VaeSettings(model=str(weights)), video)
    runner = Runner(vae, device, precision, "float32")
    clock, utilization = SteadyClock(WARM_UP * clips.frames), Utilization()
    # Only a GPU works ahead. A CPU has finished a batch by the time that `start` returns.
    ahead, queued = 1 if device.is_cuda else 0, []
    with host.keeping_freed_memory():
        for number in range(clips.count + ahead):
            if number < clips.count:
                queued.append(runner.start(device.upload([inputs[number]]), [str(number)]))
            if number >= ahead:
                encoded = queued.pop(0)()
                np.save(out / f"{number}.npy", encoded.values[0])
                clock.count(clips.frames)
        result = _result(clock, utilization, encoded.values[0])
    form = encoded.usage.forms[0]._replace(model="The model ran").describe()
    return result._replace(note=f"{form}. Choosing that took {runner.seconds_choosing:.1f} s.")


def error_of(weights: Path, clips: Clips, last_moments: list[np.ndarray]) -> float:
    """Compare results for the last clip with diffusers in true float32, and return the worst."""
    with arithmetic(allows_tf32=False, times_algorithms=False):
        exact = _encode(Wan(weights).eval().to(DEVICE), clips.make(clips.count - 1))
    torch.cuda.empty_cache()
    distances = [np.linalg.norm(moments - exact) for moments in last_moments]
    return float(np.max(distances) / np.linalg.norm(exact))


@torch.inference_mode()
def _encode(network: Wan, clip: np.ndarray) -> np.ndarray:
    pixels = torch.from_numpy(clip).to(DEVICE).permute(3, 0, 1, 2).contiguous()
    return network(pixels[None] / 255)[0].cpu().numpy()


def _result(clock: SteadyClock, utilization: Utilization, last_moments: np.ndarray) -> Result:
    rate, busy = clock.rate(), utilization.percent(clock.started, time.perf_counter())
    return Result(rate, last_moments, gpu_megabytes=peak_gpu_megabytes(), busy_percent=busy)
