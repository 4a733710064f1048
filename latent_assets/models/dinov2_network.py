"""DINOv2 in timm, from weights in the layout of `facebook/dinov2-*`."""

from typing import cast

import timm
import torch
from timm.layers.pos_embed import resample_abs_pos_embed
from timm.models.vision_transformer import VisionTransformer
from torch.nn import functional

from latent_assets.models.repository import ModelFiles
from latent_assets.models.weights import load_strictly, read_weights

_TIMM_NAMES = [
    (r"^embeddings\.cls_token", "cls_token"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^layernorm", "norm"),
    (r"^encoder\.layer", "blocks"),
    (r"attention\.attention", "attn"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
    (r"mlp\.weights_in", "mlp.fc1"),
    (r"mlp\.weights_out", "mlp.fc2"),
]


class NormalizeAndResize(torch.nn.Module):
    def __init__(self, mean: list[float], std: list[float], side: int) -> None:
        super().__init__()
        self.mean = torch.nn.Buffer(torch.tensor(mean).view(3, 1, 1))
        self.std = torch.nn.Buffer(torch.tensor(std).view(3, 1, 1))
        self.side = side

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        # REPA neither antialiases nor clamps here, and either would move the features.
        return functional.interpolate((pixels - self.mean) / self.std, self.side, mode="bicubic")


class _PatchTokens(torch.nn.Module):
    def __init__(self, vit: VisionTransformer) -> None:
        super().__init__()
        self.vit = vit

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.vit.forward_features(pixels)[:, self.vit.num_prefix_tokens :]


def load_patch_tokens(files: ModelFiles, architecture: str, side: int) -> torch.nn.Module:
    with torch.device("meta"):
        vit = cast(VisionTransformer, timm.create_model(architecture, img_size=side, num_classes=0))
    tensors = read_weights(files, lambda name: name != "embeddings.mask_token", _TIMM_NAMES)
    _join_attention_inputs(tensors)
    if "pos_embed" in tensors:
        # timm antialiases the positions, as REPA does. transformers does not, and is 8 to 15% off.
        grid = list(vit.patch_embed.grid_size)
        tensors["pos_embed"] = resample_abs_pos_embed(tensors["pos_embed"], grid)
    load_strictly(vit, tensors, files.name)
    return _PatchTokens(vit).eval()


def _join_attention_inputs(tensors: dict[str, torch.Tensor]) -> None:
    for query in [name for name in tensors if ".query." in name]:
        parts = [query.replace("query", part) for part in ("query", "key", "value")]
        if all(part in tensors for part in parts):
            tensors[query.replace("query", "qkv")] = torch.cat([tensors.pop(p) for p in parts])
