"""One of REPA's encoders in timm, from weights in any of the layouts that they are published in."""

from typing import Any, cast

import timm
import torch
from timm.models.vision_transformer import VisionTransformer

from latent_assets.models.encoders.families import Encoder
from latent_assets.models.encoders.layouts_network import converted
from latent_assets.models.repository import ModelFiles
from latent_assets.models.weights import Tensors, load_strictly, read_weights


def load_vit(files: ModelFiles, encoder: Encoder, side: int) -> VisionTransformer:
    heads: dict[str, Any] = {"num_heads": encoder.heads} if encoder.heads else {}
    with torch.device("meta"):
        built = timm.create_model(encoder.architecture, img_size=side, num_classes=0, **heads)
    vit = cast(VisionTransformer, built)
    tensors = read_weights(files, encoder.family.keys)
    _join_attention_inputs(tensors)
    tensors = converted(tensors, vit, files.name)
    load_strictly(vit, {n: t for n, t in tensors.items() if not n.startswith("head.")}, files.name)
    if not encoder.family.final_norm:
        vit.norm = torch.nn.Identity()
    return vit


def _join_attention_inputs(tensors: Tensors) -> None:
    for query in [name for name in tensors if ".query." in name]:
        parts = [query.replace("query", part) for part in ("query", "key", "value")]
        if all(part in tensors for part in parts):
            tensors[query.replace("query", "qkv")] = torch.cat([tensors.pop(p) for p in parts])
