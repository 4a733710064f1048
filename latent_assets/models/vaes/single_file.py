"""This module infers the config of a KL autoencoder that comes as one file without a config.

The file may hold the VAE alone or a whole model. The architecture follows from the tensors' shapes.
The scaling is what the file's tensors or metadata state, or else a guess.
"""

import re
from collections.abc import Collection
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from latent_assets.errors import ModelError, get_logger
from latent_assets.models.checkpoints import read_metadata, read_vector, tensor_shapes
from latent_assets.models.repository import ModelFiles
from latent_assets.models.vaes import families
from latent_assets.models.vaes.families import SCALING_KEYS, scaling_in
from latent_assets.models.vaes.kl_keys import KL_KEYS
from latent_assets.recipe import VaeSettings
from latent_assets.recipe.user_files import parse_json

logger = get_logger(__name__)

# An architecture is identified by its numbers of levels and of latent channels.
_SD, _KL_16 = (4, 4), (5, 16)
# SD and SDXL have VAEs of the same shape, but a full checkpoint's text encoders tell them apart.
_SCALE_BY_NEIGHBOUR = {
    "conditioner.embedders.": families.SDXL_SCALE,
    "cond_stage_model.": families.SD_SCALE,
}
# This table gives diffusers' config key for each name that a file may use. Latent diffusion saves
# `scale_factor` if it measured the scale in training. The `edm` pair is Playground v2.5's.
_KEYS_BY_NAME = {key: key for key in sorted(SCALING_KEYS)} | {
    "scale_factor": "scaling_factor",
    "edm_mean": "latents_mean",
    "edm_std": "latents_std",
}
# EDM scales standardised latents to this standard deviation, which it calls `sigma_data`.
_EDM_SCALE = 0.5
# These keys are the only part of the architecture that the tensors' shapes do not reveal.
_HIDDEN_KEYS = ("norm_num_groups", "act_fn", "batch_norm_eps")
_PER_CHANNEL = {"latents_mean", "latents_std"}


def infer_config(files: ModelFiles, settings: VaeSettings, step: int | None) -> dict[str, Any]:
    """Return the diffusers config that the file states, or else that its tensors imply.

    The sides of all crops are multiples of `step`, which is None if no image is to be encoded.
    """
    in_file = tensor_shapes(path := files.weights[0])
    shapes = {ours: in_file[theirs] for theirs, ours in KL_KEYS.resolve(in_file).items()}

    def numbers(pattern: str) -> set[int]:
        return {int(found[1]) for name in shapes if (found := re.match(pattern, name))}

    try:
        levels = max(numbers(r"encoder\.down_blocks\.(\d+)")) + 1
        layers = max(numbers(r"encoder\.down_blocks\.\d+\.resnets\.(\d+)")) + 1
        widths = [
            shapes[f"encoder.down_blocks.{n}.resnets.0.conv1.weight"][0] for n in range(levels)
        ]
        in_channels = shapes["encoder.conv_in.weight"][1]
        channels = shapes["encoder.conv_out.weight"][0] // 2
    except (KeyError, ValueError, IndexError):
        raise ModelError(
            f"{files.name} holds no whole encoder of a KL autoencoder. Give MAR's kl16.ckpt, "
            "a Stable Diffusion checkpoint or its VAE, or a diffusers folder, as audio needs."
        ) from None
    # A known architecture gets its usual layers, so that a file which lacks them is refused.
    attending = numbers(r"encoder\.down_blocks\.(\d+)\.attentions")
    if (levels, channels) == _KL_16:
        attending.add(levels - 1)
    # In a whole model's file, unlabelled keys may describe another part, such as the denoiser.
    stated = _config_in_metadata(path, with_unlabelled=not KL_KEYS.prefix_in(in_file))
    config = {
        "_class_name": families.KL,
        "in_channels": in_channels,
        "down_block_types": [
            "AttnDownEncoderBlock2D" if level in attending else "DownEncoderBlock2D"
            for level in range(levels)
        ],
        "block_out_channels": widths,
        "layers_per_block": layers,
        "latent_channels": channels,
        "use_quant_conv": "quant_conv.weight" in shapes or (levels, channels) in (_SD, _KL_16),
        **{key: stated[key] for key in _HIDDEN_KEYS if key in stated},
    }
    if _is_flux_2(in_file, (levels, channels), settings, step):
        return config | {"_class_name": families.FLUX_2}
    config |= _stated_scaling(path, in_file, channels, settings)
    if "scaling_factor" not in config:
        config["scaling_factor"] = _guess_scale((levels, channels), in_file, settings)
    return config


