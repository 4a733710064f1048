"""The formats `repa` and `edm2` are numbered files, a thousand to a folder, and a `dataset.json`.

Each file of moments holds the mean and the standard deviation. REPA also has the cropped images.
"""

from collections.abc import Callable
from contextlib import closing

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from latent_assets.formats.contract import Format, Rows
from latent_assets.formats.destinations import Destination
from latent_assets.pipeline import stored_crops
from latent_assets.posterior import mean_and_std
from latent_assets.sources import NO_LABEL
from latent_assets.sources.labels import DATASET_JSON
from latent_assets.sources.repa import CROPS, MOMENTS, REPA_VAES


def write_repa(rows: Rows, out: Destination) -> None:
    labels = rows.required_labels()
    with closing(stored_crops(rows.store, rows.options.source)) as crops:
        for row, crop in zip(rows.each(), crops, strict=True):
            with out.open(f"{CROPS}/{_image_name(row)}") as file:
                Image.fromarray(crop).save(file, "PNG", compress_level=0)
            _write_moments(rows, row, out, f"{MOMENTS}/")
    _write_labels(labels, _image_name, out, f"{CROPS}/")
    _write_labels(labels, _moments_name, out, f"{MOMENTS}/")


def write_edm2(rows: Rows, out: Destination) -> None:
    # The format labels all samples or none, and a few missing labels must not drop the others.
    labels = rows.required_labels() if rows.has_labels else rows.labels
    for row in rows.each():
        _write_moments(rows, row, out, "")
    _write_labels(labels, _moments_name, out, "")


def _image_name(row: int) -> str:
    return f"{row // 1000:05d}/img{row:08d}.png"


def _moments_name(row: int) -> str:
    return f"{row // 1000:05d}/img-mean-std-{row:08d}.npy"


def _write_moments(rows: Rows, row: int, out: Destination, folder: str) -> None:
    with out.open(folder + _moments_name(row)) as file:
        np.save(file, np.concatenate(mean_and_std(rows.read(row))))


def _write_labels(
    labels: NDArray[np.int64], name_of: Callable[[int], str], out: Destination, folder: str
) -> None:
    pairs = [(name_of(row), label) for row, label in enumerate(labels.tolist())]
    out.write_json(folder + DATASET_JSON, {"labels": None if NO_LABEL in labels else pairs})


REPA = Format(write_repa, ("repa-256", "repa-512"), other_models=REPA_VAES)
EDM2 = Format(write_edm2, ("edm2-512",), may_be_zip=True)
