"""This script runs the CUDA tests, and times the plain loop, the scripts' settings and ours.

It uses seeded weights and generated photos, so it needs no network, and it does not use Dagster.
Without a GPU it runs the same steps on a few small images.
"""

import argparse
import importlib.util
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import baselines
import numpy as np
import ours
import photos
import torch
import wan
from measuring import CORES, Result, in_new_process
from networks import Dinov2, Vae, Wan

from latent_assets.models.device import arithmetic

REPOSITORY = Path(__file__).parents[2]
ON_GPU = baselines.DEVICE == "cuda"
PLAIN_LOOP = "plain loop"
# The numbers of images below suit a GPU with this rate in float16. A slower one gets fewer.
FULL_MATRIX_RATE = 600e12
BYTES_NEEDED = 24 * 2**30
SECONDS_IN_ALL, SECONDS_FOR_TESTS = 530, 180
RATIO_BAR, BUSY_BAR = 3, 90


class Case(NamedTuple):
    network: type[Vae | Dinov2]
    overflows: bool
    size: int
    kind: photos.Kind
    batch_size: int
    """The loops have batches of this size."""
    images: int
    """Our default gets this many images. The slower contenders get a quarter of them."""
    script_storage: str
    """The script that we replace stores this type, and computes with torch's default TF32."""


CASES = {
    "sd-vae-256": Case(Vae, False, 256, photos.IMAGENET, 64, 16_384, "float32"),
    "sdxl-vae-1024": Case(Vae, True, 1024, photos.LARGE, 4, 768, "float16"),
    "dinov2-b": Case(Dinov2, False, 256, photos.IMAGENET, 64, 32_768, "float32"),
}
WAN_CASE, WAN_CLIPS = "wan-480", wan.Clips(count=16, frames=33, size=480)
ALL_CASES = [*CASES, WAN_CASE]

Contender = tuple[str, int, Callable[[Path], Result]]
"""A contender has a name, a number of images, and a function that writes to a folder."""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("gpu-check.json"), help="the results")
    parser.add_argument("--cases", nargs="*", choices=ALL_CASES, default=ALL_CASES)
    parser.add_argument("--no-tests", action="store_true", help="leave out the CUDA tests")
    arguments, started = parser.parse_args(), time.monotonic()
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["LATENT_ASSETS_TUNE_PROCESS"] = "1"
    device = torch.cuda.get_device_name() if ON_GPU else "CPU"
    report: dict[str, Any] = {"device": device, "cores": CORES, "torch": torch.__version__}
    print(f"This is torch {torch.__version__} on {device}, with {CORES} cores.", flush=True)
    report["results"] = []
    deadline = started + SECONDS_IN_ALL
    if not arguments.no_tests:
        report["tests_passed"] = _run_cuda_tests()
    arguments.json.write_text(json.dumps(report, indent=2))
    with tempfile.TemporaryDirectory(dir=_folder_in_memory()) as folder:
        print(f"The images and the results are in {folder}.", flush=True)
        for name in arguments.cases:
            for row in _measure(name, Path(folder, name), deadline):
                report["results"].append({"case": name, **row})
                report["seconds"] = round(time.monotonic() - started)
                arguments.json.write_text(json.dumps(report, indent=2))
                print(f"{name}, {_describe(row)}", flush=True)
    print(f"It took {time.monotonic() - started:.0f} s. The results are in {arguments.json}.")
    is_right = all(row.get("error", math.inf) <= 1e-2 for row in report["results"])
    return 0 if is_right and report.get("tests_passed", True) else 1


def _run_cuda_tests() -> bool:
    """The files are named, since the other tests import packages that a GPU machine may lack."""
    files = sorted(REPOSITORY.glob("latent_assets_tests/*/test_cuda.py"))
    command = [sys.executable, "-m", "pytest", "-m", "cuda", "-q", "--tb=short", *files]
    if ON_GPU and not importlib.util.find_spec("triton"):
        print("Triton is missing, so the models' tests cannot run.", flush=True)
        return False
    try:
        return subprocess.run(command, cwd=REPOSITORY, timeout=SECONDS_FOR_TESTS).returncode == 0
    except subprocess.TimeoutExpired:
        print(f"The tests did not end within {SECONDS_FOR_TESTS} s.", flush=True)
        return False


def _folder_in_memory() -> str | None:
    if os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > BYTES_NEEDED:
        return "/dev/shm"
    if ON_GPU:
        print("/dev/shm is too small, so a disk may limit the features. TMPDIR chooses the disk.")
    return None


def _fitted(case: Case) -> Case:
    """Return the case with as much work as this machine does in some seconds."""
    if not ON_GPU:
        size = case.size if case.network is Dinov2 else 32
        return case._replace(size=size, batch_size=2, images=32)
    return case._replace(images=_scaled(case.images, step=16 * case.batch_size))


def _scaled(samples: int, step: int) -> int:
    """Return the share of the samples that suits this GPU, as a multiple of `step`."""
    share = min(_matrix_rate() / FULL_MATRIX_RATE, 1)
    return max(round(samples * share / step), 1) * step


def _matrix_rate() -> float:
    from torch.utils.benchmark import Timer

    matrix = torch.randn(8192, 8192, dtype=torch.float16, device="cuda")
    return 2 * len(matrix) ** 3 / Timer("m @ m", globals={"m": matrix}).timeit(10).mean


def _measure(name: str, folder: Path, deadline: float) -> Iterator[dict[str, Any]]:
    if time.monotonic() > deadline:
        yield {"contender": "all", "failure": "No time was left."}
        return
    if name == WAN_CASE:
        yield from _measure_clips(folder, deadline)
    else:
        yield from _measure_images(_fitted(CASES[name]), folder, deadline)
    shutil.rmtree(folder)


