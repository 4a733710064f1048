import json
import os
import shutil

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL
from huggingface_hub import constants
from PIL import Image

from latent_assets.errors import ModelError, RecipeError
from latent_assets.models.vaes import registry
from latent_assets_tests import reference
from latent_assets_tests.datasets import PHOTOS
from latent_assets_tests.models.running import crops, run_model, vae
from latent_assets_tests.seeded import WEIGHTS, edit_weights, save_vae

CONFIGS = {
    "sd": {"widths": (128, 256, 512, 512), "layers_per_block": 2, "norm_num_groups": 32},
    "flux": {"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False},
    "no attention": {"widths": (8, 8), "mid_block_add_attention": False, "act_fn": "gelu"},
    "pickled": {"saving": {"safe_serialization": False}},
    "in parts": {"saving": {"max_shard_size": "50KB"}},
}


@pytest.fixture
def folder(tmp_path, vae_folder):
    return shutil.copytree(vae_folder, tmp_path / "vae")


def assert_matches_diffusers(model, folder, **options):
    expected = reference.moments(folder, crops(32), **options)
    assert reference.worst_error(run_model(model, crops(32)).values, expected) < 1e-4


@pytest.mark.parametrize("name", CONFIGS)
def test_moments_are_those_of_diffusers(tmp_path, name):
    assert_matches_diffusers(vae(save_vae(tmp_path, **CONFIGS[name])), tmp_path)


def test_a_variant_in_a_subfolder(tmp_path):
    save_vae(tmp_path / "vae", saving={"variant": "fp16"})
    options = {"subfolder": "vae", "variant": "fp16"}
    assert_matches_diffusers(vae(tmp_path, **options), tmp_path, **options)


def test_an_old_checkpoint_with_a_sparse_config(folder, vae_folder):
    def use_old_names(tensors):
        renames = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
        for new, old in renames.items():
            for name in [name for name in tensors if new in name]:
                tensors[name.replace(new, old)] = tensors.pop(name)

    config = json.loads((folder / "config.json").read_text())
    kept = ["_class_name", "block_out_channels", "down_block_types", "norm_num_groups"]
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in kept}))
    model = vae(edit_weights(folder, use_old_names))
    assert_matches_diffusers(model, vae_folder)
    assert model.description.conventions["scaling_factor"] == AutoencoderKL().config.scaling_factor


def test_only_the_encoder_is_loaded(vae_folder):
    whole = AutoencoderKL.from_pretrained(vae_folder)
    expected = {name for name in whole.state_dict() if name.startswith(("encoder.", "quant_conv."))}
    assert set(vae(vae_folder).load().body.state_dict()) == expected


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop("quant_conv.bias"), "missing: quant_conv.bias"),
        (lambda tensors: tensors.update({"encoder.x": torch.ones(1)}), "unexpected: encoder.x"),
    ],
)
def test_weights_that_do_not_fit_are_refused(folder, edit, message):
    with pytest.raises(ModelError, match=message):
        vae(edit_weights(folder, edit)).load()


def test_pickled_code_is_not_run(folder):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    (folder / WEIGHTS).unlink()
    torch.save({"encoder.x": MakesAFolder()}, folder / "diffusion_pytorch_model.bin")
    with pytest.raises(ModelError, match="cannot read"):
        vae(folder).load()
    assert not (folder / "ran").exists()


def test_what_cannot_work_is_refused(folder):
    with pytest.raises(
        RecipeError, match=r"is 250, but this VAE downsamples by 8\. Use 248 or 256"
    ):
        vae(folder, size=250)
    with pytest.raises(RecipeError, match="only built-in model"):
        vae("builtin:huge")
    with pytest.raises(ModelError, match="does not exist"):
        vae(folder / "absent")
    (folder / "config.json").write_text('{"_class_name": "AutoencoderKL", "act_fn": "novel"}')
    with pytest.raises(ModelError, match="cannot build"):
        vae(folder).load()
    (folder / "config.json").write_text('{"_class_name": "AutoencoderDC"}')
    with pytest.raises(ModelError, match="lacks 'in_channels'"):
        vae(folder)


def test_without_a_network_a_cached_model_loads_and_another_fails(
    tmp_path, vae_folder, monkeypatch
):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    commit, cached = "a" * 40, tmp_path / "models--lab--pipeline"
    shutil.copytree(vae_folder, cached / "snapshots" / commit / "vae")
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)

    described = vae("lab/pipeline", subfolder="vae").description
    assert described.conventions["revision"] == commit
    assert vae("lab/pipeline").description.settings == described.settings
    assert described.settings == vae(vae_folder).description.settings
    with pytest.raises(ModelError, match=r"model lab/other .* Check the name"):
        vae("lab/other")


def test_the_demo_model_is_small_labelled_and_better_than_a_thumbnail():
    folder = registry._DEMO_FOLDER
    assert sum(path.stat().st_size for path in folder.iterdir()) < 3e6
    model = vae("builtin:tiny", size=256)
    assert model.description.conventions["demo_model"]

    (held_out,) = [photo for photo in PHOTOS if photo.stem == "coffee"]
    crop = reference.adm_crop(held_out.read_bytes(), 256)
    moments = torch.from_numpy(run_model(model, [crop]).values)
    assert moments.shape == (1, 8, 32, 32)
    decoded = AutoencoderKL.from_pretrained(folder).decode(moments[:, :4]).sample.detach()
    restored = (decoded[0].permute(1, 2, 0).numpy() + 1) * 127.5
    thumbnail = np.asarray(Image.fromarray(crop).resize((32, 32)).resize((256, 256)), float)
    assert np.square(restored - crop).mean() < np.square(thumbnail - crop).mean()
