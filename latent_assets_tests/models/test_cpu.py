"""The CPU's faster layers, against the ones that they stand in for."""

import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from timm.models.vision_transformer import Block
from torch.nn import Conv2d

from latent_assets.models.cpu import kl_encoder, winograd
from latent_assets.models.cpu.linear import faster_linear
from latent_assets.models.cpu.transformer import SideBySide, faster_block
from latent_assets.models.cpu.winograd import WinogradConvolution
from latent_assets.models.device import Device
from latent_assets.models.fast_paths import substituted
from latent_assets_tests import reference, seeded
from latent_assets_tests.datasets import call, spy
from latent_assets_tests.models.running import crops, encoder, vae

IMAGES = crops(32, 3)


@pytest.fixture(scope="module")
def wide_vae(tmp_path_factory):
    """Wide enough for Winograd's method, with norms that do something."""

    def vary_norms(tensors):
        for name in (name for name in tensors if "norm" in name):
            tensors[name] += 0.3 * torch.randn_like(tensors[name])

    folder = seeded.save_vae(
        tmp_path_factory.mktemp("wide"), (128, 160, 128, 128), layers_per_block=2
    )
    return seeded.edit_weights(folder, vary_norms)


def on_the_cpu(folder, **options):
    return encoder(vae(folder), device=Device(), **options)


@pytest.mark.parametrize("tiles", [1, 7, 1000])
@pytest.mark.parametrize(
    "shape", [(1, 4, 4), (5, 8, 12), (2, 44, 20), (1, 1, 1), (3, 26, 38), (2, 9, 8)]
)
@pytest.mark.parametrize("adds", [False, True])
@torch.inference_mode()
def test_the_convolution_in_bands_of_any_size(monkeypatch, tiles, shape, adds):
    monkeypatch.setattr(winograd, "_TILES_PER_THREAD", tiles)
    torch.manual_seed(0)
    layer, pixels = Conv2d(65, 70, 3, padding=1, bias=adds), torch.randn(*shape, 65)
    before = torch.randn(*shape, 70)
    out = before.clone()
    WinogradConvolution(layer)(lambda n, rows, part: part.copy_(pixels[n, rows]), out, adds)
    expected = layer.double()(pixels.double().movedim(3, 1)).movedim(1, 3) + adds * before
    assert reference.worst_error(out.numpy(), expected.numpy()) < 1e-5


@pytest.mark.parametrize(
    "unusual",
    [{"stride": 2}, {"dilation": 2}, {"groups": 2}, {"padding": 0}, {"padding_mode": "reflect"}],
)
def test_other_convolutions_are_left_alone(unusual):
    assert WinogradConvolution.suits(Conv2d(128, 128, 3, padding=1))
    assert not WinogradConvolution.suits(Conv2d(128, 128, 3, **{"padding": 1} | unusual))


@pytest.mark.parametrize("side", [64, 48, 40])
def test_the_vae_uses_it_at_every_level(wide_vae, side):
    images = [*crops(side, 2), *(np.full((side, side, 3), flat, np.uint8) for flat in (0, 255))]
    encode = on_the_cpu(wide_vae)
    encode(images[:1])
    with spy(WinogradConvolution, "__call__") as calls:
        values = encode(images).values
    assert calls.call_count == 20
    assert reference.worst_error(values, reference.moments(wide_vae, images)) < 1e-4


def test_onednn_is_given_only_the_shape_that_the_kernels_were_laid_out_for():
    convolution = WinogradConvolution(Conv2d(8, 8, 3, padding=1).requires_grad_(False))
    onednn = torch.ops.mkldnn
    with mock.patch.object(
        onednn, "_convolution_pointwise", wraps=onednn._convolution_pointwise
    ) as call:
        for images in (2, 5, 1, 5):
            convolution(lambda _, __, part: part.zero_(), torch.empty(images, 4, 4, 8))
    assert [found.args[0].shape[2] for found in call.call_args_list] == [2, 5, 5, 5]


def test_the_norm_is_exact_where_the_mean_dwarfs_the_spread():
    image = 100 + torch.randn(300, 300, 8, generator=torch.Generator().manual_seed(0))
    groups = image.double().view(-1, 2, 4).transpose(0, 1).flatten(1)
    mean, variance = kl_encoder._moments(image, 2)
    np.testing.assert_allclose(mean[::4], groups.mean(1), rtol=1e-6)
    np.testing.assert_allclose(variance[::4], groups.var(1, correction=0), rtol=1e-5)


def test_the_norm_is_exact_for_a_flat_image():
    pixel = torch.rand(128, generator=torch.Generator().manual_seed(0)) + 1
    mean, _ = kl_encoder._moments(pixel.repeat(256, 256, 1), 128)
    np.testing.assert_allclose(mean, pixel, rtol=4e-6)


