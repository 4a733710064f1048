"""The formats `npz` and `audio-npy` are the caches of MAR and EVA, with a file for each sample.

Their trainers take a sample's label from the rank of its top folder in sorted order.
"""

import posixpath

import numpy as np

from latent_assets.errors import ExportError, abridge, get_logger
from latent_assets.formats.contract import Format, Rows
from latent_assets.formats.destinations import Destination
from latent_assets.formats.needs import needs_mirror_images

logger = get_logger(__name__)

_MAX_CLASSES = 10**6
_MAX_NAME_BYTES = 255


def write_npz(rows: Rows, out: Destination) -> None:
    names = _make_class_folders(rows, out, ".npz")
    for row in rows.each():
        plain = rows.read(row).astype(np.float32)
        mirrored = rows.read(row, "moments_flip").astype(np.float32)
        with out.open(names[row]) as file:
            np.savez(file, moments=plain, moments_flip=mirrored)


def write_audio_npy(rows: Rows, out: Destination) -> None:
    names = _make_class_folders(rows, out, ".npy")
    for row in rows.each():
        with out.open(names[row]) as file:
            np.save(file, np.ascontiguousarray(rows.as_float16(row, rows.read(row))))


def _make_class_folders(rows: Rows, out: Destination, suffix: str) -> list[str]:
    """Return each row's path. Even an empty class gets a folder, so that no label shifts."""
    if not rows.has_labels:
        logger.warning("The samples have no labels, but this format's trainer reads class folders.")
        paths = [_safe_path(key) for key in rows.keys]
    else:
        labels, folders = rows.required_labels().tolist(), _folder_names(rows)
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
            f"{folders[label]}/{_safe_path(key).removeprefix(f'{folders[label]}/')}"
            for key, label in zip(rows.keys, labels, strict=True)
        ]
    names = [posixpath.splitext(path)[0] + suffix for path in paths]
    rows.refuse_collisions(enumerate(names))
    return names


def _folder_names(rows: Rows) -> list[str]:
    """Return a folder's name for each label, such that the names sort as the labels do."""
    classes, count = rows.store.classes, int(rows.labels.max()) + 1
    are_folder_names = all(map(_is_folder_name, classes))
    if len(classes) >= count and are_folder_names and classes == sorted(set(classes)):
        return classes
    if count > _MAX_CLASSES:
        raise ExportError(
            f"the label {count - 1:,} would take as many class folders. "
            "Renumber the labels with `label_map`."
        )
    return [str(label).zfill(len(str(count - 1))) for label in range(count)]


def _is_folder_name(name: str) -> bool:
    """Tell whether a class's name, which may be any text, can be the name of one folder."""
    is_one_part = name not in ("", ".", "..") and not {"/", "\0"}.intersection(name)
    return is_one_part and len(name.encode(errors="replace")) <= _MAX_NAME_BYTES


def _safe_path(key: str) -> str:
    """Keep a path inside the export, as an archive's member may be `../x.jpg` or `/x.jpg`."""
    return "/".join("__" if part == ".." else part for part in key.split("/") if part)


NPZ = Format(write_npz, ("mar-256",), subfolder="{split}", unmet_needs=needs_mirror_images)
AUDIO_NPY = Format(write_audio_npy, ("stable-audio",), subfolder="{split}", media=("audio",))
