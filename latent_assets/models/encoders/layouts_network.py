"""Has timm convert weights from an older layout, and resize their positions."""

import sys
from typing import Any

from latent_assets.models.weights import Tensors, misfit

_PATCH_WEIGHTS = "patch_embed.proj.weight"
_PATCH_WEIGHTS_IN_FILES = (_PATCH_WEIGHTS, "visual.conv1.weight")


def converted(tensors: Tensors, model: Any, name: str) -> Tensors:
    """Positions are antialiased, as in REPA. transformers does not do so, and is 8 to 15% off."""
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
    """timm would resize them to fit, which makes another model."""
    if (ours := model.state_dict().get(_PATCH_WEIGHTS)) is None:
        return
    for theirs in (tensors[key] for key in _PATCH_WEIGHTS_IN_FILES if key in tensors):
        if theirs.ndim == ours.ndim and theirs.shape[2:] != ours.shape[2:]:
            raise misfit(
                name, f"their patches have {theirs.shape[-1]} pixels, not {ours.shape[-1]}"
            )