def test_the_other_norms_are_exact_with_the_channels_last():
    norm = torch.nn.GroupNorm(8, 128).requires_grad_(False)
    features = 10 + torch.randn(1, 128, 128, 128).permute(0, 3, 1, 2)
    expected = torch.nn.functional.group_norm(features.double(), 8)
    assert (
        reference.worst_error(kl_encoder.exact_norm(norm)(features).numpy(), expected.numpy())
        < 1e-5
    )


def test_half_precision_and_narrow_models_run_as_they_are(wide_vae, vae_folder):
    with spy(WinogradConvolution, "__init__") as built:
        on_the_cpu(wide_vae, precision="bfloat16")(IMAGES)
        on_the_cpu(vae_folder)(IMAGES)
    assert built.call_count == 0


@pytest.mark.parametrize(
    ("fault", "from_batch", "reason"),
    [
        (lambda tiles: tiles * 1.001, 0, "over the limit of 5e-05"),
        (lambda tiles: tiles * torch.nan, 0, "a value is not finite"),
        (lambda tiles: tiles.no_such_operator, 0, "fails with CPU kernels (AttributeError"),
        (lambda tiles: tiles.no_such_operator, 1, "fails with CPU kernels (AttributeError"),
        (lambda tiles: tiles * torch.inf, 1, "a value is not finite"),
    ],
)
def test_a_fast_path_that_is_off_or_fails_gives_way(
    wide_vae, monkeypatch, caplog, fault, from_batch, reason
):
    tiles, encode = WinogradConvolution._tiles, on_the_cpu(wide_vae)
    for _ in range(from_batch):
        encode(IMAGES)
    monkeypatch.setattr(WinogradConvolution, "_tiles", lambda *given: fault(tiles(*given)))
    expected = reference.moments(wide_vae, IMAGES)
    for _ in range(2):
        assert reference.worst_error(encode(IMAGES).values, expected) < 1e-4
    assert caplog.text.count(reason) == 1


@pytest.mark.parametrize("has_bias", [False, True])
@torch.inference_mode()
def test_the_linear_layer_takes_any_layout(has_bias):
    layer = torch.nn.Linear(300, 400, has_bias)
    for tokens in torch.randn(1, 300), torch.randn(2, 300, 7).mT, torch.randn(2, 3, 5, 300)[:, 1:]:
        torch.testing.assert_close(faster_linear(layer)(tokens), layer(tokens))


@pytest.mark.parametrize(
    "options",
    [{}, {"init_values": 1.0}, {"proj_bias": False, "qk_norm": True, "scale_mlp_norm": True}],
)
@torch.inference_mode()
def test_the_fused_transformer_block_gives_timms_values_and_leaves_its_block_alone(options):
    torch.manual_seed(0)
    plain, tokens = torch.nn.Sequential(Block(64, 4, **options)), torch.randn(2, 17, 64)
    for weight in plain.parameters():
        weight += 0.1 * torch.randn_like(weight)
    fused = substituted(plain, [faster_block])
    assert reference.worst_error(fused(tokens), plain(tokens)) < 1e-6


def test_parts_of_a_batch_get_a_thread_each_and_leave_the_number_of_threads_as_it_was():
    class AddThreads(torch.nn.Module):
        def forward(self, part):
            return part + 100 * len(part) + 10 * torch.get_num_threads()

    layers, before = SideBySide(AddThreads()), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert layers(torch.arange(4)).tolist() == [210, 211, 212, 213]
        assert layers(torch.arange(3)).tolist() == [320, 321, 322]
        with ThreadPoolExecutor() as pool:
            assert pool.submit(torch.get_num_threads).result() == torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)


def test_a_block_with_another_activation_is_left_alone():
    assert faster_block(Block(64, 4, act_layer=torch.nn.SiLU)) is None


def test_large_images_pass_the_large_levels_one_by_one(wide_vae, monkeypatch):
    monkeypatch.setattr(kl_encoder, "_PIXELS_AT_ONCE", 32**2)
    encode = on_the_cpu(wide_vae)
    encode(IMAGES)
    with spy(WinogradConvolution, "__call__") as calls:
        values = encode(IMAGES).values
    batches = {call.args[2].shape[:2] for call in calls.call_args_list}
    assert batches == {(1, 32), (1, 16), (1, 8), (3, 4)}
    assert reference.worst_error(values, reference.moments(wide_vae, IMAGES)) < 1e-4


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize(("environment", "is_kept"), [({}, True), ({"MALLOC_PERTURB_": 0}, False)])
def test_freed_memory_is_kept_for_a_while_unless_the_user_tunes_the_allocator(environment, is_kept):
    code = """import psutil
from latent_assets.models.host import keeping_freed_memory
def resident_after_freeing():
    len(b"x" * (200 << 20))
    return psutil.Process().memory_info().rss >> 20
with keeping_freed_memory():
    print(resident_after_freeing())
print(resident_after_freeing())"""
    during, after = map(int, call(sys.executable, "-c", code, **environment).stdout.split())
    assert (during > 200, after > 200) == (is_kept, False)
