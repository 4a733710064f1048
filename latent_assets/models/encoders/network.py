"""This module builds a vision encoder in timm, loads its weights, and takes its patch tokens."""

import math
import sys
from typing import Any

import timm
import torch
from torch.nn import functional

from latent_assets.errors import ModelError
from latent_assets.models.checkpoints import KeyMap
from latent_assets.models.contract import Network
from latent_assets.models.cpu.linear import faster_linear
from latent_assets.models.cpu.transformer import blocks_side_by_side, faster_block
from latent_assets.models.encoders.families import Encoder, Pixels
from latent_assets.models.repository import ModelFiles
from latent_assets.models.weights import Tensors, load_strictly, misfit, read_weights

_TIMM_KEYS = KeyMap(prefixes=["state_dict.module.", "state_dict.", "model.", "module.", ""])
_FASTER_LAYERS = blocks_side_by_side, faster_block, faster_linear
_PATCH_WEIGHTS = "patch_embed.proj.weight"
_PATCH_WEIGHTS_IN_FILES = (_PATCH_WEIGHTS, "visual.conv1.weight")


class _NormalizeAndResize(torch.nn.Module):
    def __init__(self, fed: Pixels) -> None:
        super().__init__()
        self.mean = torch.nn.Buffer(torch.tensor(fed.mean).view(3, 1, 1))
        self.std = torch.nn.Buffer(torch.tensor(fed.std).view(3, 1, 1))
        self.side, self.antialias = fed.input_side, fed.antialias

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        normalized = (pixels - self.mean) / self.std
        if normalized.shape[-1] == self.side:
            return normalized
        return functional.interpolate(
            normalized, self.side, mode="bicubic", antialias=self.antialias
        )


class _PatchTokens(torch.nn.Module):
    """This layer returns features (B, tokens, channels), without class and register tokens."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.prefix_tokens = getattr(model, "num_prefix_tokens", 0)
        self.has_channels_last = getattr(model, "output_fmt", "NCHW") == "NHWC"

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        features: torch.Tensor = self.model.forward_features(pixels)
        if features.ndim == 3:
            return features[:, self.prefix_tokens :]
        return (features if self.has_channels_last else features.permute(0, 2, 3, 1)).flatten(1, 2)


def load_repa_vit(files: ModelFiles, encoder: Encoder, fed: Pixels) -> Network:
    """Load one of REPA's encoders, from weights in any layout that it is published in."""
    heads: dict[str, Any] = {"num_heads": encoder.heads} if encoder.heads else {}
    with torch.device("meta"):
        vit = timm.create_model(
            encoder.architecture, img_size=fed.input_side, num_classes=0, **heads
        )
    tensors = read_weights(files, encoder.family.keys)
    _join_attention_inputs(tensors)
    tensors = _converted(tensors, vit, files.name)
    load_strictly(vit, {n: t for n, t in tensors.items() if not n.startswith("head.")}, files.name)
    if not encoder.family.final_norm:
        vit.norm = torch.nn.Identity()
    return Network(_NormalizeAndResize(fed), _PatchTokens(vit), cpu_substitutes=_FASTER_LAYERS)


def _join_attention_inputs(tensors: Tensors) -> None:
    for query in [name for name in tensors if ".query." in name]:
        parts = [query.replace("query", part) for part in ("query", "key", "value")]
        if all(part in tensors for part in parts):
            tensors[query.replace("query", "qkv")] = torch.cat([tensors.pop(p) for p in parts])


def load_timm_model(
    files: ModelFiles, name: str, arguments: dict[str, Any], fed: Pixels
) -> Network:
    """Build any timm model and load it strictly, which timm's own loader does not always do."""
    # We cannot build on the meta device, as many models compute buffers that no checkpoint holds.
    try:
        model: Any = timm.create_model(name.partition(".")[0], **arguments)
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise ModelError(
            f"timm cannot build {name} ({error}). Check its name and `input_size`."
        ) from error
    tensors = _converted(read_weights(files, _TIMM_KEYS), model, files.name)
    load_strictly(model, _with_own_classifier(tensors, model), files.name)
    tokens = _PatchTokens(model)
    _find_layout(tokens, name, fed.input_side)
    return Network(_NormalizeAndResize(fed), tokens, cpu_substitutes=_FASTER_LAYERS)


def _with_own_classifier(tensors: Tensors, model: Any) -> Tensors:
    """Ignore the checkpoint's classifier head, which never runs, and keep the initial one."""
    named = model.pretrained_cfg.get("classifier") or ()
    prefixes = tuple(f"{name}." for name in ([named] if isinstance(named, str) else named))
    kept = {name: tensor for name, tensor in tensors.items() if not name.startswith(prefixes)}
    return kept | {n: tensor for n, tensor in model.state_dict().items() if n.startswith(prefixes)}


@torch.inference_mode()
def _find_layout(tokens: _PatchTokens, name: str, side: int) -> None:
    """Probe the features' layout, since a wrong guess would store positions as channels."""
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
        # Some models have a class token that `num_prefix_tokens` does not count.
        has_class_token = any("cls_token" in key for key in tokens.model.state_dict())
        tokens.prefix_tokens = tokens.prefix_tokens or int(
            has_class_token and _is_grid(shape[1] - 1)
        )
        if not _is_grid(shape[1] - tokens.prefix_tokens):
            raise ModelError(f"timm:{name} gives {shape[1]} tokens, which are no grid of patches.")


def _is_grid(tokens: int) -> bool:
    return tokens > 1 and math.isqrt(tokens) ** 2 == tokens


def _converted(tensors: Tensors, model: Any, name: str) -> Tensors:
    """Have timm convert weights from an older layout, and resize their position embeddings.

    timm resizes them with antialiasing, as REPA does. transformers does not, and is 8 to 15% off.
    """
    # Each of timm's model files has a function of this name, if it needs one.
    convert = getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None)
    if convert is None:
        return tensors
    _check_patches(tensors, model, name)
    try:
        return dict(convert(tensors, model))
    except (KeyError, RuntimeError, ValueError) as error:
        raise misfit(name, str(error)) from error


def _check_patches(tensors: Tensors, model: Any, name: str) -> None:
    """Reject weights with another patch size, which timm would resample into a different model."""
    if (ours := model.state_dict().get(_PATCH_WEIGHTS)) is None:
        return
    for theirs in (tensors[key] for key in _PATCH_WEIGHTS_IN_FILES if key in tensors):
        if theirs.ndim == ours.ndim and theirs.shape[2:] != ours.shape[2:]:
            raise misfit(
                name, f"their patches have {theirs.shape[-1]} pixels, not {ours.shape[-1]}"
            )
