"""What lets a CPU run the code that is meant for a GPU."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.nn import functional

from latent_assets.models.device import Device


class LikeAGpu(Device):
    """This CPU makes a GPU's choices."""

    memory_format = torch.channels_last
    gains_by_compiling = True

    def fast_precisions(self):
        return ["float16", "bfloat16", "tf32"]

    def upload(self, samples):
        batch = super().upload(samples)
        return batch.contiguous(memory_format=self.memory_format) if batch.ndim == 4 else batch


class WithFusedKernels(LikeAGpu):
    """This CPU needs Triton's interpreter."""

    is_cuda = True


@contextmanager
def float16_by_rounding():
    """Compute float16 products as a GPU does: the sums in float32, and the result rounded.

    A CPU's own float16 convolutions can be thirty times slower.
    """

    def rounding(operation):
        def call(first, *others, **options):
            if first.dtype != torch.float16:
                return operation(first, *others, **options)
            widened = (each.float() if torch.is_tensor(each) else each for each in (first, *others))
            return operation(*widened, **options).half()

        return call

    names = ("conv2d", "linear", "scaled_dot_product_attention")
    with mock.patch.multiple(functional, **{n: rounding(getattr(functional, n)) for n in names}):
        yield
