"""Each format as its trainer reads it, with the format's own library and nothing of ours."""

import io
import json
import warnings
import zipfile

import numpy as np
import torch
import webdataset
from PIL import Image
from safetensors import safe_open
from torchvision.datasets import DatasetFolder


def _listed(folder):
    return sorted(
        p for p in folder.rglob("*") if p.suffix in {".npy", *Image.registered_extensions()}
    )


def repa(folder):
    """(image, mean and std, label) for each item, paired by position."""
    labels = dict(json.loads((folder / "vae-sd/dataset.json").read_text())["labels"])
    pairs = zip(_listed(folder / "images"), _listed(folder / "vae-sd"), strict=True)
    return [
        (np.array(Image.open(image)), np.load(path), labels[f"{path.parent.name}/{path.name}"])
        for image, path in pairs
    ]


def edm2(path):
    """The arrays, and the labels or None."""
    if path.is_dir():
        files = {str(p.relative_to(path)): p.read_bytes() for p in path.rglob("*") if p.is_file()}
    else:
        with zipfile.ZipFile(path) as archive:
            assert {member.compress_type for member in archive.infolist()} == {zipfile.ZIP_STORED}
            files = {name: archive.read(name) for name in archive.namelist()}
    names = sorted(name for name in files if name.endswith(".npy"))
    labels = json.loads(files["dataset.json"])["labels"]
    arrays = np.stack([np.load(io.BytesIO(files[name])) for name in names])
    return arrays, labels and [dict(labels)[name] for name in names]


def erw(folder):
    """The rows, without those that the trainer takes for repeats, and each file's metadata."""
    rows, metadata = {}, []
    for path in sorted(folder.glob("*latents*_shard*.safetensors")):
        with safe_open(path, "pt") as file:
            metadata.append(file.metadata())
            for row in range(int(file.metadata()["total_size"])):
                tensors = {name: file.get_slice(name)[row : row + 1][0] for name in file.keys()}  # noqa: SIM118
                rows.setdefault((file.metadata()["shard"], row), tensors)
    return list(rows.values()), metadata


def class_tree(folder, suffix):
    """{path: (content, label)}"""
    dataset = DatasetFolder(folder, np.load, extensions=(suffix,), allow_empty=True)
    return {path[len(str(folder)) + 1 :]: dataset[n] for n, (path, _) in enumerate(dataset.samples)}


def sa1b(folder, shard):
    return np.load(folder / "latents" / f"{shard}.npy", allow_pickle=True).item()


def kdiffusion(pattern):
    """(key, latent, label) for each sample."""
    with warnings.catch_warnings(action="ignore"):
        return [
            (
                sample["__key__"],
                torch.load(io.BytesIO(sample["latent.pth"]), weights_only=True),
                int(sample["cls.txt"]),
            )
            for sample in webdataset.WebDataset(pattern, shardshuffle=False)
        ]
