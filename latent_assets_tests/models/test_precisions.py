"""Which precision a model gets, and what happens when it overflows. A CPU stands in for the GPU."""

import gc
import shutil
import weakref
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from latent_assets.models import KlVae, precisions
from latent_assets.models.device import arithmetic
from latent_assets_tests import reference, seeded
from latent_assets_tests.datasets import spy
from latent_assets_tests.models.gpu_stand_ins import LikeAGpu
from latent_assets_tests.models.running import crops, encoder, run_model, vae

IMAGES = crops(32)


@pytest.fixture(scope="module")
def overflowing(tmp_path_factory, vae_folder):
    return seeded.overflow_float16(shutil.copytree(vae_folder, tmp_path_factory.mktemp("o") / "v"))


@pytest.fixture(scope="module")
def fears_white(tmp_path_factory):
    folder, (dark, bright) = seeded.save_vae_that_overflows_on_white(tmp_path_factory.mktemp("w"))
    expected = reference.moments(folder, [dark, bright], lambda pixels: pixels)
    return vae(folder, pixel_range=(0, 1)), dark, bright, expected


@pytest.mark.parametrize(("precision", "bound"), [("float16", 1e-2), ("bfloat16", 1e-1)])
def test_half_precision_is_used_when_asked_for_and_its_error_is_told(vae_folder, precision, bound):
    encoded = run_model(vae(vae_folder), IMAGES, precision)
    expected = reference.moments(vae_folder, IMAGES)
    halves = (np.s_[:, :4], np.s_[:, 4:])
    error = max(reference.worst_error(encoded.values[half], expected[half]) for half in halves)
    assert encoded.precision == precision
    assert 1e-4 < error < bound
    assert encoded.usage.forms[0].error == pytest.approx(error, rel=0.01)


@pytest.mark.parametrize("precision", ["auto", "tf32"])
def test_a_cpu_stays_in_float32_and_says_nothing(vae_folder, precision, caplog):
    assert run_model(vae(vae_folder), IMAGES, precision).precision == "float32"
    assert not caplog.text


def test_auto_takes_plain_float16_if_that_is_close_enough(vae_folder, caplog):
    (form,) = run_model(vae(vae_folder), IMAGES, "auto", device=LikeAGpu()).usage.forms
    assert (form.precision, form.is_rescaled, caplog.text) == ("float16", False, "")


def test_auto_warns_when_it_falls_to_a_slow_form(overflowing, monkeypatch, caplog):
    monkeypatch.setattr(precisions, "TOLERANCE", 1e-5)
    assert run_model(vae(overflowing), IMAGES, "auto", device=LikeAGpu()).precision == "tf32"
    for words in ("tf32, which is slow", ": float16 overflows, rescaled float16 is", "bfloat16 is"):
        assert words in caplog.text


def test_a_fixed_precision_that_is_far_off_is_kept_with_a_warning(vae_folder, caplog):
    encoded = run_model(vae(vae_folder), IMAGES, "bfloat16")
    error = encoded.usage.forms[0].error
    assert (encoded.precision, error > 1e-2) == ("bfloat16", True)
    assert f"in bfloat16 is {error:.1e} from float32" in caplog.text


@pytest.mark.parametrize("precision", ["auto", "float16"])
def test_weights_that_overflow_run_rescaled(overflowing, precision, caplog):
    encode, later = encoder(vae(overflowing), precision, device=LikeAGpu()), crops(32, 6)[2:]
    encode(IMAGES)
    encoded = encode(later)
    assert (encoded.precision, encoded.usage.forms[0].is_rescaled) == ("float16", True)
    assert not caplog.text
    expected = reference.moments(overflowing, later)
    assert 1e-5 < reference.worst_error(encoded.values, expected) < 1e-2


def test_only_the_rows_that_overflow_are_redone(fears_white):
    model, dark, bright, expected = fears_white
    encode = encoder(model, "float16")
    in_float16 = encode([dark]).values[0]
    encoded = encode([dark, bright, dark])
    assert (encoded.precision, encoded.usage.redone) == ("float16, float32", 1)
    assert reference.worst_error(encoded.values[1:2], expected[1:]) < 1e-4
    assert 1e-4 < reference.worst_error(encoded.values[::2], expected[[0, 0]]) < 1e-2
    assert reference.worst_error(encoded.values[:1], [in_float16]) < 1e-2
    np.testing.assert_allclose(
        (encoded.stats.mean, encoded.stats.std), reference.latent_statistics(encoded.values)
    )


