"""A batch in the type that it is stored in, made on the device that holds it."""

import torch

from latent_assets import quantization
from latent_assets.recipe import StoredType


def to_stored(computed: torch.Tensor, storage: StoredType) -> tuple[torch.Tensor, torch.Tensor]:
    """What is stored, and the values that it stands for. Those that do not fit are not finite."""
    if storage != quantization.DTYPE:
        stored = computed.to(getattr(torch, storage))
        return stored, stored
    exact = computed.float()
    largest = exact.abs().amax(-1, keepdim=True)
    scales = (largest / quantization.TOP_LEVEL).clamp(min=torch.finfo(torch.float32).tiny)
    levels = (exact / scales).round_()
    packed = torch.cat(
        [levels.to(torch.int8), scales.flatten().view(torch.int8).view(*scales.shape[:-1], -1)], -1
    )
    # Trainers get them as float16.
    return packed, (levels * scales).masked_fill_(largest.half().isinf(), torch.inf)
