"""This module describes a text encoder and its tokenizer from their files, without torch."""

import os
import posixpath
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, cast

from latent_assets.conventions import Conventions
from latent_assets.errors import ModelError, RecipeError
from latent_assets.models.checkpoints import KeyMap
from latent_assets.models.contract import Description, Network
from latent_assets.models.repository import ModelFiles, configured, find_files, usual_weight_names
from latent_assets.models.text.architectures import (
    FAMILIES,
    VISION_TOWER,
    WITH_VISION,
    Checkpoint,
)
from latent_assets.models.text.prompts import prompt_format
from latent_assets.models.text.tokenizer_files import (
    CHAT_TEMPLATE,
    IMAGE_PROCESSOR_FILES,
    PROCESSORS_CHAT_TEMPLATE,
    find_tokenizer,
    transformers_pools_at_the_end,
)
from latent_assets.recipe import TextSettings

if TYPE_CHECKING:
    from latent_assets.models.text.tokenizing import PromptTokenizer

# Bump this version when a code change alters the computed values.
_CODE_VERSION = 1
# Version 1 pooled at the same token as transformers. Version 2 enters a fingerprint only if that
# token is not the end-of-text token, so that columns that were already correct stay valid.
_POOLING_CODE_VERSION = 2

# These config keys give the width, the layers and the vocabulary, with transformers' defaults.
_SIZES = {
    "t5": {"d_model": 512, "num_layers": 6, "vocab_size": 32128},
    "clip": {"hidden_size": 512, "num_hidden_layers": 12, "vocab_size": 49408},
}
_USUAL_LENGTH = 512
# While the precision of a T5 or a CLIP is chosen, the device holds it in float32 and in 16 bits.
_BYTES_IN_TWO_TYPES = 4 + 2
_T5_AND_CLIP_KEYS = KeyMap(wanted=r"(?!decoder\.|lm_head\.|vision_model\.)")


