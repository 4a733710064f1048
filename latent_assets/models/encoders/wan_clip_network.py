"""This module loads Wan's CLIP encoder and its image processor with transformers."""

from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from latent_assets.errors import abridge
from latent_assets.models.contract import Network
from latent_assets.models.cpu.linear import faster_linear
from latent_assets.models.repository import ModelFiles
from latent_assets.models.text.loading import loading
from latent_assets.models.weights import misfit


class _Processed(nn.Module):
    """This layer runs the image processor on the host, where it resizes and rounds whole levels.

    Resizing the floats on a GPU would be faster, but would not give the pipeline's values.
    """

    def __init__(self, processor: Any) -> None:
        super().__init__()
        self._processor = processor

    def forward(self, pixels: Tensor) -> Tensor:
        levels = (pixels * 255).round().byte().movedim(1, -1).cpu().numpy()
        processed = self._processor(list(map(Image.fromarray, levels)), return_tensors="pt")
        fed: Tensor = processed["pixel_values"]
        return fed.to(pixels.device)


class _Interpolated(nn.Module):
    """This layer squeezes the whole frame into the model's square, without antialiasing."""

    def __init__(self, processor: Any, side: int) -> None:
        super().__init__()
        self._side = side
        self.mean = nn.Buffer(torch.tensor(processor.image_mean).view(3, 1, 1))
        self.std = nn.Buffer(torch.tensor(processor.image_std).view(3, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        resized: Tensor = nn.functional.interpolate(pixels, self._side, mode="bicubic")
        return (resized - self.mean) / self.std


class _HiddenStates(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> Tensor:
        states: Tensor = self.model(pixel_values=pixels).last_hidden_state
        return states


def load_wan_clip(
    files: ModelFiles, processor_config: dict[str, Any], is_original: bool
) -> Network:
    kind: Any = transformers.CLIPVisionModel
    with loading(files.name):
        processor = transformers.CLIPImageProcessor.from_dict(processor_config)
        # Without its last layer, the model ends with the penultimate states, which get no norm.
        model, report = kind.from_pretrained(
            files.weights[0].parent,
            num_hidden_layers=files.config["num_hidden_layers"] - 1,
            dtype=torch.float32,
            output_loading_info=True,
        )
    if missing := report["missing_keys"]:
        raise misfit(files.name, f"missing: {abridge(sorted(missing), 3)}")
    body = _HiddenStates(model).eval().requires_grad_(False)
    side = files.config["image_size"]
    prepare = _Interpolated(processor, side) if is_original else _Processed(processor)
    return Network(prepare, body, cpu_substitutes=[faster_linear])
