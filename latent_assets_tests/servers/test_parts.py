import json
import subprocess
from contextlib import ExitStack

import pytest

from latent_assets_tests.datasets import tool
from latent_assets_tests.processes import started
from latent_assets_tests.views import same, view

pytestmark = pytest.mark.servers


def test_parts_that_start_together_on_a_new_store_publish_it_once(project):
    project.run(store="alone.zarr")
    command = tool("latent-assets"), "run", project.recipe_file(), "--json", "--part"
    with ExitStack() as stack:
        calls = (started(*command, f"{n}/4", stdout=subprocess.PIPE) for n in range(4))
        parts = list(map(stack.enter_context, calls))
        results = [json.loads(part.communicate(timeout=300)[0]) for part in parts]
    assert [part.returncode for part in parts] == [0] * 4
    assert [result["encoded"]["vae_moments"] for result in results] == [4, 4, 2, 0]
    assert project.open().version == 1
    assert same(view(project.store), view(project.folder / "alone.zarr"))
