"""This script archives small stores of every kind, which each later release must open.

python scripts/archive_stores.py latent_assets_tests/store/released/NAME.tar.xz [KIND ...]

The stores are written by the package that Python imports, so `PYTHONPATH` can name a checkout of a
release. The values to expect are read with zarr-python, by the reader in docs/format.md.
"""

import json
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import soundfile
import zarr
from PIL import Image

from latent_assets_tests import seeded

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
BUCKET_RECIPE = """
source: captioned
store: buckets.zarr
shard_size: 3
image: {size: 64, crop: bucket, step: 16, flip: true}
vae: {model: "builtin:tiny"}
"""
TEXT_RECIPE = """
source: captioned
store: text.zarr
shard_size: 3
image: {size: 32}
vae: {model: "builtin:tiny"}
text:
  - {name: t5, model: google-t5/t5-small, max_length: 4}
  - {name: clip, model: ./clip, subfolder: text_encoder_2, max_length: 8, padded: true}
"""
PAIRS_RECIPE = """
source: targets
store: pairs.zarr
repeats: true
captions: {several: all}
image: {size: 64, crop: kohya, step: 16, min_side: 32, flip: true}
controls: [{name: depth, folder: depth}, {name: style, folder: style, fit: own, image: {size: 48}}]
mask: masks
vae: {model: "builtin:tiny"}
text: [{name: t5, model: google-t5/t5-small, max_length: 4, padded: true, text_mask: true}]
"""
VIDEO_RECIPE = """
source: videos
store: video.zarr
video: {size: 32, step: 8, frames: [3], fps: 8, clips: consecutive, first_frame: true}
vae: {model: "builtin:tiny"}
min_psnr: 0
"""
CLIPS_RECIPE = """
source: clips
store: clips.zarr
audio: {}
vae: {model: ./oobleck}
min_psnr: 0
"""
IMPORT_RECIPE = """
source: cache
cache_format: npz
store: imported.zarr
image: {size: 32, flip: true}
vae: {model: "builtin:tiny"}
"""


def latent_assets(*arguments: object) -> None:
    subprocess.run([Path(sys.executable).with_name("latent-assets"), *arguments], check=True)


def run(recipe: Path, text: str) -> None:
    recipe.write_text(text)
    latent_assets("run", recipe)


def write_image(path: Path, seed: int, size: tuple[int, int] = (50, 40)) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    Image.fromarray(blocks).resize(size).save(path)


def make_image_store(folder: Path) -> None:
    """The store has two snapshots, a reject, an archive, and a compressed shard of old rows."""
    source, recipe = folder / "images", folder / "images.yaml"
    for seed, name in enumerate(["cat/0.jpg", "cat/1.jpg", "dog/é.png", "dog/2.jpg"]):
        write_image(source / name, seed)
    (source / "dog/empty.jpg").touch()
    with tarfile.open(source / "packed.tar", "w") as archive:
        archive.add(source / "dog/2.jpg", "x.jpg")
    run(recipe, RECIPE)
    write_image(source / "cat/1.jpg", 9)
    run(recipe, RECIPE + "compression: zstd\n")


def make_audio_store(folder: Path) -> None:
    """The store has sequences, in an imported column."""
    with tempfile.TemporaryDirectory() as cache:
        for length in (3, 70):
            moments = np.random.default_rng(length).uniform(0.1, 1, (128, length))
            np.save(f"{cache}/{length}.npy", moments.astype(np.float16))
        options = "--format", "audio-npy", "--preset", "stable-audio"
        latent_assets("import", cache, "--store", folder / "audio.zarr", *options)


