"""Archives two small stores for the tests, which hold every later release to opening them.

python scripts/archive_stores.py latent_assets_tests/store/released/format-N.tar.xz

The values to expect are read with zarr-python, by the reader in docs/format.md.
"""

import json
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import zarr
from PIL import Image

REPOSITORY = Path(__file__).parents[1]
RECIPE = """
source: images
store: images.zarr
shard_size: 3
image: {size: 32, flip: true}
vae: {model: "builtin:tiny"}
features:
  - {name: "timm:resnet18", input_size: 32}
  - {name: small, model: "timm:resnet18", input_size: 32, storage: int8}
max_rejected: 0.5
"""


def latent_assets(*arguments: object) -> None:
    subprocess.run([Path(sys.executable).with_name("latent-assets"), *arguments], check=True)


def write_image(path: Path, seed: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    Image.fromarray(blocks).resize((50, 40)).save(path)


def make_image_store(folder: Path) -> None:
    """Two snapshots, a reject, an archive, and a compressed shard with rows carried over."""
    source, recipe = folder / "images", folder / "images.yaml"
    for seed, name in enumerate(["cat/0.jpg", "cat/1.jpg", "dog/é.png", "dog/2.jpg"]):
        write_image(source / name, seed)
    (source / "dog/empty.jpg").touch()
    with tarfile.open(source / "packed.tar", "w") as archive:
        archive.add(source / "dog/2.jpg", "x.jpg")
    recipe.write_text(RECIPE)
    latent_assets("run", recipe)
    write_image(source / "cat/1.jpg", 9)
    recipe.write_text(RECIPE + "compression: zstd\n")
    latent_assets("run", recipe)


def make_audio_store(folder: Path) -> None:
    """Sequences, in an imported column."""
    with tempfile.TemporaryDirectory() as cache:
        for length in (3, 70):
            moments = np.random.default_rng(length).uniform(0.1, 1, (128, length))
            np.save(f"{cache}/{length}.npy", moments.astype(np.float16))
        options = "--format", "audio-npy", "--preset", "stable-audio"
        latent_assets("import", cache, "--store", folder / "audio.zarr", *options)


def note_expectations(store: Path) -> None:
    (source,) = re.findall(
        r"```python\n(.*?)```", (REPOSITORY / "docs/format.md").read_text(), re.S
    )
    exec(source, reader := {})
    root = zarr.open_group(store, mode="r")
    snapshot = root["snapshots"][max(root["snapshots"].group_keys())].attrs
    columns = {c["name"]: list(reader["samples"](store, c["name"])) for c in snapshot["columns"]}
    tables = [root[f"samples/{s['name']}/{s['table']:06d}"].attrs for s in snapshot["shards"]]
    sums = snapshot["statistics"]["latents"]
    expected = {
        "keys": [key for key, _, _ in columns["moments"]],
        "labels": [label for _, label, _ in columns["moments"]],
        "columns": list(columns),
        "rejects": {key: why for table in tables for key, why in table["rejects"].items()},
        "std": np.sqrt(np.divide(sums["squared_deviations"], sums["count"])).tolist(),
    }
    store.with_suffix(".json").write_text(json.dumps(expected))
    values = {f"{name} {n}": row[2] for name in columns for n, row in enumerate(columns[name])}
    np.savez(store.with_suffix(".npz"), **values)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        make_image_store(folder)
        make_audio_store(folder)
        for store in folder.glob("*.zarr"):
            note_expectations(store)
        with tarfile.open(sys.argv[1], "x:xz") as archive:
            archive.add(folder, ".")
