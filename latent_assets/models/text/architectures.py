"""This module lists the text encoders that work, and finds the tensors that a recipe needs.

The names and shapes come from the headers of the weights' files, so nothing here needs torch.
"""

import math
import re
from functools import cached_property
from typing import NamedTuple

from latent_assets.errors import ModelError
from latent_assets.models.checkpoints import KeyMap, tensor_shapes
from latent_assets.models.repository import ModelFiles

_DECODERS = (
    *("gemma", "gemma2", "gemma3", "gemma3_text", "llama", "mistral", "mistral3"),
    *("qwen2", "qwen2_5_vl", "qwen3"),
)
FAMILIES = {
    **{"t5": "t5", "umt5": "umt5", "clip": "clip", "clip_text_model": "clip"},
    **dict.fromkeys(_DECODERS, "decoder"),
}
"""This table gives the family of each `model_type` of transformers."""
WITH_VISION = "qwen2_5_vl"
"""A model of this type can be given images."""


class ModuleNames(NamedTuple):
    """These are the paths of a language model's parts, in a model without a head."""

    tables: tuple[str, ...]
    """The table of embeddings has the first name, and may be saved under any of them."""
    layers: str
    final_norm: str


_T5_NAMES = ModuleNames(
    ("shared.weight", "encoder.embed_tokens.weight"), "encoder.block", "encoder.final_layer_norm"
)
MODULE_NAMES = {
    "decoder": ModuleNames(("embed_tokens.weight",), "layers", "norm"),
    "t5": _T5_NAMES,
    "umt5": _T5_NAMES,
}
# Versions of transformers have saved a language model, and its vision tower, under these prefixes.
_PREFIXES = "model.language_model.", "language_model.model.", "language_model.", "model.", ""
VISION_TOWER = KeyMap(
    ("model.visual.", "visual."), "patch_embed.", r"(patch_embed|blocks|merger)\."
)


class Checkpoint:
    """A checkpoint lists the tensors in a text encoder's files."""

    def __init__(self, files: ModelFiles, family: str) -> None:
        self._files, self._family = files, family

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        files = map(tensor_shapes, self._files.weights)
        return {name: shape for shapes in files for name, shape in shapes.items()}

    def count_weights(self, keys: KeyMap) -> int:
        return sum(math.prod(self._shapes[name]) for name in keys.resolve(self._shapes))

    def bytes_per_weight(self) -> float:
        size = sum(path.stat().st_size for path in self._files.weights)
        return size / self.count_weights(KeyMap())

    def sizes(self) -> tuple[int, int, int]:
        """Return a language model's width, its number of layers and the size of its vocabulary."""
        names = MODULE_NAMES[self._family]
        numbered = (re.match(rf"{names.layers}\.(\d+)\.", name) for name in self._unprefixed)
        layers = {int(match[1]) for match in numbered if match}
        if not (layers and self._table):
            raise ModelError(
                f"the weights of {self._files.name} lack {names.tables[0]} or {names.layers}, so "
                "they are not those of the model that its config describes. Fetch the model again."
            )
        vocabulary_size, width = self._unprefixed[self._table]
        return width, max(layers) + 1, vocabulary_size

    def keys(self, depth: int, has_final_norm: bool) -> KeyMap:
        """Return the keys of a language model's embeddings and of its first `depth` layers."""
        names = MODULE_NAMES[self._family]
        starts = [self._table, *(f"{names.layers}.{n}." for n in range(depth))]
        if has_final_norm:
            starts.append(f"{names.final_norm}.")
        wanted = "|".join(map(re.escape, starts))
        return KeyMap(_PREFIXES, f"{names.layers}.", wanted, [(self._table, names.tables[0])])

    @cached_property
    def _unprefixed(self) -> dict[str, tuple[int, ...]]:
        found = KeyMap(_PREFIXES, f"{MODULE_NAMES[self._family].layers}.").resolve(self._shapes)
        return {short: self._shapes[name] for name, short in found.items()}

    @property
    def _table(self) -> str:
        return next((n for n in MODULE_NAMES[self._family].tables if n in self._unprefixed), "")
