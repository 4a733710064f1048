"""What every kind of shard must do."""

import os
import pickle

import pytest

from latent_assets.errors import UnreadableError
from latent_assets.sources import KINDS, Classes, contract
from latent_assets_tests.datasets import contents, write_files, write_tar

IMAGES = {
    "a/1.jpg": b"one",
    "a/1.png": b"two",
    "b/[é] 猫.x.JPEG": b"three",
    "b/\udcff.jpg": b"four!!",
}
LABELS = [0, 0, 1, 1]


def lay_out_files(root):
    write_files(root, IMAGES)
    return list(IMAGES), list(IMAGES)


def lay_out_tar(root):
    labels = {
        f"{name.rpartition('.')[0]}.cls": b"%d" % n for name, n in zip(IMAGES, LABELS, strict=True)
    }
    write_tar(root / "x.tar", IMAGES | labels)
    return ["x.tar"], [f"x.tar/{name}" for name in IMAGES]


@pytest.fixture(params=KINDS)
def shard(request, tmp_path):
    files, keys = {"files": lay_out_files, "tar": lay_out_tar}[request.param](tmp_path)
    return KINDS[request.param].open(tmp_path, files, Classes({""}, "ab")), files, keys


def test_keys_bytes_and_labels(shard, tmp_path):
    source, _, keys = shard
    before = contents(tmp_path)
    samples = [pickle.loads(pickle.dumps(sample)) for sample in source.samples()]
    assert [sample.key for sample in samples] == keys
    assert [sample.read() for sample in samples] == list(IMAGES.values())
    assert [source.label(key) for key in keys] == LABELS
    assert 0 < sum(sample.share for sample in samples) <= 1
    assert contents(tmp_path) == before


def test_the_stamp_follows_the_files(shard, tmp_path):
    source, files, _ = shard
    stamp = source.stamp()
    assert stamp == source.stamp()
    assert stamp.source_bytes == sum(map(len, contents(tmp_path).values()))
    os.utime(tmp_path / files[-1], (0, 0))
    assert stamp != source.stamp()


def test_an_oversized_sample_is_refused(shard, monkeypatch):
    monkeypatch.setattr(contract, "MAX_SAMPLE_BYTES", 5)
    *_, fitting, oversized = shard[0].samples()
    assert fitting.read() == b"three"
    with pytest.raises(UnreadableError, match="6 bytes is over the limit of 5"):
        oversized.read()


@pytest.mark.parametrize("kind", KINDS)
def test_a_shard_whose_files_are_all_gone_is_empty(kind, tmp_path):
    source = KINDS[kind].open(tmp_path, [], Classes({""}))
    assert (list(source.samples()), source.stamp().source_bytes) == ([], 0)