def _measure_images(case: Case, folder: Path, deadline: float) -> Iterator[dict[str, Any]]:
    paths = photos.write_jpegs(folder / "images", case.images, case.kind)
    case.network.save_seeded(folder / "weights")
    if case.overflows:
        Vae.scale_to_overflow(folder / "weights")

    def error_of(images: int, values: np.ndarray) -> float:
        return _error(case, folder, paths[:images], values)

    return _rows(_contenders(case, folder, paths), error_of, folder, deadline)


def _measure_clips(folder: Path, deadline: float) -> Iterator[dict[str, Any]]:
    """Count each frame as an image. The clips are in memory, as a GPU machine may lack PyAV."""
    clips = wan.Clips(count=4, frames=5, size=32)
    if ON_GPU:
        clips = WAN_CLIPS._replace(count=_scaled(WAN_CLIPS.count, step=4))
    Wan.save_seeded(weights := folder / "weights")
    frames = clips.count * clips.frames
    contenders = [
        (PLAIN_LOOP, frames, partial(wan.plain_loop, weights, clips)),
        ("ours", frames, partial(wan.ours, weights, clips, "auto")),
    ]
    return _rows(contenders, lambda _, last: wan.error_of(weights, clips, [last]), folder, deadline)


def _rows(
    contenders: Iterable[Contender],
    error_of: Callable[[int, np.ndarray], float],
    folder: Path,
    deadline: float,
) -> Iterator[dict[str, Any]]:
    """Yield a row for each contender. One that fails gets a `failure`, and the others go on."""
    rates = {}
    for name, images, contender in contenders:
        (out := folder / "out").mkdir()
        try:
            result: Result = in_new_process(contender, out, deadline=deadline)[0]
        except Exception as error:
            yield {"contender": name, "failure": f"{type(error).__name__}: {error}"}
            continue
        finally:
            shutil.rmtree(out)
        rates[name] = result.rate
        ratio = result.rate / rates[PLAIN_LOOP] if PLAIN_LOOP in rates else None
        row = {
            "contender": name,
            "images": images,
            "images_per_second": result.rate,
            "ratio": ratio,
            "busy_percent": result.busy_percent,
            "error": error_of(images, result.checked),
            "gpu_megabytes": round(result.gpu_megabytes),
            "note": result.note,
        }
        if name == "ours" and ratio and result.busy_percent is not None:
            row["meets_bar"] = ratio >= RATIO_BAR and result.busy_percent >= BUSY_BAR
        yield row


def _contenders(case: Case, folder: Path, paths: list[Path]) -> Iterator[Contender]:
    """Yield each contender with its number of images. The first quarter of those is not timed."""
    few, load = len(paths) // 4, partial(case.network, folder / "weights")
    loop = partial(baselines.loop, load, baselines.eager, size=case.size)
    yield PLAIN_LOOP, few, partial(loop, case.batch_size, paths[:few], few // 4)
    if case.overflows:
        yield "the script's loop, one image at a time", few, partial(loop, 1, paths[:few], few // 4)

    weights = str(folder / "weights")
    settings = {"source": str(folder / "images"), "image": {"size": case.size}}
    if case.network is Vae:
        settings |= {"vae": {"model": weights}}
    else:
        feature = {"name": "dinov2-vit-b", "weights": f"{weights}/model.safetensors"}
        settings |= {"vae": {"model": "builtin:tiny"}, "features": [feature]}
    if not ON_GPU:
        settings |= {"batch_size": case.batch_size}
    (fewer := folder / "fewer").mkdir()
    for path in paths[:few]:
        (fewer / path.name).hardlink_to(path)
    as_script = {"precision": "tf32", "storage": case.script_storage, "source": str(fewer)}
    yield "ours at the script's setting", few, partial(ours.run, settings | as_script, few // 4)
    yield "ours", len(paths), partial(ours.run, settings, few)
    if ON_GPU and case.network is Dinov2:
        compiled = settings | {"compile": True}
        yield "ours, compiled as a long job is", len(paths), partial(ours.run, compiled, few)


def _error(case: Case, folder: Path, paths: list[Path], values: np.ndarray) -> float:
    """Compare the last images with diffusers or timm in true float32."""
    network = case.network(folder / "weights").eval().to(baselines.DEVICE)
    errors = []
    with torch.inference_mode(), arithmetic(allows_tf32=False, times_algorithms=False):
        for found, crop in zip(
            values, baselines.Crops(paths[-len(values) :], case.size), strict=True
        ):
            exact = network(crop[None].to(baselines.DEVICE) / 255)[0].cpu().numpy()
            errors.append(np.linalg.norm(found - exact) / np.linalg.norm(exact))
    torch.cuda.empty_cache()
    return float(np.max(errors))


def _describe(row: dict[str, Any]) -> str:
    if "failure" in row:
        return f"{row['contender']}: failed. {row['failure']}"
    figures = [f"{row['images_per_second']:,.1f} images a second", f"error {row['error']:.0e}"]
    if row["ratio"]:
        figures.append(f"{row['ratio']:.2f}x the plain loop")
    if row["busy_percent"] is not None:
        figures.append(f"{row['busy_percent']:.0f}% busy")
    if "meets_bar" in row:
        verdict = "meets" if row["meets_bar"] else "misses"
        figures.append(f"which {verdict} the bar of {RATIO_BAR}x at {BUSY_BAR}% busy")
    return f"{row['contender']}: {', '.join(figures)}. {row['note']}"


if __name__ == "__main__":
    sys.exit(main())
