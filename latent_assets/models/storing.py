"""A batch in the type that it is stored in, made on the device that holds it."""

import torch

from latent_assets import quantization
from latent_assets.recipe import StoredType

_VALUES_FOR_ONE_THREAD = 2**15


def cast(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """On a CPU it wakes none of torch's threads, which would go on spinning for milliseconds."""
    if not values.is_cpu or values.dtype == dtype:
        return values.to(dtype)
    result = torch.empty(values.shape, dtype=dtype)
    source, target = values.reshape(-1), result.view(-1)
    for start in range(0, len(source), _VALUES_FOR_ONE_THREAD):
        part = slice(start, start + _VALUES_FOR_ONE_THREAD)
        target[part] = source[part]
    return result


def to_stored(computed: torch.Tensor, storage: StoredType) -> tuple[torch.Tensor, torch.Tensor]:
    """What is stored, and the values that it stands for. Those that do not fit are not finite."""
    if not computed.is_floating_point():
        codes = computed.to(torch.int32)
        return codes, codes.float().masked_fill_(codes.long() != computed.long(), torch.inf)
    if storage != quantization.DTYPE:
        stored = cast(computed, getattr(torch, storage))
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
