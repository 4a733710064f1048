"""Wan's faster blocks give the values of diffusers' own, and remember no more than those do."""

import pytest
import torch

from latent_assets.models.cpu import winograd
from latent_assets.models.fast_paths import substituted
from latent_assets_tests import reference
from latent_assets_tests.models import running
from latent_assets_tests.models.gpu_stand_ins import LikeAGpu, WithFusedKernels
from latent_assets_tests.models.video_vaes import (
    moments_by_diffusers,
    noise_clips,
    save_video_vae,
    signed,
    video_vae,
)

# The blocks are wide enough for Winograd's kernel, and one of them changes the width.
WIDE = {"base_dim": 64, "decoder_base_dim": 8, "dim_mult": [1, 1, 2, 2]}


@pytest.fixture(scope="module", params=["Wan 2.1", "Wan 2.2 5B"])
def wide_wan(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wan")
    return folder, save_video_vae(folder, request.param, **WIDE)


@pytest.mark.parametrize(
    ("device", "fast_path"), [(LikeAGpu(), "CPU kernels"), (WithFusedKernels(), "fused kernels")]
)
def test_clips_of_any_shape_in_turn_get_the_plain_values(wide_wan, monkeypatch, device, fast_path):
    monkeypatch.setattr(winograd, "_TILES_PER_THREAD", 32)  # A frame then has several bands.
    folder, vae = wide_wan
    encode = running.encoder(video_vae(folder), device=device)
    for clips in noise_clips(1, 16, 16), noise_clips(13, 48, 16), noise_clips(5, 16, 48, count=1):
        encoded = encode(clips)
        assert encoded.usage.forms[0].fast_path == fast_path
        assert reference.worst_error(encoded.values, moments_by_diffusers(vae, clips)) < 2e-5


def test_tiles_start_afresh(wide_wan):
    folder, vae = wide_wan
    clips = noise_clips(5, 16, 272, count=1)
    encoded = running.run_model(video_vae(folder, tiling=True), clips)
    vae.enable_tiling()
    expected = moments_by_diffusers(vae, clips)
    vae.disable_tiling()
    assert encoded.usage.forms[0].fast_path == "CPU kernels"
    assert reference.worst_error(encoded.values, expected) < 2e-5


@pytest.mark.parametrize("substitutes", ["cpu_substitutes", "gpu_substitutes"])
@torch.inference_mode()
def test_what_is_remembered_does_not_grow_with_the_clip(wide_wan, substitutes):
    network, remembered = video_vae(wide_wan[0]).load(), []

    def record(encoder, arguments, keywords, output):
        tensors = filter(torch.is_tensor, torch.utils._pytree.tree_leaves(keywords["feat_cache"]))
        remembered.append(sum(tensor.untyped_storage().nbytes() for tensor in tensors))

    for body in network.body, substituted(network.body, getattr(network, substitutes)):
        with body.vae.encoder.register_forward_hook(record, with_kwargs=True):
            body(signed(noise_clips(17, 16, 16, count=1)))
    plain, faster = remembered[:5], remembered[5:]
    assert faster[2:] == plain[2:] == [plain[2]] * 3
