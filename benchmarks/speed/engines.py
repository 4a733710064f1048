"""This module times Ray Data and Daft, each in its manual's form for batch inference.

The engine reads the files, crops them in one step, runs a class that holds the model in the next
step, and writes Parquet. Each core works on one batch at a time, with one thread.
"""

import io
import logging
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from baselines import SIZE
from isolation import isolate
from measuring import CORES, Result
from ours import CHECKED
from PIL import Image
from pyarrow import parquet

from latent_assets.media.images.crops import adm_crop

Load = Callable[[], torch.nn.Module]
FEWEST_BATCHES = 3 * CORES
"""Each core's first and last batches bound the time that is measured, so it needs one between."""
_LOG = "batches.log"

# Daft may build the class in several threads at once, and diffusers cannot load that way.
_LOADING = threading.Lock()


class Replica:
    """One copy of the model logs when each batch begins and ends, and the batch's size."""

    def __init__(self, load: Load, log: Path) -> None:
        torch.set_num_threads(1)
        with _LOADING:
            self._network, self._log = load().eval(), log

    def encode(self, crops: np.ndarray) -> np.ndarray:
        """Turn uint8 crops of shape (N, SIZE, SIZE, 3) into float32 values."""
        began = time.monotonic()
        pixels = torch.tensor(crops).permute(0, 3, 1, 2).contiguous()
        with torch.inference_mode():
            values = self._network(pixels / 255).contiguous().numpy()
        with self._log.open("a") as log:
            log.write(f"{began} {time.monotonic()} {len(crops)}\n")
        return values


def with_ray_data(load: Load, batch_size: int, paths: list[Path], out: Path) -> Result:
    """Ray Data runs the model in a pool of actors, through `map_batches`."""
    with _scratch_folder() as scratch:
        import ray.data

        def crop(row: dict[str, Any]) -> dict[str, Any]:
            return {"path": row["path"], "crop": adm_crop(Image.fromarray(row["image"]), SIZE)}

        class Model(Replica):
            def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
                return {"path": batch["path"], "values": self.encode(batch["crop"])}

        # Each actor reserves a CPU for good, so reading and writing need one more to be declared.
        ray.init(
            "local",
            num_cpus=CORES + 1,
            include_dashboard=False,
            logging_level=logging.ERROR,
            _temp_dir=str(scratch),
        )
        try:
            logging.getLogger("ray.data").setLevel(logging.ERROR)
            context = ray.data.DataContext.get_current()
            context.enable_progress_bars = False
            # The first actor could otherwise take all of a short run before the last has loaded.
            context.wait_for_min_actors_s = 300
            images = ray.data.read_images(
                [str(path) for path in paths],
                mode="RGB",
                include_paths=True,
                override_num_blocks=len(paths) // batch_size,
            )
            encoded = images.map(crop).map_batches(
                Model,
                fn_constructor_args=(load, scratch / _LOG),
                batch_size=batch_size,
                compute=ray.data.ActorPoolStrategy(size=CORES),
                num_cpus=1,
            )
            encoded.write_parquet(str(out))
        finally:
            ray.shutdown()
        return _result("Ray", scratch / _LOG, parquet.read_table(out).to_pylist(), paths)


def with_daft(load: Load, batch_size: int, paths: list[Path], out: Path) -> Result:
    """Daft's native runner runs the model on several batches at once, through `daft.cls`."""
    with _scratch_folder() as scratch:
        os.environ["DAFT_PROGRESS_BAR"] = "0"
        import daft
        from daft import DataType

        # Daft's own JPEG decoder gives other pixels than Pillow, which everything else uses.
        @daft.func(return_dtype=DataType.tensor(DataType.uint8(), (SIZE, SIZE, 3)))
        def crop(data: bytes) -> np.ndarray:
            return adm_crop(Image.open(io.BytesIO(data)).convert("RGB"), SIZE)

        # Daft 0.7.26 uses threads all the same when a column holds tensors. torch frees the GIL.
        @daft.cls(max_concurrency=CORES, use_process=True)
        class Model:
            def __init__(self) -> None:
                self._replica = Replica(load, scratch / _LOG)

            @daft.method.batch(
                return_dtype=DataType.tensor(DataType.float32()), batch_size=batch_size
            )
            def encode(self, crops: daft.Series) -> list[np.ndarray]:
                return list(self._replica.encode(np.stack(crops.to_pylist())))

        files = daft.from_pydict({"path": [str(path) for path in paths]}).into_batches(batch_size)
        crops = files.with_column("crop", crop(daft.col("path").download()))
        encoded = crops.select("path", Model().encode(daft.col("crop")).alias("values"))
        encoded.write_parquet(str(out))
        return _result("Daft", scratch / _LOG, daft.read_parquet(str(out)).to_pylist(), paths)


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    """Prepare this process for an engine, and give a folder for its home and the log."""
    with tempfile.TemporaryDirectory() as folder:
        isolate(Path(folder))
        # The engines' workers import the networks from this folder.
        inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        search_path = [str(Path(__file__).parent), *filter(None, inherited)]
        os.environ["PYTHONPATH"] = os.pathsep.join(search_path)
        yield Path(folder)


def _result(engine: str, log: Path, rows: list[dict[str, Any]], paths: list[Path]) -> Result:
    """The rate covers the time from every core's first batch until a core runs out of work.

    A short run would otherwise charge an engine for its start and for its uneven end.
    """
    began, ended, sizes = np.loadtxt(log, ndmin=2).T
    start, end = np.sort(ended)[[CORES - 1, -CORES]]
    # A batch that lies partly within that time counts in proportion.
    seconds = ended.clip(start, end) - began.clip(start, end)
    rate = (sizes * seconds / (ended - began)).sum() / (end - start)
    note = (
        f"{engine} {version(engine.lower())} had {seconds.sum() / (end - start):.2f} batches in "
        f"the model at once, on {CORES} cores."
    )
    return Result(float(rate), _last_values(rows, paths), note)


def _last_values(rows: list[dict[str, Any]], paths: list[Path]) -> list[np.ndarray]:
    """Find the checked samples by name, because an engine writes its rows in any order."""
    values = {Path(row["path"]).name: row["values"] for row in rows}
    if len(rows) != len(paths) or values.keys() != {path.name for path in paths}:
        raise SystemExit(f"The engine's {len(rows)} rows do not match the {len(paths)} files.")
    return [np.array(values[path.name]) for path in paths[-CHECKED:]]
