"""Each video VAE is compared with diffusers' class, and with what its pipeline makes of a clip."""

import copy
import json
import re
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers
from safetensors.torch import save_file

from latent_assets.errors import ModelError, RecipeError
from latent_assets.models.vaes.video import VIDEO_VAES
from latent_assets.store.normalization import affine_for
from latent_assets_tests import reference
from latent_assets_tests.models import running
from latent_assets_tests.models.video_vaes import (
    CONFIGS,
    moments_by_diffusers,
    noise_clips,
    save_video_vae,
    signed,
    video_vae,
)

# These lengths cross HunyuanVideo's windows of 17 frames, and CogVideoX's groups of 8.
LENGTHS = {"HunyuanVideo": [5, 25, 29], "CogVideoX": [5, 17, 21], "Mochi": [7]}


@pytest.fixture(scope="module", params=CONFIGS)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vae")
    vae = save_video_vae(folder, request.param)
    lengths = [1, *LENGTHS.get(request.param, [9])]
    model = video_vae(folder, {"frames": lengths})
    return SimpleNamespace(name=request.param, folder=folder, vae=vae, lengths=lengths, model=model)


def normalized(description, moments):
    """Return a clip's mean as `normalize="model"` gives it."""
    column = SimpleNamespace(conventions=description.conventions, is_discrete=False)
    return affine_for("model", column, None).apply(np.split(moments, 2)[0])


def test_every_class_is_tested():
    assert {kind for kind, _ in CONFIGS.values()} == set(VIDEO_VAES)


def test_the_moments_are_those_of_diffusers(saved):
    encode = running.encoder(saved.model)
    for frames in saved.lengths:
        clips = noise_clips(frames, width=32 if frames > 9 else 64)
        found, expected = encode(clips), moments_by_diffusers(saved.vae, clips)
        assert reference.worst_error(found.values, expected) < 1e-4
        means, log_variances = np.split(expected.swapaxes(0, 1).reshape(expected.shape[1], -1), 2)
        np.testing.assert_allclose(found.stats.mean, means.mean(1), atol=1e-4)
        variances = means.var(1) + np.exp(log_variances).mean(1)
        np.testing.assert_allclose(found.stats.std**2, variances, rtol=1e-3)
    assert saved.model.description.shape == (*expected.shape[1:4], expected.shape[3])
    assert str(saved.folder) not in json.dumps(saved.model.description.settings)


def test_the_decoder_gives_as_many_frames_as_were_encoded(saved):
    decoder = saved.model.load_decoder()
    decoder.module.to("cpu")
    for frames in saved.lengths[:2]:
        moments = moments_by_diffusers(saved.vae, noise_clips(frames, width=32, count=1))
        latents = np.split(moments[0], 2)[0]
        timestep = [torch.zeros(1)] if saved.name == "LTX-Video 0.9.5" else []
        expected = saved.vae.decode(torch.tensor(latents)[None], *timestep).sample[0]
        assert decoder(latents).shape == (3, frames, 32, 32)
        np.testing.assert_allclose(decoder(latents) * 2 - 1, expected[:, -frames:], atol=1e-4)


def as_its_pipeline_normalizes(vae, latents):
    """Use each pipeline's own code, or undo what it does before it decodes."""
    config, kind = vae.config, type(vae).__name__
    if "LTX" in kind:
        pipeline = diffusers.LTX2Pipeline if "LTX2" in kind else diffusers.LTXPipeline
        statistics = vae.latents_mean, vae.latents_std, config.scaling_factor
        return pipeline._normalize_latents(latents, *statistics)
    if "Wan" in kind or "Mochi" in kind:
        mean, std = (
            torch.tensor(config[f"latents_{x}"]).view(-1, 1, 1, 1) for x in ("mean", "std")
        )
        return (latents - mean) / std * config.get("scaling_factor", 1)
    return latents * config.scaling_factor