def make_bucket_and_text_stores(folder: Path) -> None:
    """The images fill three buckets. One has no caption, and one's caption is cut."""
    sizes = [(64, 64), (128, 40), (70, 70), (48, 100)]
    for seed, size in enumerate(sizes):
        write_image(folder / f"captioned/{seed}.png", seed, size)
    for seed, caption in enumerate(["a cat", "Ein Kätzchen in der Sonne", "a cat"]):
        (folder / f"captioned/{seed}.txt").write_text(caption, "utf-8")
    seeded.save_clip(folder / "clip")
    run(folder / "buckets.yaml", BUCKET_RECIPE)
    run(folder / "text.yaml", TEXT_RECIPE)


def make_clip_store(folder: Path) -> None:
    """The clips go through a narrow VAE, whose weights are archived with them."""
    (folder / "clips").mkdir()
    for seconds in (0.1, 0.25):
        times = np.arange(round(8000 * seconds)) / 8000
        soundfile.write(folder / f"clips/{seconds}.wav", np.sin(3000 * times) / 2, 8000)
    narrow = {"encoder_hidden_size": 2, "decoder_input_channels": 1, "decoder_channels": 1}
    seeded.save_oobleck(folder / "oobleck", channel_multiples=[1] * 5, **narrow)
    run(folder / "clips.yaml", CLIPS_RECIPE)


def make_pair_store(folder: Path) -> None:
    """The samples have two controls, a mask, repeats, and one or two captions."""
    samples = {"2_cat/a": ((64, 64), "a cat\nein Kätzchen"), "1_dog/b": ((96, 48), "a dog")}
    for seed, (stem, (size, captions)) in enumerate(samples.items()):
        for offset, kind in enumerate(["targets", "depth", "masks"]):
            write_image(folder / kind / f"{stem}.png", 10 * seed + offset, size)
        write_image(folder / "style" / f"{stem}.png", seed + 50)
        (folder / "targets" / f"{stem}.txt").write_text(captions, "utf-8")
    run(folder / "pairs.yaml", PAIRS_RECIPE)


def make_video_store(folder: Path) -> None:
    """One video gives two clips, and an image gives a clip of one frame."""
    write_image(folder / "videos/still.png", 0)
    pattern = "-f", "lavfi", "-i", "testsrc=size=64x36:rate=8:duration=1", "-pix_fmt", "yuv420p"
    subprocess.run(["ffmpeg", "-v", "error", *pattern, folder / "videos/bars.mp4"], check=True)
    run(folder / "video.yaml", VIDEO_RECIPE)


def make_imported_image_store(folder: Path) -> None:
    for seed, name in enumerate(["cat/0.jpg.npz", "dog/1.jpg.npz"]):
        (folder / "cache" / name).parent.mkdir(parents=True)
        moments = np.random.default_rng(seed).normal(size=(2, 8, 4, 4)).astype(np.float32)
        np.savez(folder / "cache" / name, moments=moments[0], moments_flip=moments[1])
    run(folder / "imported.yaml", IMPORT_RECIPE)


def note_expectations(store: Path) -> None:
    """Write beside the store what a reader must find in it, as JSON and as NPZ."""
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
        "captions": [c for t in tables for c in t.get("captions") or [None] * len(t["keys"])],
        "columns": list(columns),
        "rejects": {key: why for table in tables for key, why in table["rejects"].items()},
        "std": np.sqrt(np.divide(sums["squared_deviations"], sums["count"])).tolist(),
    }
    store.with_suffix(".json").write_text(json.dumps(expected))
    values = {f"{name} {n}": row[2] for name in columns for n, row in enumerate(columns[name])}
    np.savez(store.with_suffix(".npz"), **values)


MAKERS = {
    "images": make_image_store,
    "audio": make_audio_store,
    "captioned": make_bucket_and_text_stores,
    "clips": make_clip_store,
    "imported": make_imported_image_store,
    "pairs": make_pair_store,
    "video": make_video_store,
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for kind in sys.argv[2:] or MAKERS:
            MAKERS[kind](folder)
        for store in folder.glob("*.zarr"):
            note_expectations(store)
        with tarfile.open(sys.argv[1], "x:xz") as archive:
            archive.add(folder, ".")
