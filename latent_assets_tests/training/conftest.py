import pytest

from latent_assets_tests.datasets import Project


@pytest.fixture(scope="package")
def path(tmp_path_factory, vae_folder):
    """Ten samples with mirrors. Three or more rows of features fill a block of shared memory."""
    project = Project(tmp_path_factory.mktemp("training"), vae_folder)
    project.run(image={"size": 64, "flip": True}, features=["dinov2-vit-s"])
    return project.store
