"""These tests call `materialize_all` as scripts and notebooks do."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from latent_assets.defs import materialize_all
from latent_assets.pipeline import Observer, prepare_run
from latent_assets.recipe import load_recipe


def directly(function):
    return function()


def in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def in_an_event_loop(function):
    async def cell():
        return function()

    return asyncio.run(cell())


@pytest.mark.parametrize("call", [directly, in_a_thread, in_an_event_loop])
def test_a_run_returns_the_coverage_that_its_observer_hears_of(project, call, recwarn):
    heard, observer = [], Observer()
    observer.surveyed = heard.append
    prepared = prepare_run(load_recipe(project.recipe_file()))
    coverage = call(lambda: materialize_all(prepared, observer))
    assert (coverage.samples, coverage.snapshot) == (10, 1)
    assert heard == [coverage]
    assert not [each for each in recwarn if each.category is RuntimeWarning]
