import shutil

import pytest

from latent_assets_tests.cli.calling import as_json, invoke
from latent_assets_tests.datasets import jpeg, write_files
from latent_assets_tests.views import same, view


def run_part(project, part, **changes):
    result = as_json("run", project.recipe_file(**changes), "--part", part)
    return result["encoded"]["vae_moments"], result["complete"]


def test_the_last_part_to_finish_publishes(project):
    assert run_part(project, "1/2") == (4, False)
    assert view(project.store) is None
    assert run_part(project, "0/2") == (6, True)
    project.run(store="alone.zarr")
    assert same(view(project.store), view(project.folder / "alone.zarr"))

    write_files(project.source, {"cat/5.jpg": jpeg(50)})
    assert run_part(project, "0/2") == (0, False)
    assert project.open().version == 1
    assert run_part(project, "1/2") == (1, True)


def test_each_part_may_have_its_own_copy_of_the_source(project):
    shutil.copytree(project.source, project.folder / "copy")
    assert run_part(project, "0/2") == (6, False)
    assert run_part(project, "1/2", source="copy") == (4, True)
    tables = len(list(project.store.glob("samples/00000/*/")))
    assert run_part(project, "0/2") == (0, True)
    assert len(list(project.store.glob("samples/00000/*/"))) == tables


def test_a_copy_that_lacks_a_file_is_warned_of(project):
    shutil.copytree(project.source, project.folder / "copy")
    (project.folder / "copy/cat/5.jpg").unlink()
    assert "waits for the parts 1;" in invoke("run", project.recipe_file(), "--part=0/2").stderr
    result = invoke("run", project.recipe_file(source="copy"), "--part=1/2")
    assert "cat/5.jpg had a place in the plan, but cannot be found" in result.stderr


@pytest.mark.parametrize("part", ["2/2", "0/0", "-1/2", "1", "a/b", ""])
def test_a_wrong_part_is_a_wrong_call(project, part):
    result = invoke("run", project.recipe_file(), f"--part={part}")
    assert (result.exit_code, project.store.exists()) == (2, False)
    assert "Use I/N" in result.stderr
