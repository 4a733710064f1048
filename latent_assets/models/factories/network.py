"""This module builds a user's torch module, checks what it returns, and probes it for mistakes."""

import copy
import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from latent_assets.errors import FactoryError, ModelError
from latent_assets.models.contract import Network
from latent_assets.models.decoder import Decoder
from latent_assets.models.factories.factory import ModelFactory
from latent_assets.models.factories.model import OutputKind, Probe
from latent_assets.posterior import LOG_VARIANCE_RANGE

# A relative difference above this cannot be explained by float32 rounding.
_ROUNDING = 1e-2


def build(factory: ModelFactory, seed: int = 0) -> nn.Module:
    """Return the user's module on the CPU, in float32 and in evaluation mode.

    The generators are seeded, so that every worker draws the same values for unloaded weights.
    """
    with torch.inference_mode(False):
        with seeded_generators(seed):
            function = factory.find_function()
        with seeded_generators(seed):  # The values must not depend on whether the import ran.
            module = factory.call(function)
        if not isinstance(module, nn.Module):
            raise ModelError(
                f"the factory {factory.name} returned {_sketch(module)}, but must return a "
                "torch.nn.Module."
            )
        with factory.code.running(f"preparing the module of {factory.name}"):
            module.cpu().float().eval()
    # torch cannot deep-copy a module with a non-leaf tensor, such as `weight_norm` creates.
    for layer in module.modules():
        for name, value in vars(layer).items():
            if isinstance(value, Tensor) and value.grad_fn:
                vars(layer)[name] = value.detach()
    return module


