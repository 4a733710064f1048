"""Reads weights without running pickled code, and loads them strictly."""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors import safe_open

from latent_assets.errors import ModelError, abridge
from latent_assets.models.checkpoints import is_safetensors, reading_weights
from latent_assets.models.keys import KeyMap, flatten
from latent_assets.models.pickles import inert_unpickler
from latent_assets.models.repository import ModelFiles

Tensors = dict[str, torch.Tensor]


def read_weights(files: ModelFiles, keys: KeyMap) -> Tensors:
    """The wanted tensors under the module's names, with floats as float32."""
    found: Tensors = {}
    for path in files.weights:
        with reading_weights(path):
            found |= _map_file(path)
    # Copies, so that nothing stays mapped to a file that may be overwritten.
    return {
        ours: found[theirs].detach().to(_loaded_type(found[theirs]), copy=True)
        for theirs, ours in keys.resolve(found).items()
    }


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
    """Give a module its weights. Every tensor must have its place, and the reverse."""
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


def _map_file(path: Path) -> Tensors:
    """Mapped and not read, as the wanted part may be small beside an optimiser's state."""
    if is_safetensors(path):
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    unpickler = inert_unpickler(torch._utils._rebuild_tensor_v2)
    inert_pickle = SimpleNamespace(
        __name__="inert", Unpickler=unpickler, load=lambda file, **_: unpickler(file).load()
    )
    is_zip = zipfile.is_zipfile(path)
    checkpoint = torch.load(path, "cpu", inert_pickle, weights_only=False, mmap=is_zip)
    return {name: leaf for name, leaf in flatten(checkpoint) if isinstance(leaf, torch.Tensor)}


def _loaded_type(tensor: torch.Tensor) -> torch.dtype:
    return torch.float32 if tensor.is_floating_point() else tensor.dtype
