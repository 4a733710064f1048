"""This module lists the text encoders that work, and finds the tensors that a recipe needs.

The names and shapes come from the headers of the weights' files, so nothing here needs torch.
"""

import math
import re
from collections.abc import Sequence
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

    embedding: str
    layers: str
    final_norm: str


MODULE_NAMES = {
    "decoder": ModuleNames("embed_tokens", "layers", "norm"),
    "umt5": ModuleNames("shared", "encoder.block", "encoder.final_layer_norm"),
}
# Versions of transformers have saved a language model, and its vision tower, under these prefixes.
_PREFIXES = "model.language_model.", "language_model.model.", "language_model.", "model.", ""
VISION_TOWER = KeyMap(
    ("model.visual.", "visual."), "patch_embed.", r"(patch_embed|blocks|merger)\."
)


class Checkpoint:
    """A checkpoint lists the tensors in a text encoder's files."""

    def __init__(self, files: ModelFiles) -> None:
        self.files = files

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        files = map(tensor_shapes, self.files.weights)
        return {name: shape for shapes in files for name, shape in shapes.items()}

    def count_weights(self, keys: KeyMap) -> int:
        return sum(math.prod(self.shapes[name]) for name in keys.resolve(self.shapes))

    def bytes_per_weight(self) -> float:
        size = sum(path.stat().st_size for path in self.files.weights)
        return size / self.count_weights(KeyMap())

    def sizes(self, names: ModuleNames) -> tuple[int, int, int]:
        """Return a language model's width, its number of layers and the size of its vocabulary."""
        found = KeyMap(_PREFIXES, f"{names.layers}.").resolve(self.shapes)
        shapes = {short: self.shapes[name] for name, short in found.items()}
        numbered = (re.match(rf"{names.layers}\.(\d+)\.", name) for name in shapes)
        layers = {int(match[1]) for match in numbered if match}
        table = f"{names.embedding}.weight"
        if table not in shapes or not layers:
            raise ModelError(
                f"the weights of {self.files.name} lack {table} or {names.layers}, so they are not "
                "those of the model that its config describes. Fetch the model again."
            )
        vocabulary_size, width = shapes[table]
        return width, max(layers) + 1, vocabulary_size


def language_model_keys(names: ModuleNames, depth: int, has_final_norm: bool) -> KeyMap:
    """Return the keys of the embedding and of the first `depth` layers, without any head."""
    parts: Sequence[str] = [names.embedding, *(f"{names.layers}.{n}" for n in range(depth))]
    if has_final_norm:
        parts = [*parts, names.final_norm]
    wanted = "|".join(re.escape(f"{part}.") for part in parts)
    return KeyMap(_PREFIXES, f"{names.layers}.", wanted)
