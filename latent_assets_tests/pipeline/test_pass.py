"""One reading, one model load, bounded queues, and runs side by side."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from latent_assets.media.images import modality as images
from latent_assets.models import KlVae
from latent_assets.pipeline import STAGES, Observer, encode_shards, prepare_run, publish
from latent_assets.pipeline.columns.model_pool import ModelPool
from latent_assets.pipeline.stages import infer
from latent_assets.recipe import load_recipe
from latent_assets.store import ColumnWriter
from latent_assets_tests.datasets import jpeg, spy, write_files
from latent_assets_tests.views import same, view


def test_one_decode_for_all_columns_and_one_load_for_all_shards(project):
    with spy(images, "decode_image") as decode, spy(KlVae, "load") as load:
        project.run(image={"size": 32, "flip": True}, features=["dinov2-vit-s"])
    assert (decode.call_count, load.call_count) == (10, 1)


def test_reading_runs_ahead_of_writing_but_not_far(project):
    write_files(project.source, {f"cat/more-{n}.jpg": jpeg(0) for n in range(290)})
    prepared, leads = project.prepared(shard_size=1000), []

    class Watcher(Observer):
        written = 0

        def advanced(self, samples, source_bytes):
            self.written += samples
            leads.append(decode.call_count - self.written)

    with spy(images, "decode_image") as decode:
        list(encode_shards(prepared, prepared.shards, STAGES, Watcher()))
    assert decode.call_count == 300
    assert 0 < max(leads) < 40


@pytest.mark.parametrize("is_on_gpu", [False, True])
def test_only_a_gpu_is_fed_from_a_thread_of_its_own(project, monkeypatch, is_on_gpu):
    project.run(store="usual.zarr")
    start, threads = infer._start, set()

    def noting_the_thread(*arguments):
        threads.add(threading.current_thread())
        return start(*arguments)

    monkeypatch.setattr(ModelPool, "is_on_gpu", is_on_gpu)
    monkeypatch.setattr(infer, "_start", noting_the_thread)
    project.run()
    assert (threads != {threading.main_thread()}) == is_on_gpu
    assert same(view(project.store), view(project.folder / "usual.zarr"))


def test_a_gpu_goes_on_with_the_next_shard_during_a_commit(project, monkeypatch):
    append, commit, writers = ColumnWriter.append, ColumnWriter.commit, set()
    second_has_rows = threading.Event()

    def noting_the_writer(writer, *arguments):
        writers.add(writer)
        if len(writers) == 2:
            second_has_rows.set()
        append(writer, *arguments)

    def held_up(*arguments):
        assert second_has_rows.wait(60)
        return commit(*arguments)

    monkeypatch.setattr(ModelPool, "is_on_gpu", True)
    monkeypatch.setattr(ColumnWriter, "append", noting_the_writer)
    monkeypatch.setattr(ColumnWriter, "commit", held_up)
    assert project.run() == (10, 0)


def test_runs_that_start_together_leave_one_result(project):
    recipe = load_recipe(project.recipe_file())
    project.run(store="warm.zarr")  # imports torch, which two threads should not do at once

    def run(_):
        prepared = prepare_run(recipe)
        list(encode_shards(prepared, prepared.shards, STAGES))
        return publish(prepared).snapshot

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, range(3))) == [1, 1, 1]
    assert project.open().keys == list(project.files)
    assert list(project.store.rglob("000002")) == []


def test_a_run_leaves_the_garbage_collector_as_it_was(project):
    gc.unfreeze()
    project.run()
    assert gc.get_freeze_count() == 0
    gc.freeze()
    try:
        project.run(store="other.zarr")
        assert gc.get_freeze_count() > 0
    finally:
        gc.unfreeze()
