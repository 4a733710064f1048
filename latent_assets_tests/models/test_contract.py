"""Every feature encoder in the table, at its full width with one block, against transformers."""

import json
from functools import partial

import pytest
import timm
import torch
from transformers import Dinov2Config, Dinov2Model

from latent_assets.models import FEATURE_MODELS
from latent_assets_tests import reference
from latent_assets_tests.models.running import crops, run_model

PUBLISHED_CONFIGS = {
    "dinov2-vit-s": {"hidden_size": 384, "num_attention_heads": 6},
    "dinov2-vit-b": {"hidden_size": 768, "num_attention_heads": 12},
    "dinov2-vit-l": {"hidden_size": 1024, "num_attention_heads": 16},
    "dinov2-vit-g": {"hidden_size": 1536, "num_attention_heads": 24, "use_swiglu_ffn": True},
}


@pytest.mark.parametrize("name", FEATURE_MODELS)
def test_a_model_does_what_it_describes(name, tmp_path, monkeypatch):
    torch.manual_seed(0)
    config = Dinov2Config(num_hidden_layers=1, image_size=518, **PUBLISHED_CONFIGS[name])
    dino = Dinov2Model(config)
    for parameter in dino.parameters():  # biases start as zeros and scales as ones
        parameter.data += 0.02 * torch.randn_like(parameter)
    dino.save_pretrained(tmp_path)
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, depth=1))

    model, images = FEATURE_MODELS[name](str(tmp_path), 256), crops(256)
    encoded = run_model(model, images)
    assert reference.worst_error(encoded.values, reference.patch_tokens(tmp_path, images)) < 1e-4
    assert model.description.dimensions == ("token", "channel")
    assert encoded.stats.mean.shape == (config.hidden_size,)
    assert str(tmp_path) not in json.dumps(model.description.settings)