def test_latents_are_normalized_as_in_the_pipeline(saved):
    channels = saved.model.description.shape[0]
    moments = np.random.default_rng(0).standard_normal((channels, 2, 3, 4), np.float32)
    expected = as_its_pipeline_normalizes(saved.vae, torch.tensor(moments[None, : channels // 2]))
    np.testing.assert_allclose(normalized(saved.model.description, moments), expected[0], atol=1e-5)


def test_half_precision_is_that_of_diffusers(saved):
    clips = noise_clips(saved.lengths[1], width=32, count=1)
    found = running.run_model(saved.model, clips, "bfloat16")
    assert found.precision == "bfloat16"
    halved = torch.nn.Module.bfloat16(copy.deepcopy(saved.vae))
    expected = halved.encode(signed(clips).bfloat16()).latent_dist.parameters.float()
    assert reference.worst_error(found.values, expected) < 1e-3


def test_tiles_give_the_tiled_values_of_diffusers_under_another_fingerprint(saved):
    tiled = video_vae(saved.folder, tiling=True)
    assert tiled.description.settings == saved.model.description.settings | {"tiling": True}
    assert video_vae(saved.folder, tiling=False).description.settings != tiled.description.settings
    clips = noise_clips(1 if saved.name == "Mochi" else saved.lengths[1], width=544, count=1)
    whole = moments_by_diffusers(saved.vae, clips)
    saved.vae.enable_tiling()
    expected = moments_by_diffusers(saved.vae, clips)
    saved.vae.disable_tiling()
    found = running.run_model(tiled, clips).values
    assert reference.worst_error(found, expected) < 1e-5 < reference.worst_error(found, whole)


def test_a_length_that_would_be_cut_is_refused_with_the_nearest_ones(saved):
    nearest = {4: "9 or 13", 6: "7 or 13", 8: "9 or 17"}
    time = saved.model.description.conventions["temporal_downsampling"]
    with pytest.raises(RecipeError, match=rf"video\.frames has 12, .* Use {nearest[time]}\."):
        video_vae(saved.folder, {"frames": [1, 12]})


@pytest.mark.parametrize("is_inverted", [False, True])
def test_cogvideox_scales_its_first_frame_as_its_pipeline_does(tmp_path, monkeypatch, is_inverted):
    vae = save_video_vae(tmp_path, "CogVideoX", invert_scale_latents=is_inverted)
    posterior = diffusers.models.autoencoders.vae.DiagonalGaussianDistribution
    monkeypatch.setattr(posterior, "sample", lambda self, generator=None: self.mean)
    pipeline = SimpleNamespace(
        vae=vae,
        vae_scale_factor_temporal=4,
        vae_scale_factor_spatial=8,
        vae_scaling_factor_image=vae.config.scaling_factor,
        transformer=SimpleNamespace(config=SimpleNamespace(patch_size_t=None)),
        scheduler=SimpleNamespace(init_noise_sigma=1),
    )
    clips, model = noise_clips(1, count=1), video_vae(tmp_path)
    _, expected = diffusers.CogVideoXImageToVideoPipeline.prepare_latents(
        pipeline, signed(clips)[:, :, 0], 1, 16, 1, 32, 64, torch.float32
    )
    found = normalized(model.first_frame_description, running.run_model(model, clips).values[0])
    np.testing.assert_allclose(found, expected[0].transpose(0, 1), atol=1e-4)
    assert model.description.conventions["scaling_factor"] == vae.config.scaling_factor


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Wan 2.1", "CogVideoX"])
def test_a_compiled_encoder_gives_the_same_moments(tmp_path, graphs, name):
    vae, clips = save_video_vae(tmp_path / "vae", name), noise_clips(17, 16, 16)
    encoded = running.encoder(video_vae(tmp_path / "vae"), batch_size=2, compile=True)(clips)
    assert graphs
    assert encoded.usage.forms[0].fast_path == "torch.compile"
    assert reference.worst_error(encoded.values, moments_by_diffusers(vae, clips)) < 1e-4


def test_a_config_whose_strides_are_not_those_of_its_layers_is_refused(tmp_path):
    blocks = {
        f"{way}_block_types": [f"HunyuanVideo{way.title()}Block3D"] * 2 for way in ("up", "down")
    }
    save_video_vae(tmp_path, "HunyuanVideo", block_out_channels=[8, 8], **blocks)
    with pytest.raises(ModelError, match=r"into \(1, 8, 16\), but its config implies \(1, 4, 8\)"):
        running.run_model(video_vae(tmp_path), noise_clips(1))


def test_each_kind_of_vae_is_refused_for_the_other_medium(tmp_path, vae_folder):
    save_video_vae(tmp_path, "HunyuanVideo")
    with pytest.raises(RecipeError, match=r"encodes video\. Put `video` in the place of `image`"):
        running.vae(tmp_path)
    for model in (vae_folder, "stabilityai/sd-vae-ft-mse"):
        with pytest.raises(
            RecipeError, match=r"is for video, .* AutoencoderKL\. Use `preset: wan`"
        ):
            video_vae(model)
    with pytest.raises(RecipeError, match=r"vae\.tiling is only for a recipe with `video`"):
        running.vae(vae_folder, tiling=True)


def test_the_demo_vae_encodes_and_decodes_each_frame_by_itself():
    clips, of_images = noise_clips(3, count=1), running.vae("builtin:tiny")
    model = video_vae("builtin:tiny", {"frames": 3})
    expected = running.run_model(of_images, list(clips[0])).values
    found = running.run_model(model, clips).values[0]
    np.testing.assert_allclose(found.swapaxes(0, 1), expected, atol=1e-4)
    decoded = model.load_decoder()(found[:4])
    np.testing.assert_allclose(decoded[:, 2], of_images.load_decoder()(found[:4, 2]), atol=1e-4)


def in_wans_own_layout(tensors):
    """Rename diffusers' tensors as Wan's authors name them."""
    renames = [
        (r"^quant_conv", "conv1"),
        (r"^post_quant_conv", "conv2"),
        (r"conv_shortcut", "shortcut"),
        (r"\.norm([12])", lambda m: f".residual.{3 * int(m[1]) - 3}"),
        (r"\.conv([12])", lambda m: f".residual.{4 * int(m[1]) - 2}"),
        (r"conv_in", "conv1"),
        (r"norm_out", "head.0"),
        (r"conv_out", "head.2"),
        (r"mid_block\.attentions\.0", "middle.1"),
        (r"mid_block\.resnets\.(\d)", lambda m: f"middle.{2 * int(m[1])}"),
        (r"down_blocks", "downsamples"),
        (r"up_blocks\.(\d)\.resnets\.(\d)", lambda m: f"upsamples.{4 * int(m[1]) + int(m[2])}"),
        (r"up_blocks\.(\d)\.upsamplers\.0", lambda m: f"upsamples.{4 * int(m[1]) + 3}"),
    ]
    for pattern, replacement in renames:
        tensors = {re.sub(pattern, replacement, name): t for name, t in tensors.items()}
    return tensors


@pytest.mark.parametrize("save", [torch.save, save_file])
def test_wans_own_file_equals_its_diffusers_folder(tmp_path, save):
    vae = save_video_vae(tmp_path / "folder", num_res_blocks=2)
    tensors = in_wans_own_layout(vae.state_dict())
    assert convert_wan_vae_to_diffusers(tensors).keys() == vae.state_dict().keys()
    save(tensors, path := tmp_path / "Wan2.1_VAE.pth")
    model, clips = video_vae(path), noise_clips(5, count=1)
    moments = running.run_model(model, clips).values
    assert reference.worst_error(moments, moments_by_diffusers(vae, clips)) < 1e-5
    of_folder = video_vae(tmp_path / "folder")
    assert model.description.conventions | {"model": 0} == of_folder.description.conventions | {
        "model": 0
    }
    latents = moments[0, :16]
    np.testing.assert_array_equal(model.load_decoder()(latents), of_folder.load_decoder()(latents))
    as_image = running.run_model(running.vae(path), [clips[0][0]]).values
    assert reference.worst_error(as_image, moments[:, :, 0]) < 1e-4


def test_the_single_file_of_wans_5b_model_is_refused_with_the_way_out(tmp_path):
    tensors = {
        "encoder.conv1.weight": torch.ones(8, 12, 3, 3, 3),
        "encoder.head.0.gamma": torch.ones(8),
    }
    save_file(tensors, tmp_path / "wan2.2_vae.safetensors")
    with pytest.raises(ModelError, match=r"5B model.* Use Wan-AI/Wan2\.2-TI2V-5B-Diffusers"):
        video_vae(tmp_path / "wan2.2_vae.safetensors")
