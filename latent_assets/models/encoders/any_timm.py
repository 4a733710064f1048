"""Any timm model's features, with the normalisation and the input size that it was trained on."""

import logging
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from latent_assets.errors import ModelError, RecipeError, suggest
from latent_assets.models.contract import Network
from latent_assets.models.encoders.tokens import WEIGHT_NAMES, Pixels, describe_tokens
from latent_assets.models.repository import ModelFiles, find_files

logger = logging.getLogger(__name__)

# Raise this when a change to the code changes the values.
_CODE_VERSION = 1


class TimmModel:
    def __init__(self, name: str, weights: str | None, input_size: int | None) -> None:
        self._files = _find(name, weights)
        trained = self._files.config["pretrained_cfg"]
        channels, height, width = trained["input_size"]
        if channels != 3 or (height != width and not input_size):
            raise RecipeError(f"timm:{name} takes {channels}x{height}x{width}, not an RGB square.")
        if "QuickGELU" in str(trained.get("notes")) and "quickgelu" not in name:
            logger.warning("timm:%s has the wrong activation. Use its `quickgelu` variant.", name)
        self._name = name
        side = input_size or height
        self._pixels = Pixels(side, list(trained["mean"]), list(trained["std"]), antialias=True)
        self._arguments = dict(self._files.config.get("model_args", {}))
        if trained.get("fixed_input_size"):
            self._arguments["img_size"] = side
        self.description = describe_tokens(
            self._files,
            self._pixels,
            settings={
                "timm": name.partition(".")[0],
                "arguments": self._arguments,
                "code_version": _CODE_VERSION,
            },
            conventions={
                "family": "timm",
                "encoder": f"timm:{name}",
                "tokens": "forward_features in row-major order, without prefix tokens",
            },
        )

    def load(self) -> Network:
        from latent_assets.models.encoders.any_timm_network import load_tokens
        from latent_assets.models.encoders.tokens_network import as_network

        tokens = load_tokens(self._files, self._name, self._arguments, self._pixels.input_side)
        return as_network(self._pixels, tokens)


def _find(name: str, weights: str | None) -> ModelFiles:
    """The files, with a config in timm's layout. timm is slow to import, so it is asked last."""
    files = find_files(weights, WEIGHT_NAMES) if weights else _find_published(name)
    if files.config.get("pretrained_cfg", {}).keys() >= {"input_size", "mean", "std"}:
        return files
    return replace(files, config=files.config | {"pretrained_cfg": _registered(name)})


def _find_published(name: str) -> ModelFiles:
    with suppress(ModelError):
        return find_files(f"timm/{name}", WEIGHT_NAMES, cached_only=True)
    if not (repository := _registered(name)["hf_hub_id"]):
        raise RecipeError(f"timm:{name} has no weights on the hub. Name a checkpoint in `weights`.")
    return find_files(repository, WEIGHT_NAMES)


def _registered(name: str) -> dict[str, Any]:
    import timm

    with suppress(RuntimeError):  # an unknown tag
        if registered := timm.get_pretrained_cfg(name):
            return asdict(registered)
    known = timm.list_pretrained() if "." in name else timm.list_models()
    raise RecipeError(f"timm has no model {name!r}. {suggest(name, known)}")
