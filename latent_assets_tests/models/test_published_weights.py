"""Each preset's VAE and each family of encoders, on the weights that users get.

Those that are not on the hub are looked for in the folder that CHECKPOINTS names.
"""

import argparse
import os
from pathlib import Path

import pytest
import timm
import torch
from torch.nn.functional import interpolate
from torchvision.transforms import Normalize

from latent_assets.errors import ModelError
from latent_assets.models import FEATURE_MODELS
from latent_assets_tests import reference, reference_networks
from latent_assets_tests.models.running import crops, run_model, vae
from latent_assets_tests.sounds import noise

pytestmark = pytest.mark.published_weights

IMAGES = crops(256)


def found(find, *arguments, **settings):
    try:
        return find(*arguments, **settings)
    except ModelError as error:
        if "Hugging Face Hub" not in str(error):
            raise
        pytest.skip(str(error).partition(" Check the name")[0])


def checkpoint(name):
    path = Path(os.environ.get("CHECKPOINTS", "checkpoints"), name).absolute()
    if not path.exists():
        pytest.skip(f"{name} is not on the hub. Download it to the folder that CHECKPOINTS names.")
    with torch.serialization.safe_globals([argparse.Namespace]):
        return str(path), torch.load(path, "cpu", weights_only=True)


def assert_gives(model, expected, inputs=IMAGES):
    assert reference.worst_error(run_model(model, inputs).values, expected) < 1e-4


@pytest.mark.parametrize(
    ("name", "subfolder"),
    [
        ("stabilityai/sd-vae-ft-mse", None),
        ("stabilityai/sdxl-vae", None),
        ("stabilityai/stable-diffusion-xl-base-1.0", "vae"),
        ("stabilityai/stable-diffusion-xl-base-0.9", "vae"),
        ("black-forest-labs/FLUX.1-schnell", "vae"),
        ("madebyollin/sdxl-vae-fp16-fix", None),
    ],
)
def test_image_vaes(name, subfolder):
    assert_gives(found(vae, name, 256), reference.moments(name, IMAGES, subfolder=subfolder))


def test_stable_audio():
    name, clips = "stabilityai/stable-audio-open-1.0", [noise(44100)]
    assert_gives(
        found(vae, name, None), reference.audio_moments(name, clips, subfolder="vae"), clips
    )


def test_kl16():
    path, saved = checkpoint("kl16.ckpt")
    assert_gives(
        vae(path, 256), reference_networks.latent_diffusion_moments(saved["model"], IMAGES)
    )


def test_dinov2():
    model = found(FEATURE_MODELS["dinov2-vit-b"], None, 256)
    assert_gives(model, reference.patch_tokens("facebook/dinov2-base", IMAGES))


@pytest.mark.parametrize(
    ("name", "in_timm", "side", "has_final_norm"),
    [
        ("dinov2reg-vit-s", "vit_small_patch14_reg4_dinov2.lvd142m", 224, True),
        ("dinov1-vit-b", "vit_base_patch16_224.dino", 256, True),
        ("clip-vit-L", "vit_large_patch14_clip_quickgelu_224.openai", 224, False),
        ("mae-vit-l", "vit_large_patch16_224.mae", 256, False),
    ],
)
@torch.no_grad()
def test_encoders_that_timm_publishes(name, in_timm, side, has_final_norm):
    model = found(FEATURE_MODELS[name], None, 256)
    # CLIP's repository has its weights in several files. This one has just been downloaded.
    source = {"hf_hub_filename": "open_clip_model.safetensors"} if "clip" in name else {}
    vit = timm.create_model(in_timm, True, pretrained_cfg_overlay=source, img_size=side).eval()
    vit.norm = vit.norm if has_final_norm else torch.nn.Identity()
    pixels = interpolate(torch.cat([*map(reference.as_tensor, IMAGES)]), side, mode="bicubic")
    normalize = Normalize(vit.pretrained_cfg["mean"], vit.pretrained_cfg["std"])
    assert_gives(model, vit.forward_features(normalize(pixels))[:, -256:])


@pytest.mark.parametrize(
    ("name", "file", "holder", "prefix", "heads", "side"),
    [
        ("mocov3-vit-b", "mocov3_vitb.pth", "state_dict", "module.base_encoder.", 12, 256),
        ("jepa-vit-h", "ijepa_vith.pth", "encoder", "module.", 16, 224),
    ],
)
def test_encoders_from_their_authors_files(name, file, holder, prefix, heads, side):
    path, saved = checkpoint(file)
    weights = {key.removeprefix(prefix): tensor for key, tensor in saved[holder].items()}
    expected = reference_networks.vit_tokens(weights, IMAGES, heads, side)
    assert_gives(FEATURE_MODELS[name](path, 256), expected)
