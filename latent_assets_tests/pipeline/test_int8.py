import numpy as np
import pytest
import torch
import zarr

from latent_assets import LatentDataset
from latent_assets.errors import RecipeError
from latent_assets.models.storing import to_stored
from latent_assets.pipeline import forecast, store_status
from latent_assets.quantization import as_values
from latent_assets_tests.datasets import jpeg, write_files

EXACT, INT8 = "features/dinov2-vit-s", "features/small"
FEATURES = ["dinov2-vit-s", {"name": "small", "model": "dinov2-vit-s", "storage": "int8"}]


def test_int8_features_from_the_plan_to_the_trainer(project):
    project.settings["features"] = FEATURES
    planned = forecast(project.prepared())["columns"][INT8]["bytes"]
    project.run()
    status = store_status(project.store)["columns"][INT8]
    assert (status["shapes"], status["dtype"]) == ([[4, 384]], "int8")
    assert planned == pytest.approx(status["bytes"], rel=0.01)
    assert status["bytes"] < 0.52 * 10 * 4 * 384 * 2

    write_files(project.source, {"cat/1.jpg": jpeg(50)})
    assert project.run() == (1, 1)
    store = project.open()
    exact, found = store.read(EXACT, range(10)), store.read(INT8, range(10))
    half_a_level = np.abs(exact).max(-1, keepdims=True) / 254
    assert (np.abs(found - exact) <= 1.0001 * half_a_level).all()
    np.testing.assert_allclose(store.stats(INT8).std, found.std((0, 1), np.float64), 1e-9)
    item = LatentDataset(project.store)[3]["features"]["small"]
    np.testing.assert_array_equal(item, found[3].astype(np.float16), strict=True)

    # As docs/format.md tells other readers to.
    (array,) = store.receipt(store.column(INT8), store.snapshot.shards[0]).arrays
    packed = zarr.open_array(project.store / array.path, mode="r")
    rows = packed[:]
    np.testing.assert_array_equal(rows[..., :-4] * rows[..., -4:].copy().view("<f4"), found[:4])
    assert np.isnan(as_values(np.full(8, packed.fill_value, np.int8))).all()


def test_a_token_of_zeros_stays_zero_and_one_that_cannot_be_stored_is_not_finite():
    tokens = torch.tensor([[[0.0, 0.0], [1e6, 1.0], [torch.nan, 1.0]]])
    stored, values = to_stored(tokens, "int8")
    assert as_values(stored.numpy())[0, 0].tolist() == [0, 0]
    assert values.isfinite().all(-1).tolist() == [[True, False, False]]


def test_moments_cannot_be_int8(project):
    with pytest.raises(RecipeError, match="storage is 'int8'"):
        project.prepared(storage="int8")
