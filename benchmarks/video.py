"""This benchmark measures the pipeline for video around a model that costs nothing.

It compares the speed with bare PyAV on the same cores, and the peak memory for a video of one hour
with that for one minute. The program ffmpeg makes the videos from a bundled photo.

python benchmarks/video.py [speed] [memory] [--videos N] [--rounds N]
"""

import argparse
import multiprocessing
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import psutil
from av.video.reformatter import VideoReformatter

PHOTO = Path(__file__).parents[1] / "latent_assets/demo/photos/chelsea.jpg"
FPS, FRAMES, SECONDS = 16, 33, 7
# Each size of the recipe gives these sides to a video of 16:9, once it is resized and cut.
SIDES = {256: ((341, 192), (336, 192)), 640: ((853, 480), (832, 480))}
CHOICES = "first", "consecutive"
SPAWN = multiprocessing.get_context("spawn")


class Spent(NamedTuple):
    seconds: float
    cpu_seconds: float
    clips: int


@dataclass(frozen=True, eq=False)
class FreeModel:
    description: Any
    network: Any

    def load(self) -> Any:
        return self.network


def ffmpeg(*arguments: object) -> None:
    subprocess.run(["ffmpeg", "-nostdin", "-v", "error", *map(str, arguments)], check=True)


def film(path: Path, size: str, bit_rate: str, seconds: int) -> None:
    """Write H.264 at 30 fps, with x264's default structure, of a turning photo with grain."""
    turning = "scale=1600:1200,setsar=1,fps=30,rotate=t/9:1280:720"
    moving = f"{turning},scale={size},noise=alls=5:allf=t"
    encoder = "-c:v", "libx264", "-preset", "fast", "-pix_fmt", "yuv420p", "-b:v", bit_rate
    ffmpeg("-r", 1, "-loop", 1, "-i", PHOTO, "-vf", moving, "-t", seconds, *encoder, path)


def bare_clips(path: Path, size: int, choice: str) -> int:
    """Decode with one thread, resize only the wanted frames, and stop after the last whole clip.

    swscale resizes and converts in one step, with bilinear, which is PyAV's default and far cheaper
    than our Lanczos. Nothing is hashed, checked, sent to another process or stored.
    """
    (across, down), (width, _) = SIDES[size]
    left, reformatter, frames, clips = (across - width) // 2, VideoReformatter(), [], 0
    with av.open(path) as container:
        track = container.streams.video[0]
        track.thread_count = 1
        rate = float(track.average_rate)
        wanted = 1 if choice == "first" else int(track.frames * FPS / rate) // FRAMES
        for number, frame in enumerate(container.decode(track)):
            if number < round((clips * FRAMES + len(frames)) * rate / FPS):
                continue
            resized = reformatter.reformat(frame, across, down, "rgb24", threads=1)
            frames.append(resized.to_ndarray()[:, left : left + width])
            if len(frames) == FRAMES:
                np.stack(frames)
                frames, clips = [], clips + 1
                if clips == wanted:
                    break
    return clips


def bare(source: Path, size: int, choice: str) -> int:
    from latent_assets.cores import usable_cores

    with ProcessPoolExecutor(usable_cores(), SPAWN) as pool:
        return sum(pool.map(partial(bare_clips, size=size, choice=choice), source.iterdir()))


