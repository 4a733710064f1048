"""This benchmark measures the time and memory of opening ImageNet's 1,281,167 rows in a process.

python benchmarks/opening.py
"""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from synthetic import write_store

ROWS = 1_281_167
REPEATS = 5
MEASURE = """
import sys, time
def peak(): return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1e3
{before}
started = time.perf_counter()
import latent_assets
{work}
print(time.perf_counter() - started, peak() - base)
"""
CASES = {
    "`open_store` and a batch; the whole process": (
        "base = 0",
        "latent_assets.open_store(sys.argv[1]).read('moments', range(0, 1280000, 20000))",
    ),
    "the same, with `keys` and `labels`": (
        "base = 0",
        "s = latent_assets.open_store(sys.argv[1])\n"
        "s.read('moments', range(0, 1280000, 20000)); s.keys; s.labels",
    ),
    "`LatentDataset`, a sampler and a batch; beyond torch": (
        "import torch; base = peak()",
        "d = latent_assets.LatentDataset(sys.argv[1])\n"
        "d.__getitems__(next(iter(latent_assets.ResumableSampler(d, 64))))",
    ),
}


def measure(store: Path, before: str, work: str) -> list[float]:
    command = [sys.executable, "-c", MEASURE.format(before=before, work=work), store]
    return [float(number) for number in subprocess.check_output(command).split()]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store.zarr")
        write_store(store, {"moments": np.zeros((ROWS, 8, 1, 1), np.float16)})
        print("| opening | time | peak memory |\n|---|---|---|")
        for name, case in CASES.items():
            runs = [measure(store, *case) for _ in range(REPEATS)]
            seconds, megabytes = map(statistics.median, zip(*runs, strict=True))
            print(f"| {name} | {seconds:.2f} s | {megabytes:.0f} MB |")
