"""Tests of the fused kernels. They run on a GPU, and on a CPU under Triton's interpreter."""

import copy

import pytest
import torch
from torch.nn import functional

from latent_assets.models.device import find_device
from latent_assets.models.gpu.group_norm import Deferred, Feed, Term, measured, normalized, written
from latent_assets_tests import reference, seeded
from latent_assets_tests.models.gpu_stand_ins import WithFusedKernels
from latent_assets_tests.models.running import crops, run_model, vae

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def group_norm(groups, channels):
    norm = torch.nn.GroupNorm(groups, channels, eps=1e-6, device=DEVICE).requires_grad_(False)
    norm.weight.copy_(noise(channels, seed=5))
    norm.bias.copy_(noise(channels, seed=6))
    return norm


def in_float64(norm, features):
    return copy.deepcopy(norm).double()(features.double().movedim(-1, 1)).movedim(1, -1)


@pytest.mark.parametrize(("shape", "groups"), [((2, 19, 15, 12), 4), ((1, 3, 5, 160), 2)])
def test_a_sum_is_normalised_as_in_float64(shape, groups):
    branch, skip, bias = noise(*shape).half(), noise(*shape, seed=1), noise(shape[-1], seed=2)
    norm = group_norm(groups, shape[-1])
    features = measured([Term(branch, 4.0, bias), Term(skip)], torch.float32)
    total = branch.double() * 4 + bias + skip
    torch.testing.assert_close(features.term.values, total.float())
    found = written(normalized(features, norm), Feed(torch.float32, 0.5))
    torch.testing.assert_close(found, functional.silu(in_float64(norm, total)).float() / 2)


def test_the_variance_of_a_flat_image_does_not_cancel():
    flat, norm = 1000 + noise(1, 24, 24, 4), group_norm(2, 4)
    found = written(
        normalized(measured([Term(flat)], torch.float32), norm, silu=False), Feed(torch.float32)
    )
    assert reference.worst_error(found.cpu(), in_float64(norm, flat).cpu()) < 1e-4


@pytest.mark.parametrize("value", [torch.inf, torch.nan, 1e30])
def test_an_overflow_shows_in_its_own_image_only(value):
    features, norm = noise(2, 4, 4, 4), group_norm(1, 4)
    features[1, 2, 2, 1] = value
    found = written(normalized(measured([Term(features)], torch.float32), norm), Feed(torch.half))
    assert found[0].isfinite().all()
    assert not found[1].isfinite().any()


def test_a_downsampler_gets_zeros_below_and_to_the_right():
    first, second = noise(2, 5, 7, 4), noise(2, 5, 7, 4, seed=1)
    found = written(Deferred([Term(first), Term(second)]), Feed(torch.float16, 0.25, (0, 1)))
    assert torch.equal(found, functional.pad((first + second) / 4, (0, 0, 0, 1, 0, 1)).half())


def test_each_image_has_its_own_bias_and_centre_and_the_padding_is_centred_too():
    values, bias, centre = noise(2, 5, 7, 4), noise(2, 4, seed=1), noise(2, 4, seed=2)
    found = written(Deferred([Term(values, bias=bias)]), Feed(torch.float32, 0.5, (1, 1), centre))
    padded = functional.pad(values + bias[:, None, None], (0, 0, 1, 1, 1, 1))
    torch.testing.assert_close(found, (padded - centre[:, None, None]) / 2)


@pytest.mark.parametrize(
    ("precision", "overflows", "bound"), [("float32", False, 1e-4), ("auto", True, 1e-2)]
)
def test_the_fused_encoder_agrees_with_diffusers(tmp_path, precision, overflows, bound):
    folder = seeded.save_vae(tmp_path, widths=(4, 8), norm_num_groups=2)
    if overflows:
        seeded.overflow_float16(folder, after="down_blocks.0.downsamplers")
    images = [image[:6] for image in crops(10, 1)]
    device = find_device() if DEVICE == "cuda" else WithFusedKernels()
    encoded = run_model(vae(folder), images, precision, device=device)
    (form,) = encoded.usage.forms
    assert (form.fast_path, form.is_rescaled) == ("fused kernels", overflows)
    assert reference.worst_error(encoded.values, reference.moments(folder, images)) < bound
