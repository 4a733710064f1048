"""The table of formats."""

from collections.abc import Callable
from typing import NamedTuple

from latent_assets.errors import RecipeError, suggest
from latent_assets.formats.class_trees import write_audio_npy, write_npz
from latent_assets.formats.contract import Rows
from latent_assets.formats.destinations import Destination
from latent_assets.formats.numbered import write_edm2, write_repa
from latent_assets.formats.sa1b import write_sa1b
from latent_assets.formats.safetensors_shards import write_safetensors
from latent_assets.formats.webdataset_shards import write_webdataset
from latent_assets.sources.repa import REPA_VAES


class Format(NamedTuple):
    write: Callable[[Rows, Destination], None]
    presets: tuple[str, ...]
    """Those that make what its trainer is used to."""
    subfolder: str = ""
    """Where its script puts it, below the output folder."""
    default_split: str = ""
    other_models: tuple[str, ...] = ()
    """What its script offers, beside the presets' models."""
    may_be_zip: bool = False
    has_features: bool = False


_REPA = ("repa-256", "repa-512")

FORMATS = {
    "repa": Format(write_repa, _REPA, other_models=REPA_VAES),
    "edm2": Format(write_edm2, ("edm2-512",), may_be_zip=True),
    "safetensors": Format(
        write_safetensors, _REPA, "{split}_{size}", "train", REPA_VAES, has_features=True
    ),
    "npz": Format(write_npz, ("mar-256",), "{split}"),
    "audio-npy": Format(write_audio_npy, ("stable-audio",), "{split}"),
    "sa1b-npy": Format(write_sa1b, ("sdxl-1024",), "latents"),
    "webdataset": Format(
        write_webdataset, ("kdiffusion-512",), other_models=("sdxl-vae-fp16-fix",)
    ),
}


def find_format(name: str) -> Format:
    if name not in FORMATS:
        raise RecipeError(f"there is no format {name!r}. {suggest(name, FORMATS)}")
    return FORMATS[name]
