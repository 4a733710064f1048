from functools import partial

import pytest
import timm
import torch
from torch.nn.functional import interpolate
from torchvision.transforms import Normalize

from latent_assets.errors import ModelError, RecipeError
from latent_assets.models import find_feature_model
from latent_assets.recipe import FeatureSettings
from latent_assets_tests import reference, seeded
from latent_assets_tests.models.checkpoints import save_moco
from latent_assets_tests.models.running import crops, run_model
from latent_assets_tests.reference_networks import IMAGENET, vit_tokens


@pytest.mark.parametrize(("size", "tokens"), [(256, 256), (512, 1024)])
def test_trained_weights_give_repas_tokens(size, tokens):
    images = crops(size, count=1)
    values = run_model(
        find_feature_model(FeatureSettings(name="dinov2-vit-s"), size), images
    ).values
    assert values.shape == (1, tokens, 384)
    repa = reference.patch_tokens("facebook/dinov2-small", images)
    obvious = reference.patch_tokens("facebook/dinov2-small", images, repa_positions=False)
    assert reference.worst_error(values, repa) < 1e-4
    assert reference.worst_error(values, obvious) > 1e-3


def test_mocos_misnamed_weights_are_repaired(tmp_path, monkeypatch):
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, depth=15, embed_dim=32))
    weights = seeded.plain_vit(32, 16, 16, depth=15)
    misnamed = {
        name.replace("13.norm1", "13.norm13")
        .replace("13.mlp.fc1", "13.mlp.fc13")
        .replace("14.norm2", "14.norm14")
        .replace("14.mlp.fc2", "14.mlp.fc14"): tensor
        for name, tensor in weights.items()
    }
    feature = FeatureSettings(name="mocov3-vit-l", weights=str(save_moco(misnamed, tmp_path / "m")))
    values = run_model(find_feature_model(feature, 256), crops(256)).values
    assert reference.worst_error(values, vit_tokens(weights, crops(256), 16, 256)) < 1e-4


def test_registers_in_timms_own_layout(tmp_path):
    name = "vit_small_patch14_reg4_dinov2"
    torch.manual_seed(0)
    torch.save(timm.create_model(name, init_values=0.5).state_dict(), path := tmp_path / "a.pth")
    overlay = {"file": str(path)}
    vit = timm.create_model(name, True, pretrained_cfg_overlay=overlay, img_size=224).eval()
    pixels = Normalize(*IMAGENET)(reference.as_tensor(crops(256)[0]))
    expected = vit.forward_features(interpolate(pixels, 224, mode="bicubic"))[:, 5:].detach()
    model = find_feature_model(FeatureSettings(name="dinov2reg-vit-s", weights=str(path)), 256)
    assert reference.worst_error(run_model(model, crops(256)[:1]).values, expected) < 1e-4


def test_weights_for_other_patches_are_refused(tmp_path):
    torch.save(seeded.plain_vit(768, 8, 28), tmp_path / "dino8.pth")
    feature = FeatureSettings(name="dinov1-vit-b", weights=str(tmp_path / "dino8.pth"))
    with pytest.raises(ModelError, match="patches have 8 pixels, not 16"):
        find_feature_model(feature, 256).load()


def test_weights_of_another_size_are_refused():
    feature = FeatureSettings(name="mine", model="dinov2-vit-b", weights="facebook/dinov2-small")
    with pytest.raises(ModelError, match=r"facebook/dinov2-small do not fit .*another shape"):
        find_feature_model(feature, 256).load()


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("dinov2-vit-s", 200, "Use 192 or 208"),
        ("dinov2-vitb", 256, "Did you mean 'dinov2-vit-b'"),
        ("clip-vit-l", 256, "Did you mean 'clip-vit-L'"),
        ("mae-vit-b", 256, "Did you mean 'mae-vit-l'"),
        ("jepa-vit-h", 256, "no weights on the hub.*--enc-type jepa-vit-h=FILE"),
        ("timm:resnet18.a1_in1", 256, "Did you mean 'resnet18.a1_in1k'"),
    ],
)
def test_a_wrong_recipe(name, size, message):
    with pytest.raises(RecipeError, match=message):
        find_feature_model(FeatureSettings(name=name), size)
