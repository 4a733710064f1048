"""This module describes the CLIP encoder on which Wan 2.1's image-to-video model is conditioned.

The encoder comes from a diffusers pipeline, and is fed by that pipeline's own image processor.
`wan-clip-original` resizes as musubi-tuner's copy of Wan's own code does, with no antialiasing.
"""

from importlib.util import find_spec
from pathlib import Path

from latent_assets.conventions import Conventions
from latent_assets.errors import ModelError, RecipeError
from latent_assets.models.contract import Description, Network
from latent_assets.models.repository import (
    find_files,
    open_repository,
    read_json,
    usual_weight_names,
)

WAN_CLIP, WAN_CLIP_ORIGINAL = "wan-clip", "wan-clip-original"

# Bump this version when a code change alters the computed values.
_CODE_VERSION = 1
_PUBLISHED = "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers"
_PROCESSOR = "image_processor/preprocessor_config.json"
_ARCHITECTURE = (
    *("hidden_size", "image_size", "patch_size", "num_hidden_layers"),
    *("num_attention_heads", "hidden_act", "layer_norm_eps"),
)


class WanClip:
    """This model gives the penultimate hidden states, which are (257, 1280) for the ViT-H."""

    def __init__(self, name: str, weights: str | None) -> None:
        self._name = name
        if not find_spec("transformers"):
            raise RecipeError(f"{name} needs the extra latent-assets[text]. Install it.")
        location = weights or _PUBLISHED
        if Path(location).is_absolute() and Path(location).is_file():
            raise RecipeError(
                f"the weights of {name} are the file {location}. Name a pipeline that has the "
                f"folders image_encoder and image_processor, such as {_PUBLISHED}."
            )
        names = usual_weight_names("model.safetensors", "pytorch_model.bin", variant=None)
        self._files = files = find_files(location, names, ["image_encoder"])
        found = open_repository(location, None, files.commit).require([[_PROCESSOR]])
        self._processor = read_json(found[_PROCESSOR])
        if files.config.get("model_type") != "clip_vision_model":
            raise ModelError(f"the image_encoder of {location} is no CLIP. Use {_PUBLISHED}.")
        if lacking := [key for key in _ARCHITECTURE if key not in files.config]:
            raise ModelError(f"the config of {location} lacks {lacking[0]!r}. Fetch it again.")
        config = {key: files.config[key] for key in _ARCHITECTURE}
        side = config["image_size"] // config["patch_size"]
        settings = {
            "architecture": name,
            "config": config,
            "processor": self._processor,
            "weights": files.digest(),
            "code_version": _CODE_VERSION,
        }
        conventions: Conventions = {
            "model": location,
            "revision": files.commit,
            "family": "clip",
            "encoder": name,
            "pixel_range": [0, 1],
            "tokens": "the class token, and then patches in row-major order, before the last layer",
            "output": "class_and_patches",
            "grid": [side, side],
        }
        shape = 1 + side**2, config["hidden_size"]
        self.description = Description(settings, conventions, ("token", "channel"), shape)

    def load(self) -> Network:
        from latent_assets.models.encoders.wan_clip_network import load_wan_clip

        return load_wan_clip(self._files, self._processor, self._name == WAN_CLIP_ORIGINAL)
