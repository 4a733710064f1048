"""This module describes a text encoder and its tokenizer from their files alone."""

import os
import posixpath
from dataclasses import replace
from functools import cached_property, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple

from latent_assets.conventions import Conventions
from latent_assets.errors import ModelError, RecipeError
from latent_assets.models.contract import Description, Network
from latent_assets.models.repository import ModelFiles, find_files, usual_weight_names
from latent_assets.models.text.tokenizer import find_tokenizer, transformers_pools_at_the_end
from latent_assets.recipe import TextSettings

if TYPE_CHECKING:
    from latent_assets.models.text.network import Tokenize

# Raise this when a change to the code changes the values.
_CODE_VERSION = 1
# The first version pooled where transformers does. This one is in a fingerprint only if that is
# not the end of the text, so that the columns which were right are kept.
_POOLING_CODE_VERSION = 2

_FAMILIES = {"t5": "t5", "clip": "clip", "clip_text_model": "clip"}
_VOCABULARY_SIZES = {"t5": 32128, "clip": 49408}
_T5_LENGTH = 512


class Shape(NamedTuple):
    """These sizes come from the config, or else from transformers' defaults."""

    width: int
    layers: int
    positions: int | None
    pooled_width: int | None


class TextEncoder:
    """A text encoder gives a row for each token, and then one for the pooled output if it has one.

    All rows are as wide as the wider of those two kinds.
    """

    def __init__(self, settings: TextSettings, strict: bool = False) -> None:
        if not find_spec("transformers"):
            raise RecipeError("`text` needs the extra latent-assets[text]. Install it.")
        self.settings = settings
        subfolders = ("", "text_encoder") if settings.subfolder is None else [settings.subfolder]
        if os.path.isabs(settings.model) and os.path.isfile(settings.model):
            raise ModelError(
                f"{settings.model} is a file, but a text encoder needs its config and tokenizer "
                "too. Give its folder, and choose among the files there with `variant`."
            )
        names = usual_weight_names("model.safetensors", "pytorch_model.bin", settings.variant)
        self.files = files = find_files(settings.model, names, subfolders, settings.revision)
        kind = files.config.get("model_type", "")
        if kind not in _FAMILIES:
            raise ModelError(
                f"{settings.model} is {f'a {kind} model' if kind else 'of no stated type'}. "
                "The text encoders that work are T5's and CLIP's, as transformers saves them."
            )
        self.family = _FAMILIES[kind]
        has_projection = "CLIPTextModelWithProjection" in (files.config.get("architectures") or ())
        self.is_projected = has_projection if settings.projection is None else settings.projection
        self.shape = shape = _shape(files.config, self.family, self.is_projected)
        self.max_length = settings.max_length or shape.positions or _T5_LENGTH
        self._check(shape)
        folder = settings.tokenizer
        if folder is None:
            parent, name = posixpath.split(files.subfolder)
            folder = posixpath.join(parent, name.replace("text_encoder", "tokenizer"))
        self.tokenizer = find_tokenizer(files, folder, self.family, strict)
        text_config = files.config.get("text_config") or files.config
        self.vocabulary_size: int = text_config.get("vocab_size", _VOCABULARY_SIZES[self.family])
        self.description = self._describe(files)
        self.pooled_description = self._describe_pooled(text_config)

    def load(self) -> Network:
        from latent_assets.models.text.network import load_network

        end_of_text = self._loaded_tokenizer.eos_token_id if self.family == "clip" else None
        projection = self.shape.pooled_width if self.is_projected else None
        return load_network(self.files, self.settings, end_of_text, projection)

    def load_tokenizer(self) -> "Tokenize":
        from latent_assets.models.text.network import tokenize

        return partial(tokenize, self._loaded_tokenizer, self.max_length, self.settings.padded)

    @cached_property
    def _loaded_tokenizer(self) -> Any:
        from latent_assets.models.text.network import load_tokenizer

        return load_tokenizer(self.tokenizer, self.family)

    def _check(self, shape: Shape) -> None:
        name, layer = self.settings.name, self.settings.layer
        if shape.positions and self.max_length > shape.positions:
            raise RecipeError(
                f"the max_length of {name} is {self.max_length}, but the model has only "
                f"{shape.positions} positions."
            )
        if layer is not None and not -shape.layers - 1 <= layer <= shape.layers:
            raise RecipeError(f"the layer of {name} is {layer}, but it has {shape.layers} layers.")
        if self.settings.projection and self.family != "clip":
            raise RecipeError(f"projection is for CLIP, but {name} is a T5.")

    def _describe(self, files: ModelFiles) -> Description:
        chosen: Conventions = {
            "family": self.family,
            "max_length": self.max_length,
            "layer": self.settings.layer,
            "padded": self.settings.padded,
            "projection": self.is_projected,
        }
        incidental = ("transformers_version", "dtype", "torch_dtype", "architectures")
        config = {k: v for k, v in files.config.items() if k not in incidental and k[:1] != "_"}
        return Description(
            settings={
                **chosen,
                "config": config,
                "weights": files.digest(),
                "tokenizer": self.tokenizer.digest(),
                "code_version": _CODE_VERSION,
            },
            conventions={"model": files.name, "revision": files.commit, **chosen},
            dimensions=("position", "channel"),
            shape=(None, self.shape.width),
        )

    def _describe_pooled(self, text_config: dict[str, Any]) -> Description | None:
        if not (width := self.shape.pooled_width):
            return None
        settings = self.description.settings
        if not transformers_pools_at_the_end(text_config, self.vocabulary_size, self.tokenizer):
            settings = settings | {"pooling_code_version": _POOLING_CODE_VERSION}
        return replace(self.description, settings=settings, dimensions=("channel",), shape=(width,))


def _shape(config: dict[str, Any], family: str, is_projected: bool) -> Shape:
    if family == "t5":
        return Shape(config.get("d_model", 512), config.get("num_layers", 6), None, None)
    text = config.get("text_config") or config
    width = text.get("hidden_size", 512)
    layers, positions = text.get("num_hidden_layers", 12), text.get("max_position_embeddings", 77)
    pooled_width = config.get("projection_dim", 512) if is_projected else width
    return Shape(width, layers, positions, pooled_width)
