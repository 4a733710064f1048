"""A REPA dataset as the source: its moments are reused, and features are added."""

import json

import numpy as np
import pytest
from PIL import Image

from latent_assets.errors import RecipeError, SourceError
from latent_assets_tests import reference
from latent_assets_tests.cli.calling import as_json
from latent_assets_tests.datasets import encoded, jpeg, npy, write_files

CROPS = [reference.adm_crop(jpeg(n), 256) for n in range(4)]
MEAN_AND_STD = np.random.default_rng(0).uniform(0.1, 1, (4, 8, 32, 32)).astype(np.float32)
IMAGE, MOMENTS = "images/00000/img0000000{}.png", "vae-sd/00000/img-mean-std-0000000{}.npy"


@pytest.fixture
def project(project):
    labels = [[MOMENTS.format(n).removeprefix("vae-sd/"), 10 + n] for n in range(4)]
    files = {"vae-sd/dataset.json": json.dumps({"labels": labels}).encode()}
    for n, crop in enumerate(CROPS):
        files[IMAGE.format(n)] = encoded(Image.fromarray(crop), "PNG")
        files[MOMENTS.format(n)] = npy(MEAN_AND_STD[n])
    project.source = write_files(project.folder / "repa", files)
    project.settings |= {"preset": "repa-256", "source": "repa", "image": None, "vae": None}
    project.settings |= {"features": ["dinov2-vit-s"], "max_rejected": 0.9}
    return project


def assert_holds(store, items):
    assert store.labels.tolist() == [10 + n for n in items]
    moments = store.read("moments", range(len(items)))
    np.testing.assert_array_equal(moments[:, :4], MEAN_AND_STD[items, :4])
    np.testing.assert_allclose(np.exp(moments[:, 4:] / 2), MEAN_AND_STD[items, 4:], rtol=1e-6)
    tokens = reference.patch_tokens("facebook/dinov2-small", [CROPS[n] for n in items])
    assert (
        reference.worst_error(store.read("features/dinov2-vit-s", range(len(items))), tokens) < 1e-4
    )


def test_only_the_features_are_encoded(project):
    (project.source / IMAGE.format(3)).unlink()
    write_files(project.source, {"images/00000/img00000003.npy": npy(CROPS[3].transpose(2, 0, 1))})
    assert project.run(num_workers=1) == (0, 4)
    assert_holds(project.open(), [0, 1, 2, 3])
    assert project.run() == (0, 0)


def test_a_run_builds_on_an_import_and_exports_again(project):
    options = "--format", "repa", "--store", project.store, "--preset", "repa-256"
    as_json("import", project.source, *options)
    assert project.run() == (0, 4)
    assert len(list((project.store / "columns/moments").glob("*/*/000*"))) == 1
    as_json("export", project.store, "--format", "repa", "--out", project.folder / "out")
    np.testing.assert_array_equal(Image.open(project.folder / "out" / IMAGE.format(2)), CROPS[2])


def test_pairs_go_by_name_and_a_bad_half_rejects_its_pair(project):
    (project.source / IMAGE.format(0)).unlink()
    (project.source / MOMENTS.format(3)).unlink()
    cut = project.source / IMAGE.format(1)
    cut.write_bytes(cut.read_bytes()[:-2000])
    project.run()
    assert_holds(project.open(), [2])
    assert {key: reason[:17] for key, reason in project.open().rejects.items()} == {
        IMAGE.format(1): "the image is cut ",
        IMAGE.format(3): "it has no partner",
        MOMENTS.format(0): "it has no partner",
    }


def test_the_two_lists_of_labels_must_agree(project):
    def list_for_images(labels):
        pairs = [[IMAGE.format(n).removeprefix("images/"), label] for n, label in enumerate(labels)]
        (project.source / "images/dataset.json").write_text(json.dumps({"labels": pairs}))

    for labels in ([10, 12, 11, 13], [10, 11, 12]):
        list_for_images(labels)
        with pytest.raises(SourceError, match="the moments are not those of these images"):
            project.prepared()
    (project.source / "vae-sd/dataset.json").unlink()
    list_for_images([5, 6, 7, 8])
    project.run(features=[])
    assert project.open().labels.tolist() == [5, 6, 7, 8]


def test_changed_moments_are_noticed(project):
    project.run(features=[])
    write_files(project.source, {MOMENTS.format(0): npy(2 * MEAN_AND_STD[0])})
    project.run(features=[])
    np.testing.assert_array_equal(
        project.open().read("moments", [0])[0, :4], 2 * MEAN_AND_STD[0, :4]
    )


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"image": {"size": 512}}, RecipeError, r"image\.size is 512, but .* Use 256"),
        ({"image": {"flip": True}}, RecipeError, "holds no mirrored moments"),
        ({"preset": "edm2-512"}, RecipeError, "the recipe asks for others"),
        ({"vae": {"attention": "none"}}, RecipeError, "the recipe asks for others"),
        ({"source": ["repa", "images"]}, SourceError, "other parts of the source are not"),
    ],
)
def test_what_the_dataset_cannot_give(project, changes, error, message):
    with pytest.raises(error, match=message):
        project.prepared(**changes)
