"""This benchmark measures the memory and speed of reading Parquet in pyarrow's default layout.

It compares our page reader with pyarrow's own, under the options that take the least memory.

python benchmarks/parquet.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
from PIL import Image

import latent_assets

ROWS, FILE_BYTES = 2000, 500_000
MEASURE = """
import sys, time
from pathlib import Path
import pyarrow.parquet
from latent_assets.sources import IMAGES, KINDS, SourceOptions, list_source

def ours(path):
    listing = list_source([path], None, "/no-store", SourceOptions(IMAGES))
    for sample in KINDS["parquet"].open(listing.origin, listing.files["parquet"]).samples():
        yield sample.read()

def arrow(path):
    file = pyarrow.parquet.ParquetFile(path, buffer_size=2**16, pre_buffer=False)
    for batch in file.iter_batches(batch_size=1, use_threads=False):
        yield batch.to_pylist()[0]["image"]["bytes"]

def peak():
    return int(Path("/proc/self/status").read_bytes().split(b"VmHWM:")[1].split()[0]) / 1e3

before, started = peak(), time.perf_counter()
size = sum(map(len, {"ours": ours, "pyarrow": arrow}[sys.argv[1]](sys.argv[2]))) / 1e6
print(f"{peak() - before:,.0f} MB more memory, {size / (time.perf_counter() - started):,.0f} MB/s")
"""


def main() -> None:
    photo = Path(latent_assets.__file__).parent / "demo/photos/coffee.jpg"
    contents = {
        "compressed files, such as JPEGs": np.random.default_rng(0).bytes(FILE_BYTES + ROWS),
        "raw pixels, such as BMPs": Image.open(photo).resize((512, 512)).tobytes(),
    }
    for name, content in contents.items():
        with tempfile.TemporaryDirectory() as folder:
            rows = [{"bytes": content[n : n + FILE_BYTES], "path": f"{n}"} for n in range(ROWS)]
            path = f"{folder}/a.parquet"
            pyarrow.parquet.write_table(pyarrow.table({"image": rows}), path)
            del rows
            for reader in ("ours", "pyarrow"):
                print(f"1 GB of {name}, {reader}: ", end="", flush=True)
                subprocess.run([sys.executable, "-c", MEASURE, reader, path], check=True)


if __name__ == "__main__":
    main()
