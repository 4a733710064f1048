"""Each video VAE is compared with diffusers' class, and with what its pipeline makes of a clip."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from latent_assets.models.vaes.video import VIDEO_VAES
from latent_assets.store.normalization import affine_for
from latent_assets_tests import reference
from latent_assets_tests.models import running
from latent_assets_tests.models.video_vaes import (
    CONFIGS,
    moments_by_diffusers,
    noise_clips,
    save_video_vae,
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
