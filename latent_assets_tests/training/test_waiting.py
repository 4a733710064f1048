"""The dataset's arithmetic never waits for a GPU. Fake CUDA tensors show that without one."""

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode

from latent_assets_tests.training.scaled_store import MOMENTS, normalized, scaled_dataset

FROM_HOST_VALUES = (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor)


class Waits(TorchFunctionMode):
    """It lists the calls that would make the host wait for a real GPU.

    Fake tensors have no values, so `item` and its like raise by themselves.
    """

    def __init__(self):
        super().__init__()
        self.found = []
        self._pinned = []

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        if function is torch.Tensor.pin_memory:  # Real pinning needs a GPU's driver.
            self._pinned.append(arguments[0].clone())
            return self._pinned[-1]
        result = function(*arguments, **options)
        if isinstance(result, torch.Tensor) and self._waits(function, arguments, options, result):
            self.found.append(function.__name__)
        return result

    def _waits(self, function, arguments, options, result):
        if function in FROM_HOST_VALUES:
            return result.is_cuda
        tensors = (each for each in arguments if isinstance(each, torch.Tensor))
        moved = [tensor for tensor in tensors if tensor.is_cuda != result.is_cuda]
        is_pinned = all(any(tensor is pinned for pinned in self._pinned) for tensor in moved)
        return bool(moved) and not (is_pinned and options.get("non_blocking"))


def waits_of(function, channels):
    with FakeTensorMode(allow_non_fake_inputs=True):
        batch = torch.empty(6, channels, 4, 4, device="cuda")
        with Waits() as waits:
            assert function(batch).is_cuda
    return waits.found


@pytest.mark.parametrize(
    ("name", "channels"), [("sample", 8), ("normalize", 4), ("denormalize", 4)]
)
def test_no_call_waits(tmp_path, name, channels):
    assert waits_of(getattr(scaled_dataset(tmp_path), name), channels) == []


@pytest.mark.parametrize(
    "waiting",
    [
        lambda batch: batch.new_tensor([1.0]),
        lambda batch: torch.ones(4).to(batch.device, non_blocking=True),
        lambda batch: torch.ones(4).pin_memory().to(batch.device),
    ],
    ids=["from values", "from pageable memory", "blocking"],
)
def test_a_copy_that_waits_is_noticed(waiting):
    assert len(waits_of(waiting, 4)) == 1


def test_normalizing_compiles_as_one_graph(tmp_path):
    normalize = torch.compile(scaled_dataset(tmp_path).normalize, fullgraph=True, backend="eager")
    means = MOMENTS[:, :4]
    np.testing.assert_allclose(normalize(torch.from_numpy(means)), normalized(means), atol=1e-5)
