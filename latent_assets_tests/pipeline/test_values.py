"""From files to the store, against the plain loop."""

import numpy as np
import pytest

from latent_assets_tests import reference
from latent_assets_tests.datasets import Project, jpeg, write_files, write_tar


@pytest.fixture(scope="module")
def full_run(tmp_path_factory, vae_folder):
    project = Project(tmp_path_factory.mktemp("full"), vae_folder)
    write_files(project.source, {"cat/3-broken.jpg": jpeg(3)[:900]})
    encoded = project.run(
        image={"size": 256, "flip": True},
        features=["dinov2-vit-s"],
        precision="float32",
        num_workers=2,
    )
    assert encoded == (10, 10)
    return project


@pytest.mark.parametrize("suffix", ["", "_flip"])
def test_moments_and_features(full_run, vae_folder, suffix):
    store = full_run.open()
    crops = [reference.adm_crop(full_run.files[key], 256) for key in store.keys]
    crops = [np.fliplr(crop) if suffix else crop for crop in crops]
    for column, expected in [
        (f"moments{suffix}", reference.moments(vae_folder, crops)),
        (f"features{suffix}/dinov2-vit-s", reference.patch_tokens("facebook/dinov2-small", crops)),
    ]:
        assert reference.worst_error(store.read(column, range(10)), expected) < 1e-4


def test_every_input_is_stored_or_rejected(full_run):
    store = full_run.open()
    assert store.keys == list(full_run.files)
    np.testing.assert_array_equal(store.labels, np.array([0] * 6 + [1] * 4, np.int64), strict=True)
    assert store.classes == ["cat", "dog"]
    assert list(store.rejects) == ["cat/3-broken.jpg"]
    assert "cut short" in store.rejects["cat/3-broken.jpg"]


def test_feature_statistics_cover_both_orientations(full_run):
    store = full_run.open()
    both = [store.read(f"{kind}/dinov2-vit-s", range(10)) for kind in ("features", "features_flip")]
    tokens = np.concatenate(both).reshape(-1, 384).astype(np.float64)
    stats = store.stats("features/dinov2-vit-s")
    np.testing.assert_allclose(stats.mean, tokens.mean(0), rtol=1e-9)
    np.testing.assert_allclose(stats.std, tokens.std(0), rtol=1e-9)


@pytest.mark.parametrize("storage", ["float16", "float32"])
@pytest.mark.parametrize(("shard_size", "batch_size"), [(1, 1), (4, 3), (100, 100)])
def test_latent_statistics_however_the_data_is_split(project, storage, shard_size, batch_size):
    image = {"size": 32, "flip": True}
    project.run(image=image, storage=storage, shard_size=shard_size, batch_size=batch_size)
    store = project.open()
    moments = np.concatenate([store.read(column, range(10)) for column in store.columns])
    stats = store.stats("latents")
    assert (moments.dtype, stats.mean.dtype) == (storage, np.float64)
    np.testing.assert_allclose(
        (stats.mean, stats.std), reference.latent_statistics(moments), rtol=1e-9
    )


def test_archives_and_a_flat_folder_in_one_source(project, vae_folder):
    source = write_files(project.folder / "mixed", {"\udcff é.jpg": jpeg(0)})
    write_tar(source / "a.tar", {"x.jpg": jpeg(1), "bad.jpg": b"", "x.cls": b"7", "bad.cls": b"8"})
    write_tar(source / "b.tgz", {"x.cls": b"9", "x.jpg": jpeg(2)}, "w:gz")
    write_tar(source / "c.tar", {"notes.txt": b""})
    project.run(source="mixed", max_rejected=0.5, num_workers=1, precision="float32")

    store = project.open()
    assert store.keys == ["\udcff é.jpg", "a.tar/x.jpg", "b.tgz/x.jpg"]
    assert store.labels.tolist() == [-1, 7, 9]
    assert store.rejects == {"a.tar/bad.jpg": "the file is empty"}
    expected = reference.moments(vae_folder, [reference.adm_crop(jpeg(n), 32) for n in range(3)])
    assert reference.worst_error(store.read("moments", range(3)), expected) < 1e-4
