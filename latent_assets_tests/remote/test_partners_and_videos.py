"""Partners and videos are read from remote storage as they are from a disk."""

import pickle

import pytest

from latent_assets.sources import videos
from latent_assets_tests.sources.layouts import json_lines, lay_out, names, packed
from latent_assets_tests.sources.test_partners import open_shard, partners
from latent_assets_tests.sources.test_videos import shard_of

DATASET = "hf://datasets/owner/name"
ROWS = [{"file_name": f"{stem}.jpg", "edge": f"../c/{stem}.png"} for stem in "ab"]
FILES = {
    "t/a.jpg": b"A",
    "t/b.jpg": b"B",
    "c/a.png": b"a",
    "t/metadata.jsonl": json_lines(ROWS).encode(),
}


@pytest.mark.parametrize("control", [{"folder": f"{DATASET}/c"}, {"column": "edge"}])
def test_remote_partners_are_found_and_stamped(hub, control):
    hub.commit(FILES)
    found = partners(f"{DATASET}/t", controls=control)
    assert found["a.jpg"] == "a"
    assert "there is no" in found["b.jpg"]
    stamps = set()
    for edited in (b"b", b"b", b"B"):
        hub.commit(FILES | {"c/b.png": edited})
        stamps.add(open_shard(f"{DATASET}/t", controls=control).stamp().digest)
    assert len(stamps) == 2


def test_samples_on_disk_may_have_remote_partners(hub, tmp_path):
    hub.commit(FILES)
    assert partners(lay_out(tmp_path, names("a.jpg")), controls=f"{DATASET}/c") == {"a.jpg": "a"}


@pytest.mark.parametrize("files", [{"a.mp4": b"video"}, {"v.tar": packed({"a.mp4": "video"})}])
def test_a_remote_video_is_downloaded_once_to_a_temporary_file(hub, monkeypatch, files):
    monkeypatch.setattr(videos, "MAX_BYTES_IN_MEMORY", 2)
    hub.commit(files)
    shard = shard_of(DATASET)
    hub.requests.clear()
    (sample,) = shard.samples()
    with pickle.loads(pickle.dumps(sample)).open() as file:
        assert (file.read(), file.seek(1), file.read()) == (b"video", 1, b"ideo")
    assert sum("/resolve/" in request for request in hub.requests) == 1
