"""Every feature encoder in the table, at its full width with one block."""

import json
from functools import partial

import pytest
import timm

from latent_assets.models import FEATURE_MODELS
from latent_assets_tests import reference
from latent_assets_tests.models.checkpoints import CHECKPOINTS
from latent_assets_tests.models.running import crops, run_model


@pytest.mark.parametrize("name", FEATURE_MODELS)
def test_a_model_does_what_it_describes(name, tmp_path, monkeypatch):
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, depth=1))
    weights, expected = CHECKPOINTS[name](tmp_path, crops(256))
    model = FEATURE_MODELS[name](str(weights), 256)
    encoded = run_model(model, crops(256))
    assert reference.worst_error(encoded.values, expected) < 1e-4
    assert model.description.dimensions == ("token", "channel")
    assert model.description.shape == expected.shape[1:]
    assert encoded.stats.mean.shape == expected.shape[2:]
    assert model.description.conventions["family"] == name.partition("-")[0]
    assert str(tmp_path) not in json.dumps(model.description.settings)
