"""These helpers make a fine-tuner's small dataset, and stores of it for kohya and musubi."""

import shutil

import numpy as np
import yaml
from PIL import Image

import latent_assets as la
from latent_assets.recipe import preset_settings
from latent_assets_tests.datasets import Project, encoded, picture, write_files
from latent_assets_tests.seeded import save_clip

SIZES = {
    "10_sks dog/wide.jpg": (192, 108),
    "10_sks dog/wide_1.png": (50, 90),
    "2_cat/wide.jpg": (70, 70),
}
CAPTIONS = {
    "10_sks dog/wide.txt": b"a dog\nthe same dog\n",
    "2_cat/wide.txt": "K\xe4tzchen".encode(),
}
KOHYA_IMAGE = {"size": 64, "step": 32, "min_side": 32, "max_side": 128}


def photos(seed=0):
    """Return the images' files. The PNG is opaque at its top, and clear at its bottom."""
    files = {}
    for number, (name, size) in enumerate(SIZES.items()):
        image = picture(seed + number).resize(size)
        if name.endswith(".png"):
            image.putalpha(Image.linear_gradient("L").rotate(180).resize(size))
        files[name] = encoded(image, "PNG" if name.endswith(".png") else "JPEG")
    return files


def fine_tuning_project(folder, vae, **settings):
    project = Project(folder, vae)
    shutil.rmtree(project.source)
    project.files = photos() | CAPTIONS
    write_files(project.source, project.files)
    project.settings |= {"shard_size": 2, "precision": "float32"} | settings
    return project


def save_two_clips(folder):
    """Save text encoders that lie where SDXL's do."""
    save_clip(folder, pad_token="<|endoftext|>", hidden_size=8)
    for name in ("text_encoder", "tokenizer"):
        (folder / f"{name}_2").rename(folder / name)
    save_clip(folder)
    return folder


def text_of(preset, model):
    return [entry | {"model": str(model)} for entry in preset_settings(preset)["text"]]


def noise_in(latents, moments):
    """Return by how many standard deviations each value of a draw lies from its mean."""
    mean, log_variance = np.split(moments.astype(np.float64), 2)
    return (latents - mean) / np.exp(log_variance / 2)


def assert_is_standard_normal(*parts):
    noise = np.concatenate([part.ravel() for part in parts])
    assert abs(noise.mean()) < 4 / noise.size**0.5
    assert abs(noise.std() - 1) < 3 / noise.size**0.5


def lines_that_would_fit(project, format, **options):
    """Export a store that must be refused, and return the error's recipe lines as settings."""
    try:
        la.export(project.store, format, project.folder / "refused", progress=False, **options)
    except (la.ExportError, la.RecipeError) as error:
        lines = str(error).partition("run it again:\n")[2]
    assert not (project.folder / "refused").exists()
    return yaml.safe_load(lines)
