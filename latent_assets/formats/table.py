"""This module lists the export formats.

A new format is a module in `writers/` that defines a `Format`, and a line in `FORMATS`. The tests
in `latent_assets_tests/formats/test_contract.py` then cover it.
"""

from latent_assets.errors import RecipeError, suggest
from latent_assets.formats.contract import Format
from latent_assets.formats.writers import (
    class_folders,
    kohya,
    lightningdit,
    musubi,
    repa,
    sa1b,
    safetensors_shards,
    webdataset_shards,
)

FORMATS = {
    "repa": repa.REPA,
    "edm2": repa.EDM2,
    "safetensors": safetensors_shards.SAFETENSORS,
    "npz": class_folders.NPZ,
    "audio-npy": class_folders.AUDIO_NPY,
    "sa1b-npy": sa1b.SA1B_NPY,
    "webdataset": webdataset_shards.WEBDATASET,
    "kohya": kohya.KOHYA,
    "musubi": musubi.MUSUBI,
    "lightningdit": lightningdit.LIGHTNINGDIT,
}


def find_format(name: str) -> Format:
    if name not in FORMATS:
        raise RecipeError(f"there is no format {name!r}. {suggest(name, FORMATS)}")
    return FORMATS[name]
