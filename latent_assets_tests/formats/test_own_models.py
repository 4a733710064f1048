"""A store of a user's own models may hold codes, plain latents, or one vector for each sample."""

import numpy as np
import pytest
import torch

import latent_assets as la
from latent_assets_tests import reference
from latent_assets_tests.cli.calling import invoke
from latent_assets_tests.formats import trainers


@pytest.fixture
def pooled(own_latents):
    crops = np.stack([reference.adm_crop(data, 32) for data in own_latents.files.values()])
    return (crops / 127.5 - 1).reshape(10, 4, 8, 4, 8, 3).mean((2, 4)).transpose(0, 3, 1, 2)


def test_status_calls_codes_codes_and_shows_no_mean_of_them(codes):
    columns = la.status(codes.store).columns
    shapes = [columns[name]["shapes"] for name in ("moments", "features/mine", "features/small")]
    assert shapes == [[[4, 4]], [[3]], [[3]]]
    shown = invoke("status", codes.store).stdout.partition("\n")[2]
    assert "int32 codes" in shown
    assert "latents" not in shown
    assert sorted(la.status(codes.store).statistics) == ["features/mine", "features/small"]
    assert f"{codes.open().stats('features/mine').std[2]:.4f}" in shown


def test_safetensors_holds_plain_latents_and_one_vector_a_sample(own_latents, pooled, tmp_path):
    rows, _ = trainers.erw(la.export(own_latents.store, "safetensors", tmp_path).path)
    found = {name: torch.stack([row[name] for row in rows]).numpy() for name in rows[0]}
    np.testing.assert_allclose(found["latents"], pooled, atol=1e-5)
    np.testing.assert_allclose(found["encoder_0_features"], pooled.mean((2, 3)), atol=1e-5)
    np.testing.assert_allclose(found["encoder_1_features"], pooled.mean((2, 3)), atol=1 / 127)


def test_repa_holds_plain_latents_as_means_without_noise(own_latents, pooled, tmp_path):
    la.export(own_latents.store, "repa", tmp_path)
    moments = np.stack([moments for _, moments, _ in trainers.repa(tmp_path)])
    np.testing.assert_allclose(moments, np.concatenate([pooled, 0 * pooled], axis=1), atol=1e-5)
