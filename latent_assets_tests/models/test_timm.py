import pytest
import timm
import torch
from torch.nn.functional import interpolate
from torchvision.transforms import Normalize

from latent_assets.errors import ModelError
from latent_assets.models import find_feature_model
from latent_assets.recipe import FeatureSettings
from latent_assets_tests import reference
from latent_assets_tests.models.running import crops, run_model

IMAGES = crops(256)


@torch.no_grad()
def features_of(model, side):
    config = timm.data.resolve_model_data_config(model)
    pixels = torch.cat([reference.as_tensor(image) for image in IMAGES])
    pixels = interpolate(pixels, side, mode="bicubic", antialias=True)
    return model.eval().forward_features(Normalize(config["mean"], config["std"])(pixels))


def ours(name, **settings):
    model = find_feature_model(FeatureSettings(name=f"timm:{name}", **settings), 256)
    return run_model(model, IMAGES).values


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "resnet18"])
def test_published_weights_of_a_convolutional_network(name):
    expected = features_of(timm.create_model(name, pretrained=True), 224)
    assert reference.worst_error(ours(name), expected.flatten(2).transpose(1, 2)) < 1e-4


@pytest.mark.parametrize(
    ("name", "side", "as_tokens"),
    [
        ("deit_tiny_distilled_patch16_224", 224, lambda features: features[:, 2:]),
        ("vit_tiny_patch16_224", 256, lambda features: features[:, 1:]),
        ("swin_tiny_patch4_window7_224", 224, lambda features: features.flatten(1, 2)),
        ("vit_small_patch16_dinov3", 256, lambda features: features[:, 5:]),
    ],
)
def test_a_fine_tuned_checkpoint_of_each_kind_of_output(tmp_path, name, side, as_tokens):
    torch.manual_seed(0)
    torch.save(timm.create_model(name, num_classes=3).state_dict(), path := tmp_path / "a.pth")
    overlay = {"file": str(path), "num_classes": 3, "custom_load": False}
    model = timm.create_model(name, True, pretrained_cfg_overlay=overlay, img_size=side)
    values = ours(name, weights=str(path), input_size=side)
    assert reference.worst_error(values, as_tokens(features_of(model, side))) < 1e-4


def test_a_class_token_that_timm_does_not_count_is_dropped(tmp_path):
    torch.save((model := timm.create_model("coat_lite_tiny")).state_dict(), tmp_path / "a.pth")
    values = ours("coat_lite_tiny", weights=str(tmp_path / "a.pth"))
    assert reference.worst_error(values, features_of(model, 224)[:, 1:]) < 1e-4


@pytest.mark.parametrize(
    ("name", "saved", "message"),
    [
        ("pit_ti_224", "pit_ti_224", "no grid of patches"),
        ("vit_small_patch16_224", "vit_small_patch32_224", "patches have 32 pixels, not 16"),
    ],
)
def test_what_would_give_other_features_is_refused(tmp_path, name, saved, message):
    torch.save(timm.create_model(saved).state_dict(), tmp_path / "a.pth")
    with pytest.raises(ModelError, match=message):
        ours(name, weights=str(tmp_path / "a.pth"))


def test_a_name_with_and_without_its_tag_is_one_model():
    first, second = (
        find_feature_model(FeatureSettings(name=f"timm:{name}"), 256).description.settings
        for name in ("resnet18", "resnet18.a1_in1k")
    )
    assert first == second


def test_weights_of_another_model_are_refused():
    with pytest.raises(ModelError, match=r"do not fit the model \(missing"):
        ours("resnet34", weights="timm/resnet18.a1_in1k")