def test_a_model_that_keeps_overflowing_steps_down(fears_white, caplog):
    model, dark, bright, expected = fears_white
    encode = encoder(model, "float16")
    encode([dark])
    batches = [encode([dark, bright]) for _ in range(5)]
    assert [batch.usage.redone for batch in batches] == [1, 1, 1, 0, 0]
    assert batches[-1].usage.forms[0].is_rescaled
    assert reference.worst_error(batches[-1].values, expected) < 1e-2
    assert [caplog.text.count(words) for words in ("are redone", "keeps overflowing")] == [1, 1]


def test_without_memory_to_step_down_the_rows_are_still_redone(fears_white, monkeypatch, caplog):
    model, dark, bright, expected = fears_white
    encode = encoder(model, "float16")
    encode([dark])
    monkeypatch.setattr(precisions, "rescaled", Mock(side_effect=torch.OutOfMemoryError))
    batches = [encode([dark, bright]) for _ in range(8)]
    assert [batch.usage.redone for batch in batches] == [1] * 8
    assert reference.worst_error(batches[-1].values, expected) < 1e-2
    assert caplog.text.count("too little memory to try another form") == 1


@pytest.mark.parametrize(("repeats", "is_timed"), [(99, False), (100, True)])
def test_cudnn_is_tuned_from_the_first_call_on_a_shape_that_comes_often(
    vae_folder, repeats, is_timed
):
    encode = encoder(vae(vae_folder), "auto", "float32", LikeAGpu(), 2, batches_per_shape=repeats)
    with spy(LikeAGpu, "arithmetic") as calls:
        encode(IMAGES)
        encode(IMAGES[:1])
    in_float16 = [call.args[2] for call in calls.call_args_list if call.args[1] == "float16"]
    assert in_float16 == [is_timed, is_timed, False]


def test_a_rare_overflow_is_no_reason_to_step_down(fears_white):
    model, dark, bright, _ = fears_white
    encode = encoder(model, "float16")
    encode([dark[:8, :8]] * 250)
    assert [encode([bright]).usage.redone for _ in range(4)] == [1] * 4


def test_large_float32_weights_are_let_go_and_loaded_again_for_a_redo(fears_white, monkeypatch):
    model, dark, bright, expected = fears_white
    weights, load = [], KlVae.load

    def load_and_watch(model):
        network = load(model)
        weights.append(weakref.ref(next(network.body.parameters())))
        return network

    def alive():
        gc.collect()
        return [weight() is not None for weight in weights]

    monkeypatch.setattr(KlVae, "load", load_and_watch)
    monkeypatch.setattr(precisions, "LARGE_BYTES", 1000)
    encode = encoder(model, "float16")
    encode([dark])
    assert alive() == [False]
    assert reference.worst_error(encode([bright]).values, expected[1:]) < 1e-4
    assert alive() == [False, False]


def test_small_float32_weights_are_loaded_once(fears_white):
    model, dark, bright, _ = fears_white
    with spy(KlVae, "load") as load:
        encode = encoder(model, "float16")
        encode([dark])
        assert (encode([bright]).usage.redone, load.call_count) == (1, 1)


def switches():
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    return cudnn.conv.fp32_precision, matmul.fp32_precision, cudnn.benchmark


@pytest.mark.parametrize(
    ("name", "value"), [("allow_tf32", True), ("fp32_precision", "tf32"), ("allow_tf32", False)]
)
def test_torchs_switches_are_ours_only_during_our_calls(name, value):
    matmul = torch.backends.cuda.matmul
    try:
        setattr(matmul, name, value)
        before = switches()
        with arithmetic(allows_tf32=True, times_algorithms=True):
            assert switches() == ("tf32", "ieee", True)
        with arithmetic(allows_tf32=False, times_algorithms=False):
            assert switches() == ("ieee", "ieee", False)
        assert switches() == before
        assert (getattr(matmul, name), torch.backends.cudnn.allow_tf32) == (value, True)
    finally:
        matmul.allow_tf32 = False
