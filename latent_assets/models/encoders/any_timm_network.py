"""Builds any timm model and loads it strictly, which timm's own loader does not always do."""

import math
from typing import Any

import timm
import torch

from latent_assets.errors import ModelError
from latent_assets.models.encoders.layouts_network import converted
from latent_assets.models.encoders.tokens_network import PatchTokens
from latent_assets.models.keys import KeyMap
from latent_assets.models.repository import ModelFiles
from latent_assets.models.weights import Tensors, load_strictly, read_weights

_KEYS = KeyMap(prefixes=["state_dict.module.", "state_dict.", "model.", "module.", ""])


def load_tokens(files: ModelFiles, name: str, arguments: dict[str, Any], side: int) -> PatchTokens:
    # Not on the meta device: many models compute buffers that no checkpoint holds.
    try:
        model: Any = timm.create_model(name.partition(".")[0], **arguments)
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise ModelError(
            f"timm cannot build {name} ({error}). Check its name and `input_size`."
        ) from error
    tensors = converted(read_weights(files, _KEYS), model, files.name)
    load_strictly(model, _with_own_classifier(tensors, model), files.name)
    tokens = PatchTokens(model)
    _find_layout(tokens, name, side)
    return tokens


def _with_own_classifier(tensors: Tensors, model: Any) -> Tensors:
    """It never runs, so the weights may have one of any size, or none."""
    named = model.pretrained_cfg.get("classifier") or ()
    prefixes = tuple(f"{name}." for name in ([named] if isinstance(named, str) else named))
    kept = {name: tensor for name, tensor in tensors.items() if not name.startswith(prefixes)}
    return kept | {n: tensor for n, tensor in model.state_dict().items() if n.startswith(prefixes)}


@torch.inference_mode()
def _find_layout(tokens: PatchTokens, name: str, side: int) -> None:
    """timm does not promise a layout, and a wrong guess would store positions as channels."""
    pixels = torch.zeros(1, 3, side, side)
    try:
        features = tokens.model.forward_features(pixels)
    except (AssertionError, RuntimeError, ValueError) as error:
        raise ModelError(f"timm:{name} fails at {side} px ({error}). Set `input_size`.") from error
    width = tokens.model.num_features
    shape = tuple(features.shape) if isinstance(features, torch.Tensor) else ()
    if len(shape) == 4 and (shape[1] == width) != (shape[3] == width):
        tokens.has_channels_last = shape[3] == width
    if len(shape) not in (3, 4) or tokens(pixels).shape[-1] != width:
        raise ModelError(f"timm:{name} gives no single map or sequence of {width} channels.")
    if len(shape) == 3:
        # Some have a class token without counting it.
        has_class_token = any("cls_token" in key for key in tokens.model.state_dict())
        tokens.prefix_tokens = tokens.prefix_tokens or int(
            has_class_token and _is_grid(shape[1] - 1)
        )
        if not _is_grid(shape[1] - tokens.prefix_tokens):
            raise ModelError(f"timm:{name} gives {shape[1]} tokens, which are no grid of patches.")


def _is_grid(tokens: int) -> bool:
    return tokens > 1 and math.isqrt(tokens) ** 2 == tokens