def ours(source: Path, size: int, choice: str) -> int:
    """Make a whole run, from listing to publishing, with moments of the shape that Wan gives."""
    import torch

    from latent_assets.models.contract import Network
    from latent_assets.pipeline import encode_shards, prepare_run, publish
    from latent_assets.recipe import load_recipe

    class Constant(torch.nn.Module):
        def forward(self, clips: torch.Tensor) -> torch.Tensor:
            return self.moments.expand(len(clips), -1, -1, -1, -1)

    _, (width, height) = SIDES[size]
    body, shape = Constant(), (32, 1 + FRAMES // 4, height // 8, width // 8)
    body.register_buffer("moments", torch.randn(shape))
    with tempfile.TemporaryDirectory() as folder:
        settings: dict[str, Any] = {
            "source": str(source),
            "store": f"{folder}/store.zarr",
            "video": {"size": size, "frames": FRAMES, "fps": FPS, "clips": choice},
            "vae": {"model": "builtin:tiny"},
            "captions": False,
            "precision": "float32",
            "compile": False,
            "devices": "cpu",
        }
        prepared = prepare_run(load_recipe(None, settings))
        (producer,) = prepared.producers
        description = replace(producer.description, shape=shape)
        model = FreeModel(description, Network(torch.nn.Identity(), body))
        producer = replace(producer, description=description, model=model)
        prepared = replace(prepared, producers=[producer])
        reports = list(encode_shards(prepared, prepared.shards, [producer.stage]))
        assert publish(prepared).complete
    boxes = [box for report in reports for box in report.table.frames]
    assert all(box[2:4] == [height, width] for box in boxes), boxes[0]
    return len(boxes)


def timed(contender: Any, *arguments: Any) -> Spent:
    started, before = time.perf_counter(), sum(os.times()[:4])
    clips = contender(*arguments)
    return Spent(time.perf_counter() - started, sum(os.times()[:4]) - before, clips)


def compare_speed(folder: Path, videos: int, rounds: int) -> None:
    film(folder / "one.mp4", "1280:720", "4M", SECONDS)
    data = (folder / "one.mp4").read_bytes()
    for name, count in {"warm": 1, "source": videos}.items():
        (folder / name).mkdir()
        for number in range(count):  # What follows the boxes gives each copy a hash of its own.
            (folder / name / f"{number}.mp4").write_bytes(data + b"%d" % number)
    ours(folder / "warm", 256, "first")  # This run makes the imports.
    print(f"{videos} videos of {SECONDS} s in 720p, in clips of {FRAMES} frames at {FPS} fps:\n")
    print("| bucket | clips | bare PyAV, frames a second | ours | ratio | ratio by CPU time |")
    print("|---|---|---|---|---|---|")
    for size, (_, (width, height)) in SIDES.items():
        for choice in CHOICES:
            case = folder / "source", size, choice
            pairs = [(timed(bare, *case), timed(ours, *case)) for _ in range(rounds)]
            assert all(theirs.clips == own.clips for theirs, own in pairs), pairs
            rates = [
                statistics.median(FRAMES * spent.clips / spent.seconds for spent in side)
                for side in zip(*pairs, strict=True)
            ]
            by_cpu = statistics.median(a.cpu_seconds / b.cpu_seconds for a, b in pairs)
            print(
                f"| {width}x{height} | {choice} | {rates[0]:.0f} | {rates[1]:.0f} "
                f"| {rates[1] / rates[0]:.2f} | {by_cpu:.2f} |",
                flush=True,
            )


def peak_megabytes(source: Path, choice: str) -> tuple[float, float]:
    """Return the peaks of a run's own process and of its decode worker, as Linux records them."""
    run, peaks = SPAWN.Process(target=ours, args=(source, 256, choice)), {}
    run.start()
    while run.is_alive():
        with suppress(psutil.Error, OSError, IndexError):
            own = psutil.Process(run.pid)
            workers = [each for each in own.children() if "media.loading" in each.cmdline()[-1]]
            for process in own, *workers:
                status = Path(f"/proc/{process.pid}/status").read_text()
                peaks[process.pid] = int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6
        time.sleep(0.01)
    assert run.exitcode == 0
    return peaks.pop(run.pid), sum(peaks.values())


def compare_memory(folder: Path) -> None:
    film(folder / "part.mp4", "640:360", "500k", 10)
    for minutes in 1, 60:
        (folder / str(minutes)).mkdir()
        looped = "-stream_loop", 6 * minutes - 1, "-i", folder / "part.mp4"
        ffmpeg(*looped, "-c", "copy", folder / f"{minutes}/video.mp4")
    print("\nPeak memory for one video in 360p, of the run and of its decode worker:\n")
    print("| clips | one minute | one hour | ratio |")
    print("|---|---|---|---|")
    for choice in CHOICES:
        short, long = (peak_megabytes(folder / minutes, choice) for minutes in ("1", "60"))
        cells = " | ".join(f"{own:.0f} + {worker:.0f} MB" for own, worker in (short, long))
        print(f"| {choice} | {cells} | {sum(long) / sum(short):.2f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", help="speed, memory, or by default both")
    parser.add_argument("--videos", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    parts = options.parts or ["speed", "memory"]
    if unknown := set(parts) - {"speed", "memory"}:
        parser.error(f"there is no part {min(unknown)!r}")
    if not shutil.which("ffmpeg"):
        parser.error("the program ffmpeg is missing. `make ffmpeg` installs it.")
    with tempfile.TemporaryDirectory() as temporary:
        if "speed" in parts:
            compare_speed(Path(temporary), options.videos, options.rounds)
        if "memory" in parts:
            compare_memory(Path(temporary))