def _is_flux_2(
    shapes: dict[str, tuple[int, ...]],
    architecture: tuple[int, int],
    settings: VaeSettings,
    step: int | None,
) -> bool:
    """Say whether the latents are to be scaled by a batch norm of patches that the file holds."""
    if (mean := shapes.get(KL_KEYS.prefix_in(shapes) + families.BATCH_NORM[0])) is None:
        return False
    levels, channels = architecture
    patch = families.FOLD * 2 ** (levels - 1)
    if given := scaling_in(settings):
        reason = f"vae.{min(given)} is set. Leave that out to scale the latents as FLUX.2 does"
    elif mean != (families.FOLD**2 * channels,):
        reason = "it is not one of 2x2 patches. Set vae.latents_mean and vae.latents_std"
    elif step is None:
        reason = "the latents are imported. Encode the images to scale them as FLUX.2 does"
    elif step % patch:
        fix = "Change image.size or image.step"
        reason = f"the crops' sides are not all multiples of {patch}. {fix}"
    else:
        return True
    logger.warning("The batch norm of %s is not used, because %s.", settings.model, reason)
    return False


def _guess_scale(
    architecture: tuple[int, int], names: Collection[str], settings: VaeSettings
) -> float | None:
    if architecture != _SD:
        return families.MAR_SCALE if architecture == _KL_16 else None
    for neighbour, scale in _SCALE_BY_NEIGHBOUR.items():
        if any(neighbour in name for name in names):
            return scale
    if given := settings.scaling_factor or settings.assumed_scaling_factor:
        return given
    logger.warning(
        "%s does not state its scale, so it is taken as SD 1.x's, %s. "
        "Set vae.scaling_factor; SDXL's is %s.",
        *(settings.model, families.SD_SCALE, families.SDXL_SCALE),
    )
    return families.SD_SCALE


def _stated_scaling(
    path: Path, names: Collection[str], channels: int, settings: VaeSettings
) -> dict[str, Any]:
    """Return the scaling keys that the file states and the recipe does not replace.

    `names` are the file's tensor names. If any value is invalid, the result is empty.
    """
    found = _config_in_metadata(path, with_unlabelled=True) | _tensors_around_the_vae(path, names)
    stated = {
        key: found[name] for name, key in _KEYS_BY_NAME.items() if found.get(name) is not None
    }
    if stated.keys() & _PER_CHANNEL:
        stated.setdefault("scaling_factor", _EDM_SCALE if "edm_std" in found else 1.0)
    replaced = set(scaling_in(settings))
    if "shift_factor" in replaced:  # A reader would prefer the file's mean to the recipe's shift.
        replaced |= _PER_CHANNEL
    kept = {key: value for key, value in stated.items() if key not in replaced}
    try:
        if len(kept.keys() & _PER_CHANNEL) == 1:
            raise ValueError("states only one of the latents' mean and standard deviation")
        return {key: _checked(key, value, channels) for key, value in kept.items()}
    except ValueError as flaw:
        keys = kept.keys() | (_PER_CHANNEL if kept.keys() & _PER_CHANNEL else set())
        fix = " and ".join(f"vae.{key}" for key in sorted(keys))
        logger.warning("%s %s, so the scaling in it is not used. Set %s.", path, flaw, fix)
        return {}


def _tensors_around_the_vae(path: Path, names: Collection[str]) -> dict[str, Any]:
    """Return the scaling tensors of the VAE or its parent modules. The innermost one wins."""
    parts = KL_KEYS.prefix_in(names).split(".")
    prefixes = ["".join(f"{part}." for part in parts[:depth]) for depth in range(len(parts))]
    found: dict[str, Any] = {}
    for prefix, name in product(prefixes, _KEYS_BY_NAME):
        if prefix + name in names:
            try:
                found[name] = read_vector([path], prefix + name).tolist()
            except ModelError:  # A file that was converted to float8 may have these in float8 too.
                found[name] = "a tensor that cannot be read"
    return found


def _config_in_metadata(path: Path, with_unlabelled: bool) -> dict[str, Any]:
    """Return the metadata's values, and those of the JSON in its `config`, which ComfyUI reads.

    A value is labelled as the VAE's if it is under the key `vae`, or beside a VAE's class name.
    """
    metadata: dict[str, Any] = {key: _parsed(text) for key, text in read_metadata(path).items()}
    unlabelled = metadata if with_unlabelled else {}
    if not isinstance(config := metadata.get("config"), dict):
        return unlabelled
    if isinstance(config.get("vae"), dict):
        return unlabelled | dict(config["vae"])
    class_name = config.get("_class_name")
    is_used = "Autoencoder" in str(class_name) if class_name else with_unlabelled
    return unlabelled | (config if is_used else {})


def _parsed(text: str) -> object:
    try:
        return parse_json(text)
    except (TypeError, ValueError):
        return text


def _checked(key: str, value: Any, channels: int) -> float | list[float]:
    count = channels if key in _PER_CHANNEL else 1
    lowest = 0 if key in ("scaling_factor", "latents_std") else -np.inf
    try:
        numbers = np.asarray(value, np.float64).ravel()
    except (TypeError, ValueError):
        numbers = np.empty(0)
    if len(numbers) != count or not np.all((lowest < numbers) & (numbers < np.inf)):
        kind = "positive" if lowest == 0 else "finite"
        noun = "numbers" if count > 1 else "number"
        raise ValueError(f"states {value!r:.80} as its {key}, which must be {count} {kind} {noun}")
    return [float(number) for number in numbers] if key in _PER_CHANNEL else float(numbers[0])
