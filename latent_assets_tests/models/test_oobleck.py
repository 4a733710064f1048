import pytest

from latent_assets.errors import RecipeError
from latent_assets.models.vaes import networks
from latent_assets_tests import reference, seeded
from latent_assets_tests.models.running import run_model, vae
from latent_assets_tests.sounds import noise


def test_stable_audios_full_architecture(tmp_path):
    folder = seeded.save_oobleck(tmp_path, encoder_hidden_size=128, decoder_input_channels=64)
    clips = [noise(3 * 2048 + 2047)]
    values = run_model(vae(folder, None), clips).values
    assert values.shape == (1, 128, 3)
    assert reference.worst_error(values, reference.audio_moments(folder, clips)) < 1e-4


@pytest.mark.parametrize("ratios", [[2, 4, 4, 8, 8], [2, 3, 5, 2, 2]])
@pytest.mark.parametrize("surplus", [0, 1, -1])
def test_windows_give_the_values_of_the_whole_clip(tmp_path, monkeypatch, ratios, surplus):
    monkeypatch.setattr(networks, "WINDOW_FRAMES", 8)
    model = vae(seeded.save_oobleck(tmp_path, downsampling_ratios=ratios), None)
    clips = [noise(40 * model.description.conventions["downsampling"] + surplus)]
    (values,), (expected,) = (
        run_model(model, clips).values,
        reference.audio_moments(tmp_path, clips),
    )
    assert reference.worst_error(values.T, expected.T) < 1e-5  # frame by frame


def test_half_precision(oobleck_folder):
    clips = [noise(4096)]
    encoded = run_model(vae(oobleck_folder, None), clips, "bfloat16")
    error = reference.worst_error(encoded.values, reference.audio_moments(oobleck_folder, clips))
    assert (encoded.precision, 1e-4 < error < 1e-1) == ("bfloat16", True)


def test_a_model_for_the_other_medium_is_refused(oobleck_folder, vae_folder):
    with pytest.raises(RecipeError, match="encodes audio"):
        vae(oobleck_folder, 256)
    with pytest.raises(RecipeError, match=r"is for audio, but .* encodes images"):
        vae(vae_folder, None)
    with pytest.raises(RecipeError, match=r"vae\.attention is for images"):
        vae(oobleck_folder, None, attention="none")
