"""These helpers generate the images, archives and recipes that the tests run on."""

import io
import os
import re
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import yaml
from PIL import Image

import latent_assets
from latent_assets import open_store
from latent_assets.pipeline import (
    STAGES,
    ShardFailure,
    encode_shards,
    prepare_run,
    publish,
    stages_shown,
)
from latent_assets.recipe import load_recipe

PHOTOS = sorted((Path(latent_assets.__file__).parent / "demo" / "photos").glob("*.jpg"))
REPOSITORY = Path(__file__).parents[1]


def picture(seed):
    """Return a crop of a real photo, with a size and content of its own."""
    left, top, width, height = np.random.default_rng(seed).integers([0, 0, 60, 60], [140] * 4)
    with Image.open(PHOTOS[seed % len(PHOTOS)]) as photo:
        return photo.crop((left, top, left + 2 * width, top + height))


def encoded(image, format="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def jpeg(seed):
    return encoded(picture(seed))


def write_files(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def write_tar(path, members, mode="w"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as archive:
        for name, data in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def write_zip(path, members, compression=zipfile.ZIP_STORED):
    """Names are written as bytes without the UTF-8 flag, as macOS and Info-ZIP write them."""

    class Unflagged(zipfile.ZipInfo):
        def _encodeFilenameFlags(self):
            return os.fsencode(self.filename), self.flag_bits

    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(Unflagged(name), data, compression)
    return path


def write_parquet(path, columns, **options):
    import pyarrow
    import pyarrow.parquet

    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table(columns), path, **{"row_group_size": 3} | options)
    return path


def as_image_column(files):
    return [{"bytes": data, "path": name} for name, data in files.items()]


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def python_examples(page):
    return re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs" / page).read_text(), re.S)


def tool(name):
    return str(Path(sys.executable).with_name(name))


def call(*arguments, cwd=None, **environment):
    return subprocess.run(
        [str(argument) for argument in arguments],
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        text=True,
        timeout=300,
    )


class Project:
    """A project has a source, a recipe and a store in one folder."""

    def __init__(self, folder, vae_folder):
        self.folder = folder
        self.source = folder / "images"
        self.store = folder / "store.zarr"
        self.files = {f"{'cat' if n < 6 else 'dog'}/{n}.jpg": jpeg(n) for n in range(10)}
        write_files(self.source, self.files)
        self.settings = {
            "source": "images",
            "store": "store.zarr",
            "shard_size": 4,
            "image": {"size": 32},
            "vae": {"model": str(vae_folder)},
            "storage": "float32",
            "batch_size": 3,
            "num_workers": 0,
        }

    def recipe_file(self, **changes):
        path = self.folder / "recipe.yaml"
        settings = {k: v for k, v in (self.settings | changes).items() if v is not None}
        path.write_text(yaml.safe_dump(settings))
        return path

    def prepared(self, **changes):
        return prepare_run(load_recipe(self.recipe_file(**changes)))

    def encode(self, rehash=False, **changes):
        """Encode and publish. Return each shard's result by its name, and the coverage."""
        prepared = self.prepared(**changes)
        results = list(encode_shards(prepared, prepared.shards, STAGES, rehash=rehash))
        stamps = {r.shard: r.stamp for r in results if getattr(r, "stamp", None)}
        return {result.shard: result for result in results}, publish(prepared, stamps)

    def run(self, **changes):
        """Make a run that must succeed, and return how many samples each stage encoded."""
        results, coverage = self.encode(**changes)
        assert [r for r in results.values() if isinstance(r, ShardFailure)] == []
        assert coverage.complete
        stages = stages_shown(load_recipe(self.folder / "recipe.yaml"))
        return tuple(sum(r.encoded(stage) for r in results.values()) for stage in stages)

    def open(self):
        return open_store(self.store)

    def by_key(self, column="moments"):
        store = self.open()
        return {key: store.read(column, [row])[0] for row, key in enumerate(store.keys)}


def spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
