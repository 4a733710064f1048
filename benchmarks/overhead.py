"""This benchmark measures what a shard costs in Dagster's events and in commits.

The same images are encoded as one shard, and then as a shard each.

python benchmarks/overhead.py
"""

import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from scaling import command, lay_out

IMAGES = 300
ROUNDS = 3


def seconds_for(shard_size: int) -> float:
    """Time a first run, which a new instance on SQLite records."""
    with tempfile.TemporaryDirectory() as folder:
        recipe = lay_out(Path(folder), IMAGES, as_tar=False)
        recipe.write_text(f"{recipe.read_text()}shard_size: {shard_size}\n")
        environment = os.environ | {"DAGSTER_HOME": folder, "DAGSTER_DISABLE_TELEMETRY": "1"}
        started = time.perf_counter()
        subprocess.run(command(recipe), stderr=subprocess.DEVNULL, check=True, env=environment)
        return time.perf_counter() - started


if __name__ == "__main__":
    rounds = [(seconds_for(IMAGES), seconds_for(1)) for _ in range(ROUNDS)]
    one, many = map(statistics.median, zip(*rounds, strict=True))
    print(f"1 shard: {one:.1f} s. {IMAGES} shards: {many:.1f} s.")
    print(f"Each further shard: {(many - one) / (IMAGES - 1):.3f} s.")
