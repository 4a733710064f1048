import weakref
from unittest import mock

import numpy as np
import pytest

from latent_assets import open_store
from latent_assets.errors import StoreError
from latent_assets.media import ImageLoader
from latent_assets.models import KlVae, TextEncoder
from latent_assets.pipeline import STAGES, Observer, encode_shards
from latent_assets.pipeline.columns import passes
from latent_assets.pipeline.stages import captions
from latent_assets.store.local_files import LocalFiles
from latent_assets_tests import seeded
from latent_assets_tests.datasets import spy, write_files


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    clip = seeded.save_clip(tmp_path_factory.mktemp("clip"))
    return [clip | {"name": f"clip{layer}", "layer": layer} for layer in range(-3, 1)]


@pytest.fixture
def captioned(project):
    files = {key.replace("jpg", "txt"): f"a cat {key}".encode() for key in project.files}
    write_files(project.source, files)
    return project


@pytest.fixture
def company(monkeypatch):
    """List for each model that is loaded how many others are in memory at that moment."""
    bodies, counts = [], []

    def watch(kind):
        load = kind.load

        def watched(model):
            counts.append(sum(body() is not None for body in bodies))
            network = load(model)
            bodies.append(weakref.ref(network.body))
            return network

        monkeypatch.setattr(kind, "load", watched)

    watch(KlVae)
    watch(TextEncoder)
    return counts


def test_large_encoders_have_the_device_alone_and_give_the_same_values(
    captioned, texts, company, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(passes, "MAX_SHARING_BYTES", 0)
        assert captioned.run(text=texts, store="alone.zarr") == (10, 0, 10)
    assert company == [0] * 5
    captioned.run(text=texts)
    assert company[-1] >= 4
    together = captioned.open()
    alone = open_store(captioned.folder / "alone.zarr")
    assert alone.columns == together.columns
    for column in together.columns:
        for row in range(10):
            np.testing.assert_array_equal(alone.read(column, [row]), together.read(column, [row]))


def test_a_pass_of_its_own_reads_no_image_again(captioned, texts, monkeypatch):
    monkeypatch.setattr(passes, "MAX_SHARING_BYTES", 0)
    with spy(ImageLoader, "load") as load:
        captioned.run(text=texts[0], num_workers=0)
    assert load.call_count == 10


def test_a_disk_too_small_for_a_later_pass_is_refused_before_the_first(
    captioned, texts, company, monkeypatch
):
    captioned.run(store="moments.zarr")
    moments = sum(f.stat().st_size for f in (captioned.folder / "moments.zarr").rglob("c.*"))
    company.clear()
    monkeypatch.setattr(passes, "MAX_SHARING_BYTES", 0)
    monkeypatch.setattr(LocalFiles, "free_bytes", lambda _: 2 * moments)
    with pytest.raises(StoreError, match="this run would write"):
        captioned.run(text=[text | {"padded": True} for text in texts])
    assert company == []


def test_progress_moves_within_a_shard_of_a_pass_of_its_own(captioned, texts, monkeypatch):
    monkeypatch.setattr(passes, "MAX_SHARING_BYTES", 0)
    monkeypatch.setattr(captions, "_CAPTIONS_AT_ONCE", 3)
    prepared, observer = captioned.prepared(text=texts[0], shard_size=10), mock.Mock(Observer)
    list(encode_shards(prepared, prepared.shards, STAGES, observer))
    ((size,), _) = observer.work_found.call_args
    last_pass = [call.args[1] / size for call in observer.advanced.call_args_list[-5:]]
    assert last_pass == pytest.approx([3 / 11, 3 / 11, 3 / 11, 2 / 11, 0], abs=1e-9)
    assert [call.args[0] for call in observer.advanced.call_args_list[-5:]] == [3, 3, 3, 1, 0]
