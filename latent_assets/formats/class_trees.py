"""MAR's and EVA's caches: a file for each sample, labelled by the rank of its top folder."""

import logging
import posixpath

import numpy as np

from latent_assets.errors import ExportError, abridge
from latent_assets.formats.contract import Rows
from latent_assets.formats.destinations import Destination
from latent_assets.sources import NO_LABEL

logger = logging.getLogger(__name__)

_MAX_CLASSES = 10**6


def write_npz(rows: Rows, out: Destination) -> None:
    if "moments_flip" not in rows.store.columns:
        raise ExportError(
            "this format's trainers need the mirrored moments too. "
            "Set `image.flip: true` and run the recipe again."
        )
    names = _lay_out(rows, out, ".npz")
    for row in rows.each():
        plain, mirrored = (
            rows.read(row, c).astype(np.float32) for c in ("moments", "moments_flip")
        )
        with out.open(names[row]) as file:
            np.savez(file, moments=plain, moments_flip=mirrored)


def write_audio_npy(rows: Rows, out: Destination) -> None:
    names = _lay_out(rows, out, ".npy")
    for row in rows.each():
        with out.open(names[row]) as file:
            np.save(file, np.ascontiguousarray(rows.as_float16(row, rows.read(row))))


def _lay_out(rows: Rows, out: Destination, suffix: str) -> list[str]:
    """Each row's path. Every class gets its folder, so that an empty one shifts no label."""
    if (rows.labels == NO_LABEL).all():
        logger.warning("The samples have no labels, but this format's trainer reads class folders.")
        paths = [_inside(key) for key in rows.keys]
    else:
        labels, folders = rows.required_labels().tolist(), _class_folders(rows)
        for folder in folders:
            out.make_folder(folder)
        if empty := set(range(len(folders))) - set(labels):
            listed = abridge(folders[label] for label in sorted(empty))
            logger.warning(
                "These classes have no samples: %s. Their folders keep the labels in place, but "
                "torchvision refuses empty ones. `label_map` can close the gaps.",
                listed,
            )
        paths = [
            f"{folders[label]}/{_inside(key).removeprefix(f'{folders[label]}/')}"
            for key, label in zip(rows.keys, labels, strict=True)
        ]
    names = [posixpath.splitext(path)[0] + suffix for path in paths]
    rows.refuse_collisions(enumerate(names))
    return names


def _class_folders(rows: Rows) -> list[str]:
    """Names whose sorted order is that of the labels."""
    classes, count = rows.store.classes, int(rows.labels.max()) + 1
    if len(classes) >= count and classes == sorted(classes):
        return classes
    if count > _MAX_CLASSES:
        raise ExportError(
            f"the label {count - 1:,} would take as many class folders. "
            "Renumber the labels with `label_map`."
        )
    return [str(label).zfill(len(str(count - 1))) for label in range(count)]


def _inside(key: str) -> str:
    """An archive's member may be named `../x.jpg` or `/x.jpg`."""
    return "/".join("__" if part == ".." else part for part in key.split("/") if part)