def digest_of_state(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor):
            digest.update(tensor.detach().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def as_network(factory: ModelFactory, module: nn.Module, probe: Probe) -> Network:
    body = _CheckedBody(factory, module, probe)
    return Network(_ToPixelRange(*factory.pixel_range), body, "module", is_from_factory=True)


def load_decoder(factory: ModelFactory, is_video: bool) -> Decoder:
    module: Any = build(factory)
    axes, sides = (5, "F, H, W") if is_video else (4, "H, W")

    def decode(latents: Tensor) -> Tensor:
        with factory.code.running(f"the `decode` of {factory.name}"):
            output = module.decode(latents)
        pixels = getattr(output, "sample", output)  # diffusers wraps the tensor in an object.
        if (
            isinstance(pixels, Tensor)
            and pixels.ndim == axes
            and pixels.shape[:2] == (len(latents), 3)
        ):
            return pixels
        raise ModelError(
            f"the `decode` of {factory.name} returned {_sketch(output)} for latents "
            f"{tuple(latents.shape)}, but must return pixels ({len(latents)}, 3, {sides})."
        )

    low, high = factory.pixel_range
    return Decoder(module, (low, high), decode)


def run_probe(factory: ModelFactory, image_size: int, is_vae: bool, frames: int | None) -> Probe:
    """Run the model on noise, on the CPU unless it needs a GPU."""
    try:
        return _probe_on("cpu", factory, image_size, is_vae, frames)
    except FactoryError:
        if not torch.cuda.is_available():
            raise
    return _probe_on("cuda", factory, image_size, is_vae, frames)


def _probe_on(
    device: str, factory: ModelFactory, image_size: int, is_vae: bool, frames: int | None
) -> Probe:
    extent = (frames, image_size, image_size) if frames else (image_size, image_size)
    noise = np.random.default_rng(0).random((2, 3, *extent), np.float32)
    images = torch.from_numpy(noise).to(device)

    def run(module: nn.Module, batch: Tensor, seed: int = 0) -> tuple[OutputKind, Tensor]:
        module.to(device)
        with torch.inference_mode(), seeded_generators(seed):
            pixels = _ToPixelRange(*factory.pixel_range)(batch)
            return _forward(factory, module, pixels, is_vae)

    module = build(factory)
    state, has_decoder = digest_of_state(module), callable(getattr(module, "decode", None))
    kind, both = run(module, images)
    _, alone = run(module, images[:1])
    warnings = list(_doubts_about_values(kind, both, extent))
    if _differ(run(module, images[:1], seed=1)[1], alone):
        warnings.append(
            "gives other values each time that it sees an image, so the store would keep one "
            "draw. Do not sample in `forward`. A VAE should return its mean and log-variance."
        )
    else:
        if _differ(both[:1], alone):
            warnings.append(
                "gives an image other values in a batch than alone, so the stored values would "
                "depend on the batch size. Treat each image by itself."
            )
        if frames and frames > 1:
            other_ending = torch.cat([images[:1, :, :-1], images[1:, :, -1:]], dim=2)
            if torch.equal(run(module, other_ending)[1], alone):
                warnings.append(
                    f"ignores the last frame of a clip of {frames}, so it seems to cut clips of "
                    "that length. Check that video.frames suits the model."
                )
        del module  # Two copies of a large model may not fit in memory.
        if _differ(run(build(factory, seed=1), images[:1])[1], alone):
            warnings.append(
                "has weights that are drawn at random. Check that the factory loads all of them."
            )
    return Probe(
        image_size=image_size,
        frames=frames,
        kind=kind,
        shape=both.shape[1:],
        has_decoder=has_decoder,
        state=state,
        warnings=warnings,
    )


def _doubts_about_values(
    kind: OutputKind, stored: Tensor, extent: tuple[int, ...]
) -> Iterator[str]:
    if kind == "moments" and (stored.chunk(2, dim=1)[1] > 0).all():
        yield (
            "returns a pair whose second part is positive throughout, as a standard deviation "
            "is. It must be the log-variance."
        )
    if kind == "latents" and stored.shape[1:] == (6, *extent):
        yield (
            "returns an array of its input's shape, which looks like a reconstruction. Its "
            "`forward` must only encode."
        )


def _differ(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return True
    if not first.is_floating_point():
        return bool((first != second).float().mean() > _ROUNDING)
    # The placeholder log-variances would dominate the norm and hide any difference.
    size = second[second != LOG_VARIANCE_RANGE[0]].norm()
    return bool((first - second).norm() > _ROUNDING * size)


class _ToPixelRange(nn.Module):
    """This layer always makes a contiguous copy, which the user's module may view or overwrite."""

    def __init__(self, low: float, high: float) -> None:
        super().__init__()
        self.low, self.high = low, high

    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels * (self.high - self.low) + self.low).contiguous()


class _CheckedBody(nn.Module):
    """This layer runs the user's module, and validates each output against the probe."""

    def __init__(self, factory: ModelFactory, module: nn.Module, probe: Probe) -> None:
        super().__init__()
        self.module, self._factory, self._probe = module, factory, probe

    def __deepcopy__(self, memo: dict[int, Any]) -> "_CheckedBody":
        """Copy the module for another precision. The copy shares the factory and its imports."""
        with self._factory.code.running(f"copying the module of {self._factory.name}"):
            return _CheckedBody(self._factory, copy.deepcopy(self.module, memo), self._probe)

    def forward(self, pixels: Tensor) -> Tensor:
        probe = self._probe
        kind, stored = _forward(self._factory, self.module, pixels, probe.kind != "features")
        shape = tuple(stored.shape[1:])
        channel_axis = -1 if kind == "features" else 0
        has_same_channels = kind == "codes" or shape[channel_axis] == probe.shape[channel_axis]
        fits = len(shape) == len(probe.shape) and has_same_channels
        if pixels.shape[2:] == (probe.image_size, probe.image_size):
            fits = shape == probe.shape
        elif fits and probe.frames:
            fits = shape[1] == probe.latent_frames(pixels.shape[2])
        if kind != probe.kind or not fits:
            raise ModelError(
                f"{self._factory.name} gave {probe.kind} stored as {probe.shape} at first, "
                f"and now {kind} stored as {shape}. The shape may follow only the image's."
            )
        return stored


def _forward(
    factory: ModelFactory, module: nn.Module, pixels: Tensor, is_vae: bool
) -> tuple[OutputKind, Tensor]:
    """Return the kind of the module's output, and the output as it is stored."""
    with factory.code.running(f"the `forward` of {factory.name}"):
        output = module(pixels)
    found = _as_vae_output(output, pixels.ndim) if is_vae else _as_features(output)
    if found and len(found[1]) == len(pixels) and found[1].numel():
        return found
    expected = "floats (B, tokens, C) or (B, C). For a map, return x.flatten(2).transpose(1, 2)"
    samples = "images"
    if pixels.ndim == 5:
        samples = "clips"
        expected = "latents (B, C, f, h, w), or a pair of mean and log-variance of that shape"
    elif is_vae:
        expected = (
            "latents (B, C, h, w), a pair of mean and log-variance of that shape, or integer codes "
            "with one to three axes after B"
        )
    raise ModelError(
        f"{factory.name} returned {_sketch(output)} for {samples} {tuple(pixels.shape)}, but must "
        f"return {expected}. Wrap the model in a module whose `forward` picks that out."
    )


def _as_vae_output(output: Any, axes: int) -> tuple[OutputKind, Tensor] | None:
    """Interpret the output for an input with this many axes. Only images may become codes."""
    posterior = getattr(output, "latent_dist", output)  # This is what diffusers' `encode` returns.
    if hasattr(posterior, "mean") and hasattr(posterior, "logvar"):
        output = posterior.mean, posterior.logvar
    if isinstance(output, Tensor) and not (output.is_floating_point() or output.is_complex()):
        return ("codes", output) if axes == 4 and 2 <= output.ndim <= 4 else None
    if _is_floats(output, axes):
        # Plain latents are stored with near-zero variance, so that any reader of moments works.
        return "latents", torch.cat([output, torch.full_like(output, LOG_VARIANCE_RANGE[0])], 1)
    match output:
        case (mean, log_variance) if _is_floats(mean, axes) and _is_floats(log_variance, axes):
            if mean.shape == log_variance.shape:
                return "moments", torch.cat([mean, log_variance], 1)
    return None


def _as_features(output: Any) -> tuple[OutputKind, Tensor] | None:
    return ("features", output) if _is_floats(output, 2) or _is_floats(output, 3) else None


def _is_floats(value: Any, axes: int) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.ndim == axes


def _sketch(value: Any) -> str:
    """Describe a value by its types and shapes, for an error message."""
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {tuple(value.shape)}"
    if isinstance(value, dict):
        return f"a {type(value).__name__} with {', '.join(map(str, list(value)[:8]))}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {', '.join(map(_sketch, value[:8])) or 'nothing'}"
    return "None" if value is None else f"an object of the type {type(value).__name__}"


@contextmanager
def seeded_generators(seed: int) -> Iterator[None]:
    """Seed the global generators of Python, numpy and torch, and restore them afterwards."""
    of_python, of_numpy, of_torch = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        torch.set_rng_state(of_torch)
