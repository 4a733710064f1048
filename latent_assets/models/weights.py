"""This module reads weights without running pickled code, and loads them strictly."""

from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import torch
from safetensors import safe_open

from latent_assets.errors import ModelError, abridge
from latent_assets.models.checkpoints import (
    KeyMap,
    is_safetensors,
    open_pickled,
    reading_weights,
    tensor_shapes,
)
from latent_assets.models.repository import ModelFiles

Tensors = dict[str, torch.Tensor]


def _in_float32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)


def read_weights(
    files: ModelFiles, keys: KeyMap, copy: Callable[[torch.Tensor], torch.Tensor] = _in_float32
) -> Tensors:
    """Return the wanted tensors under the module's names. By default, floats become float32."""
    wanted = keys.resolve([name for path in files.weights for name in tensor_shapes(path)])
    tensors = {}
    for path in files.weights:
        with reading_weights(path):
            for name, tensor in _read_file(path, wanted):
                # The tensor is copied, so that nothing stays mapped to a file that may change.
                tensors[wanted[name]] = copy(tensor)
    return tensors


@contextmanager
def building(name: str) -> Iterator[None]:
    """Build a diffusers module from a config, with no memory or time spent on its weights."""
    try:
        with torch.device("meta"):
            yield
    except (TypeError, ValueError) as error:
        raise ModelError(
            f"diffusers cannot build {name} from its config ({error}). "
            "Check the config, or upgrade diffusers."
        ) from error


def load_strictly(module: torch.nn.Module, tensors: Mapping[str, torch.Tensor], name: str) -> None:
    """Load weights into a module, and reject missing, unexpected or wrongly shaped tensors."""
    expected = module.state_dict()
    shared = expected.keys() & tensors.keys()
    faults = {
        "missing": expected.keys() - shared,
        "unexpected": tensors.keys() - shared,
        "of another shape": {key for key in shared if expected[key].shape != tensors[key].shape},
    }
    if listed := [f"{fault}: {abridge(sorted(keys), 3)}" for fault, keys in faults.items() if keys]:
        raise misfit(name, "; ".join(listed))
    module.load_state_dict(tensors, assign=True)
    module.eval().requires_grad_(False)


def misfit(name: str, cause: str) -> ModelError:
    return ModelError(
        f"the weights of {name} do not fit the model ({cause}). "
        "Check that the recipe names the model that they were trained for."
    )


def _read_file(path: Path, wanted: Container[str]) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield only the wanted tensors, as the file may also hold a denoiser or optimiser state."""
    if is_safetensors(path):
        with safe_open(path, "pt") as mapped:
            names = mapped.keys()
            yield from ((name, mapped.get_tensor(name)) for name in names if name in wanted)
        return
    with path.open("rb") as file:
        tensors, read_storage = open_pickled(file)
        # Tensors may share a storage, so the last one read is cached.
        read_last = lru_cache(1)(lambda key: bytearray(read_storage(key)))
        for name in (name for name in tensors if name in wanted):
            storage, element, offset, shape, strides = tensors[name]
            if element.name is None:
                raise ValueError(f"{name} is of a type that is not supported")
            flat = torch.frombuffer(read_last(storage), dtype=getattr(torch, element.name))
            yield name, flat.as_strided(shape, strides, offset)