class TextEncoder:
    """A text encoder gives a row for each token, and then one for the pooled output if it has one.

    All rows are zero-padded to the larger of the stored states' width and the pooled width.
    """

    def __init__(self, settings: TextSettings, strict: bool = False) -> None:
        if not find_spec("transformers"):
            raise RecipeError("`text` needs the extra latent-assets[text]. Install it.")
        self.settings = settings
        self.files = files = _find_model(settings)
        self.family = FAMILIES[files.config["model_type"]]
        self._is_held_in_float32 = self.family == "clip" or (
            self.family == "t5" and not settings.low_memory
        )
        self.prompt = prompt_format(settings)
        self.masks_padding = bool(settings.padded and settings.mask_padding)
        has_projection = "CLIPTextModelWithProjection" in (files.config.get("architectures") or ())
        self.is_projected = has_projection if settings.projection is None else settings.projection
        text_config = files.config.get("text_config") or files.config
        self._checkpoint = Checkpoint(files, self.family)
        if self._is_held_in_float32:
            sizes = tuple(configured(text_config, _SIZES[self.family]).values())
        else:
            sizes = self._checkpoint.sizes()
        self.width, self.layers, self.vocabulary_size = sizes
        self.pooled_width, self.positions = None, None
        if self.family == "clip":
            projected_width = files.config.get("projection_dim", 512)
            self.pooled_width = projected_width if self.is_projected else self.width
            self.positions = text_config.get("max_position_embeddings", 77)
        self.max_length: int = settings.max_length or self.positions or _USUAL_LENGTH
        self.stored_layers = self._find_stored_layers()
        """These indices into transformers' `hidden_states` are counted from the start."""
        self.stored_width: int = self.width * len(self.stored_layers)
        self._check()
        self.tokenizer = self._find_tokenizer(strict)
        self.description = self._describe()
        self.pooled_description = self._describe_pooled(text_config)
        self.mask_description = self._describe_mask()

    @property
    def device_bytes(self) -> int:
        """Estimate the most memory that the weights take on a device with room for all of them."""
        checkpoint = self._checkpoint
        if self._is_held_in_float32:
            return _BYTES_IN_TWO_TYPES * checkpoint.count_weights(_T5_AND_CLIP_KEYS)
        weights = checkpoint.count_weights(self.keys)
        if self.settings.sees_controls:
            weights += checkpoint.count_weights(VISION_TOWER)
        return round(weights * checkpoint.bytes_per_weight())

    @property
    def depth(self) -> int:
        """Return how many of a language model's layers are loaded."""
        return max(*self.stored_layers, 1)

    @property
    def keys(self) -> KeyMap:
        """Return the keys of a language model's tensors that the stored states depend on."""
        return self._checkpoint.keys(self.depth, has_final_norm=self.layers in self.stored_layers)

    def load(self) -> Network:
        from latent_assets.models.text.language_model import load_language_model
        from latent_assets.models.text.network import load_t5_or_clip

        return load_t5_or_clip(self) if self._is_held_in_float32 else load_language_model(self)

    def load_tokenizer(self) -> "PromptTokenizer":
        """Return the function from captions to their tokens. Only the first call loads it."""
        return self._loaded_tokenizer

    @cached_property
    def _loaded_tokenizer(self) -> "PromptTokenizer":
        from latent_assets.models.text.tokenizing import PromptTokenizer

        return PromptTokenizer(self)

    def _find_stored_layers(self) -> tuple[int, ...]:
        chosen = -1 if self.settings.layer is None else self.settings.layer
        indices = chosen if isinstance(chosen, tuple) else (chosen,)
        name, count = self.settings.name, self.layers
        for layer in indices:
            if not -count - 1 <= layer <= count:
                raise RecipeError(f"the layer of {name} is {layer}, but it has {count} layers.")
        return tuple(layer % (count + 1) for layer in indices)

    def _check(self) -> None:
        name, kind = self.settings.name, self.files.config["model_type"]
        if self.positions and self.max_length + self.prompt.drop > self.positions:
            dropped = f" after {self.prompt.drop} dropped tokens" if self.prompt.drop else ""
            raise RecipeError(
                f"the max_length of {name} is {self.max_length}{dropped}, but the model has only "
                f"{self.positions} positions."
            )
        if self.settings.projection and self.family != "clip":
            raise RecipeError(f"projection is for CLIP, but {name} is a {kind} model.")
        if self.settings.low_memory and self.family == "clip":
            raise RecipeError(f"low_memory is for T5, but {name} is a CLIP, which is small anyway.")
        if not self._is_held_in_float32 and self.files.config.get("quantization_config"):
            raise ModelError(
                f"{self.files.name} has quantized weights, which are not supported. Give the model "
                "that it was made from."
            )
        if self.settings.sees_controls and kind != WITH_VISION:
            raise RecipeError(
                f"{name} has `sees_controls`, which needs a {WITH_VISION} model, but it is a "
                f"{kind} model."
            )

    def _find_tokenizer(self, strict: bool) -> ModelFiles:
        sees_controls, folder = self.settings.sees_controls, self.settings.tokenizer
        if folder is None:
            parent, name = posixpath.split(self.files.subfolder)
            usual = "processor" if sees_controls else "tokenizer"
            folder = posixpath.join(parent, name.replace("text_encoder", usual))
        further: list[str] = []
        if self.prompt.chat:
            further += CHAT_TEMPLATE, PROCESSORS_CHAT_TEMPLATE
        if sees_controls:
            further += IMAGE_PROCESSOR_FILES
        found = find_tokenizer(self.files, folder, self.family, further, strict)
        if sees_controls and not any(path.name in IMAGE_PROCESSOR_FILES for path in found.weights):
            raise ModelError(
                f"{found.name} has no {posixpath.join(folder, IMAGE_PROCESSOR_FILES[0])}, which "
                "says how to prepare the control images. Give its folder as `tokenizer`."
            )
        return found

    def _describe(self) -> Description:
        files, settings = self.files, self.settings
        chosen: dict[str, Any] = {
            "family": self.family,
            "max_length": self.max_length,
            "layer": list(settings.layer) if isinstance(settings.layer, tuple) else settings.layer,
            "padded": settings.padded,
            "projection": self.is_projected,
        }
        # These keys are left out unless they apply, so that released fingerprints stay the same.
        later = {
            "mask_padding": self.masks_padding,
            "padding_side": settings.padding_side if settings.padded else None,
            "sees_controls": settings.sees_controls,
            "prompt": self.prompt.changes,
        }
        chosen |= {key: value for key, value in later.items() if value}
        conventions = {"model": files.name, "revision": files.commit, **chosen}
        if settings.style:
            conventions["style"] = settings.style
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
            conventions=cast(Conventions, conventions),
            dimensions=("position", "channel"),
            shape=(None, self.stored_width),
        )

    def _describe_pooled(self, text_config: dict[str, Any]) -> Description | None:
        if not (width := self.pooled_width):
            return None
        settings = self.description.settings
        if not transformers_pools_at_the_end(text_config, self.vocabulary_size, self.tokenizer):
            settings = settings | {"pooling_code_version": _POOLING_CODE_VERSION}
        return replace(self.description, settings=settings, dimensions=("channel",), shape=(width,))

    def _describe_mask(self) -> Description | None:
        if not self.settings.text_mask:
            return None
        return replace(self.description, dimensions=("position",), shape=(None,))


def _find_model(settings: TextSettings) -> ModelFiles:
    if os.path.isabs(settings.model) and os.path.isfile(settings.model):
        raise ModelError(
            f"{settings.model} is a file, but a text encoder needs its config and tokenizer "
            "too. Give its folder, and choose among the files there with `variant`."
        )
    subfolders = ("", "text_encoder") if settings.subfolder is None else [settings.subfolder]
    names = usual_weight_names("model.safetensors", "pytorch_model.bin", settings.variant)
    files = find_files(settings.model, names, subfolders, settings.revision)
    kind = files.config.get("model_type", "")
    if kind not in FAMILIES:
        raise ModelError(
            f"{settings.model} is {f'a {kind} model' if kind else 'of no stated type'}. The text "
            f"encoders that work are these, as transformers saves them: {', '.join(FAMILIES)}."
        )
    return files
