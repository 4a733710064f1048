"""Reads weights without running pickled code, and loads them strictly."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from safetensors import safe_open

from latent_assets.errors import ModelError, abridge
from latent_assets.models.repository import ModelFiles


def read_weights(
    files: ModelFiles, wanted: Callable[[str], bool], renames: Sequence[tuple[str, str]]
) -> dict[str, torch.Tensor]:
    """The wanted tensors as float32, their names passed through each (pattern, replacement)."""
    tensors = {}
    for path in files.weights:
        try:
            found = _read_file(path, wanted)
        except Exception as error:  # each format has error types of its own
            cause = str(error).partition("\n")[0]
            raise ModelError(f"cannot read {path} as weights ({cause}). Fetch it again.") from error
        for name, tensor in found.items():
            for pattern, replacement in renames:
                name = re.sub(pattern, replacement, name)
            # A copy, so that nothing stays mapped to a file that may be overwritten.
            tensors[name] = tensor.to(torch.float32, copy=True)
    return tensors


def load_strictly(module: torch.nn.Module, tensors: Mapping[str, torch.Tensor], name: str) -> None:
    """Fill a module built on the meta device. Every tensor must have its place, and the reverse."""
    expected = module.state_dict()
    shared = expected.keys() & tensors.keys()
    faults = {
        "missing": expected.keys() - shared,
        "unexpected": tensors.keys() - shared,
        "of another shape": {key for key in shared if expected[key].shape != tensors[key].shape},
    }
    if listed := [f"{fault}: {abridge(sorted(keys), 3)}" for fault, keys in faults.items() if keys]:
        raise ModelError(
            f"the weights of {name} do not fit the model ({'; '.join(listed)}). "
            "Check that the recipe names the model that they were trained for."
        )
    module.load_state_dict(tensors, assign=True)
    module.eval().requires_grad_(False)


def _read_file(path: Path, wanted: Callable[[str], bool]) -> dict[str, torch.Tensor]:
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in filter(wanted, file.keys())}
    tensors = torch.load(path, "cpu", weights_only=True)
    return {name: tensors[name] for name in filter(wanted, tensors)}
