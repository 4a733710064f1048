"""This module loads a decoder-only model, a UMT5 or a large T5, as far as its states are stored.

The head, the deeper layers and an unused vision tower are never read. The matrices keep the type in
which they were saved, as `saved_types.py` explains.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import torch
import transformers
from torch import Tensor
from torch.nn import Module, functional

from latent_assets.errors import abridge
from latent_assets.models.contract import Network
from latent_assets.models.saved_types import cast_when_called
from latent_assets.models.text.architectures import MODULE_NAMES, VISION_TOWER
from latent_assets.models.text.loading import loading
from latent_assets.models.text.network import TextNetwork, overflowing_layers
from latent_assets.models.weights import Tensors, misfit, read_weights

if TYPE_CHECKING:
    from latent_assets.models.text.encoder import TextEncoder

_ENCODER_CLASSES = {"t5": "T5EncoderModel", "umt5": "UMT5EncoderModel"}


@dataclass(frozen=True)
class PromptsWithImages:
    """This batch holds prompts with their images on the device, and is indexed as a tensor is."""

    ids: Tensor
    positions: Tensor
    """The positions are (B, 3, T), and place each token in time, in height and in width."""
    images: Sequence[Sequence[tuple[Tensor, Tensor]]]
    """Each of a prompt's images has its patches and its grid."""

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: slice | list[int]) -> Self:
        images = self.images[rows] if isinstance(rows, slice) else [self.images[n] for n in rows]
        return type(self)(self.ids[rows], self.positions[rows], images)


class _LanguageModel(TextNetwork):
    def __init__(self, encoder: "TextEncoder", model: Any, vision_tower: Module | None) -> None:
        super().__init__(encoder)
        self.model, self.vision_tower = model, vision_tower
        self.image_token = encoder.load_tokenizer().image_token

    def forward(self, prompts: Tensor | PromptsWithImages) -> Tensor:
        ids, mask = self.unmarked(prompts if isinstance(prompts, Tensor) else prompts.ids)
        embeddings, options = self._embed(ids), {}
        if isinstance(prompts, PromptsWithImages):
            self._insert_images(embeddings, ids, prompts)
            options["position_ids"] = prompts.positions.transpose(0, 1)
        # With a list of layers, transformers frees the states of the others.
        states = self.model(
            inputs_embeds=embeddings,
            attention_mask=mask,
            output_hidden_states=list(self.stored_layers),
            use_cache=False,
            **options,
        ).hidden_states
        return self.stored_states([states[layer] for layer in self.stored_layers], mask)

    def _embed(self, ids: Tensor) -> Tensor:
        """Look the tokens up and widen them, before Gemma's scale would be applied in 16 bits."""
        table = self.model.get_input_embeddings()
        scale: float = getattr(table, "scalar_embed_scale", 1.0)
        return functional.embedding(ids, table.weight).float() * scale

    def _insert_images(self, embeddings: Tensor, ids: Tensor, prompts: PromptsWithImages) -> None:
        assert self.vision_tower
        for row, images in enumerate(prompts.images):
            if images:
                seen = [self.vision_tower(*image).pooler_output for image in images]
                is_image = (ids[row] == self.image_token)[:, None]
                embeddings[row].masked_scatter_(is_image, torch.cat(seen).float())


def load_language_model(encoder: "TextEncoder") -> Network:
    files, encoder_class = encoder.files, _ENCODER_CLASSES.get(encoder.family)
    with loading(files.name):
        config = transformers.AutoConfig.from_pretrained(files.weights[0].parent)
    text_config: Any = config if encoder_class else config.get_text_config()
    if text_config.num_hidden_layers != encoder.layers:
        counts = f"they have {encoder.layers} layers, and it has {text_config.num_hidden_layers}"
        raise misfit(files.name, counts)
    text_config.num_hidden_layers = encoder.depth
    if getattr(text_config, "layer_types", None):
        text_config.layer_types = text_config.layer_types[: encoder.depth]
    headless: Any = transformers.MODEL_MAPPING
    kind = getattr(transformers, encoder_class) if encoder_class else headless[type(text_config)]
    names = MODULE_NAMES[encoder.family]
    unused = None if encoder.layers in encoder.stored_layers else names.final_norm
    tensors, tables = read_weights(files, encoder.keys, _as_held), names.tables
    # Wan's config unties the table's two names, and early versions of transformers 5 want both.
    tensors |= dict.fromkeys(tables, tensors[tables[0]])
    model, vision_tower = _build(kind, text_config, tensors, files.name, unused), None
    if encoder_class:
        model = model.get_submodule("encoder")
    if encoder.settings.sees_controls:
        from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen

        kind = qwen.Qwen2_5_VisionTransformerPretrainedModel
        if not (tensors := read_weights(files, VISION_TOWER, _as_held)):
            raise misfit(files.name, "they have no vision tower, which `sees_controls` needs")
        vision_tower = _build(kind, config.vision_config, tensors, files.name)
    body = _LanguageModel(encoder, model, vision_tower).eval().requires_grad_(False)
    return Network(torch.nn.Identity(), body, keeps_saved_types=True)


def _build(
    kind: Any, config: Any, tensors: Tensors, model_name: str, unused: str | None = None
) -> Module:
    """Build a model around these tensors. An identity replaces the submodule `unused`."""
    largest = max(tensors.values(), key=torch.numel)
    with loading(model_name):
        model, report = kind.from_pretrained(
            None, config=config, state_dict=tensors, dtype=largest.dtype, output_loading_info=True
        )
    missing = report["missing_keys"]
    if unused:
        model.set_submodule(unused, torch.nn.Identity())
        missing = [name for name in missing if not name.startswith(unused)]
    if missing:
        raise misfit(model_name, f"missing: {abridge(sorted(missing), 3)}")
    # transformers has cast every tensor to one type, so each gets its own back.
    for name, weight in model.named_parameters():
        weight.data = tensors[name]
        if "relative_attention_bias" in name:  # T5 adds these small tables to float32 scores.
            weight.data = weight.data.float()
    cast_when_called(model, overflowing_layers(model))
    loaded: Module = model
    return loaded


def _as_held(tensor: Tensor) -> Tensor:
    """Copy a matrix in 16 bits if that loses nothing, and any other tensor in float32."""
    if tensor.ndim != 2:
        return tensor.to(torch.float32, copy=True)
    if tensor.itemsize == 2:
        return tensor.clone()
    narrow = tensor.bfloat16()
    return narrow if torch.equal(narrow.to(tensor.dtype), tensor) else tensor.float().clone()
