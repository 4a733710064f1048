import argparse
import shutil
from collections import defaultdict, deque

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from latent_assets.errors import ModelError
from latent_assets.recipe import preset_settings
from latent_assets_tests import reference, seeded
from latent_assets_tests.models.running import crops, run_model, vae
from latent_assets_tests.reference_networks import latent_diffusion_moments

SD = seeded.latent_diffusion_vae((32, 32, 64, 64), channels=4, attends_in_last_level=False)
KL_16 = seeded.latent_diffusion_vae()


def whole_model(text_encoder):
    others = {"model.diffusion_model.out.bias": torch.ones(1), f"{text_encoder}.x": torch.ones(1)}
    return {f"first_stage_model.{name}": tensor for name, tensor in SD.items()} | others


def assert_encodes_like(model, weights):
    expected = latent_diffusion_moments(weights, crops(32))
    assert reference.worst_error(run_model(model, crops(32)).values, expected) < 1e-4


def test_kl16_at_its_full_size(tmp_path):
    weights = seeded.latent_diffusion_vae((128, 128, 256, 256, 512))
    torch.save({"model": weights}, tmp_path / "kl16.ckpt")
    model = vae(tmp_path / "kl16.ckpt")
    assert_encodes_like(model, weights)
    assert sum(p.numel() for p in model.load().body.parameters()) == 28_266_816
    assert model.description.conventions["scaling_factor"] == 0.2325


@pytest.mark.parametrize(
    ("save", "scale", "is_guessed"),
    [
        (lambda path: save_file(SD, path), 0.18215, True),
        (lambda path: torch.save(SD, path, _use_new_zipfile_serialization=False), 0.18215, True),
        (lambda path: save_file(whole_model("conditioner.embedders.1"), path), 0.13025, False),
        (lambda p: torch.save({"state_dict": whole_model("cond_stage_model")}, p), 0.18215, False),
    ],
)
def test_stable_diffusion_checkpoints(tmp_path, save, scale, is_guessed, caplog):
    save(tmp_path / "sd.ckpt")
    model = vae(tmp_path / "sd.ckpt")
    assert_encodes_like(model, SD)
    assert model.description.conventions["scaling_factor"] == scale
    assert ("Set vae.scaling_factor" in caplog.text) == is_guessed


def test_the_recipe_gives_what_a_file_cannot(tmp_path, caplog):
    save_file(SD, tmp_path / "sdxl_vae.safetensors")
    for preset in ("sdxl-1024", "kdiffusion-512"):
        model = vae(**preset_settings(preset)["vae"] | {"model": tmp_path / "sdxl_vae.safetensors"})
        assert model.description.conventions["scaling_factor"] == 0.13025
    assert caplog.text == ""
    flux = seeded.latent_diffusion_vae((32, 32, 64, 64), attends_in_last_level=False)
    save_file(flux, path := tmp_path / "ae.safetensors")
    assert vae(path).description.conventions["scaling_factor"] is None
    given = {"scaling_factor": 0.3611, "shift_factor": 0.1159}
    assert given.items() <= vae(path, **given).description.conventions.items()


def test_a_diffusers_file_takes_the_config_beside_it(tmp_path):
    seeded.save_vae(tmp_path, saving={"variant": "fp16"})
    described = vae(tmp_path / "diffusion_pytorch_model.fp16.safetensors").description
    assert described.settings == vae(tmp_path, variant="fp16").description.settings


class Hyperparameters(dict):
    pass


class Calls:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("is_zip", [True, False])
def test_what_else_a_training_run_pickled_is_passed_over_and_not_run(tmp_path, is_zip):
    extras = {
        "args": argparse.Namespace(lr=np.float64(1e-4), gpus={0, 1}),
        "hyper_parameters": Hyperparameters(losses=deque([1, 2]), seen=defaultdict(list, a=[1])),
        "callbacks": {argparse.Action: Calls(shutil.copyfile, (__file__, str(tmp_path / "ran")))},
    }
    path = tmp_path / "kl16.ckpt"
    torch.save({"model": KL_16, **extras}, path, _use_new_zipfile_serialization=is_zip)
    assert_encodes_like(vae(path), KL_16)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda p: torch.save({"model": KL_16, "x": Calls(exec, ("1",))}, p), "run builtins.exec"),
        (lambda p: p.write_text("\n<!DOCTYPE html>"), "a web page"),
    ],
)
def test_what_is_no_checkpoint_is_named(tmp_path, save, message):
    save(tmp_path / "kl16.ckpt")
    with pytest.raises(ModelError, match=message):
        vae(tmp_path / "kl16.ckpt")


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({n: t for n, t in KL_16.items() if ".down.4.attn." not in n}, "missing: .*attentions"),
        ({n: t for n, t in KL_16.items() if "quant_conv" not in n}, "missing: quant_conv"),
        (KL_16 | {"encoder.extra": torch.ones(1)}, "unexpected: encoder.extra"),
        (seeded.plain_vit(8, 16, 2), "holds no whole encoder"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path, weights, message):
    torch.save({"model": weights}, tmp_path / "kl16.ckpt")
    with pytest.raises(ModelError, match=message):
        vae(tmp_path / "kl16.ckpt").load()


@pytest.mark.parametrize("save", [save_file, torch.save])
@pytest.mark.parametrize("length", [0, 50, -1000])
def test_a_download_cut_short_is_refused(tmp_path, save, length):
    save(SD, path := tmp_path / "sd.ckpt")
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ModelError, match=r"cannot read .* as weights"):
        vae(path).load()
