import gc
import hashlib
import io
import os
import pickle
import random
import subprocess
import sys
import tempfile
import zipfile

import pyarrow
import pyarrow.parquet
import pytest

from latent_assets.errors import SourceError, SourceUnavailableError, UnreadableError
from latent_assets.pipeline.trials import FirstSamples
from latent_assets.recipe import MemberSettings
from latent_assets.sources import (
    KINDS,
    VIDEOS_AND_IMAGES,
    SourceOptions,
    contract,
    list_source,
    videos,
)
from latent_assets_tests.sources.layouts import (
    PACKINGS,
    json_lines,
    lay_out,
    names,
    packed,
    parquet,
    read,
    settle,
)
from latent_assets_tests.sources.reading import memory_below

VIDEO = {"video": {}}


def shard_of(source):
    options = SourceOptions(VIDEOS_AND_IMAGES, MemberSettings(archives=True))
    listing = list_source([str(source)], None, "/unused", options, quiet=True)
    kind, files = next((kind, files) for kind, files in listing.files.items() if files)
    return KINDS[kind].open(listing.origin, files)


def test_a_loose_video_is_opened_and_has_a_limit_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(contract, "MAX_SAMPLE_BYTES", 4)
    monkeypatch.setattr(contract, "MAX_VIDEO_BYTES", 10)
    source = lay_out(tmp_path, {"a.mp4": "0123456789", "b.jpg": "x", "c.MOV": "x" * 11})
    video, image, large = pickle.loads(pickle.dumps(list(shard_of(source).samples())))
    with video.open() as file:
        assert (file.seek(-3, 2), file.read(), file.seek(1), file.read(2)) == (7, b"789", 1, b"12")
    assert image.open is None
    with pytest.raises(UnreadableError, match="11 bytes is over the limit of 10 "), large.open():
        pass


@pytest.mark.parametrize("is_rejected", [False, True])
def test_a_video_that_changes_while_it_is_open_fails_its_shard(tmp_path, is_rejected):
    source = lay_out(tmp_path, {"a.mp4": "old"})

    def read_while_it_grows():
        with next(shard_of(source).samples()).open():
            (source / "a.mp4").write_text("longer")
            if is_rejected:
                raise UnreadableError("cut short")

    with pytest.raises(SourceUnavailableError, match=r"a\.mp4 changed while it was read"):
        read_while_it_grows()


def deflated(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def as_table(members):
    cells = [{"bytes": data, "path": name} for name, data in members.items() if ".mp4" in name]
    return pyarrow.table({"video": cells, "text": ["a caption", None], "label": [7, None]})


def as_parquet(members, **options):
    pyarrow.parquet.write_table(as_table(members), buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def as_arrow(members):
    table = as_table(members)
    with pyarrow.ipc.new_stream(buffer := io.BytesIO(), table.schema) as stream:
        stream.write_table(table)
    return buffer.getvalue()


# Each container has the function that writes it, and tells whether a video is read in place.
CONTAINERS = {
    "plain.tar": (packed, True),
    "plain.zip": (lambda members: packed(members, "zip"), True),
    "zip-inside.tar": (lambda members: packed({"x": "y", "in.zip": packed(members, "zip")}), True),
    "tar-inside.zip": (lambda members: packed({"x": "y", "in.tar": packed(members)}, "zip"), True),
    "packed.tgz": (lambda members: packed(members, "tgz"), False),
    "packed.zip": (deflated, False),
    "tar-inside-packed.zip": (lambda members: deflated({"in.tar": packed(members)}), False),
    "dictionary.parquet": (as_parquet, False),
    "plain.parquet": (lambda members: as_parquet(members, use_dictionary=False), False),
    "rows.arrow": (as_arrow, False),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_large_video_in_any_container_is_never_held_in_memory(tmp_path, name):
    write, is_in_place = CONTAINERS[name]
    large = random.Random(0).randbytes(2**10) * 48 * 2**10
    members = {"a.txt": "a caption", "a.mp4": large, "a.cls": "7", "b.mp4": b"small"}
    members["b.cls"] = "-1"
    source = lay_out(tmp_path, {name: write(members)}) / name
    found, shares = {}, []
    with memory_below(len(large) * 0.75):
        shard = shard_of(source)
        for sample in shard.samples():
            sent = pickle.loads(pickle.dumps(sample))
            with sent.open() if sent.open else io.BytesIO(sent.read()) as file:
                found[sample.key] = hashlib.file_digest(file, "md5").digest()
            if len(found) == 1:
                assert (sent.open.__self__.path == str(source)) == is_in_place
            shares.append(sample.share)
    assert list(found.values()) == [hashlib.md5(data).digest() for data in (large, b"small")]
    annotations = [(shard.label(key), shard.caption(key)) for key in found]
    assert annotations == [(7, "a caption"), (-1, None)]
    assert 0 < sum(shares) <= 1


def test_damage_to_a_video_in_a_zip_rejects_only_that_video(tmp_path):
    data = packed({"a.mp4": "first video", "b.mp4": "second", "c.mp4": "third"}, "zip")
    data = data.replace(b"first", b"worst").replace(b"secondPK", b"secondpk")
    first, second, third = shard_of(lay_out(tmp_path, {"v.zip": data})).samples()
    assert second.read() == b"second"
    for damaged in (first, third):
        with pytest.raises(UnreadableError, match="damaged in the archive"):
            damaged.read()


def test_an_archive_that_is_replaced_before_a_worker_opens_it_fails_its_shard(tmp_path):
    source = lay_out(tmp_path, {"a.mp4": "old"}, "tar")
    (sample,) = shard_of(source).samples()
    source.write_bytes(packed({"a.mp4": "new" * 5000}))
    with pytest.raises(SourceUnavailableError, match="changed while it was read"), sample.open():
        pass


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere a temporary file has a name.")
def test_a_temporary_copy_has_no_name_and_serves_another_process(tmp_path, monkeypatch):
    monkeypatch.setattr(videos, "MAX_BYTES_IN_MEMORY", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    video = videos.hold_video(6, [b"abc", b"def"])
    path = video.path
    assert (subprocess.check_output(["cat", path]), os.listdir(tmp_path)) == (b"abcdef", [])
    del video
    gc.collect()
    assert not os.path.exists(path)


def test_a_trial_copies_none_of_the_videos_after_its_limit(tmp_path, monkeypatch):
    members = {"a.mp4": "1", "b.mp4": "22", "c.mp4": "333", "a.txt": "comes last"}
    trial = FirstSamples(shard_of(lay_out(tmp_path, {"v.tgz": packed(members, "tgz")})), 1)
    sizes = []
    monkeypatch.setattr(videos, "hold_video", lambda size, _: sizes.append(size) or b"")
    (sample,) = trial.samples()
    assert (trial.caption(sample.key), sizes) == ("comes last", [1])


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_thumbnail_gets_a_warning_and_leaves_its_video_the_caption(tmp_path, packing):
    files = names("a.mp4", "a.jpg", "photo.jpg", "b.mkv", "b.mkv.png") | {"a.txt": "a wet road"}
    source = lay_out(tmp_path, files, packing)
    assert read(source, **VIDEO).captions["a.mp4"] == "a wet road"
    kept = settle(source, "companions", **VIDEO)
    assert kept.captions == {"a.mp4": "a wet road", "b.mkv": None, "photo.jpg": None}


@pytest.mark.parametrize("packing", PACKINGS)
def test_videos_that_are_not_read_get_a_warning(tmp_path, packing):
    source = lay_out(tmp_path, names("a.mp4", "a.avi", "b.jpg", "b.AVI"), packing)
    (warning,) = read(source, **VIDEO).warnings
    assert "b.AVI are left out, as their format is not read. Convert" in warning
    assert "a.avi" not in warning
    (warning,) = read(source).warnings
    assert "a section `video`" in warning


def test_a_source_of_only_unread_videos_says_what_to_do(tmp_path):
    top = lay_out(tmp_path, names("new/a.mp4", "new/a.txt", "old/a.avi"))
    with pytest.raises(SourceError, match=r"holds no images and no archives.* a section `video`"):
        read(top / "new")
    with pytest.raises(SourceError, match=r"holds no videos or images .* Convert the videos"):
        read(top / "old", **VIDEO)
    rows = lay_out(tmp_path / "rows", {"0.parquet": parquet(video=[b"x"])})
    assert "a section `video`" in read(rows).warnings[0]


def test_musubis_table_captions_videos_and_images(tmp_path):
    rows = [
        {"video_path": "/x/a.mp4", "caption": "one"},
        {"image_path": "/x/b.png", "caption": "2"},
    ]
    top = lay_out(tmp_path, names("a.mp4", "b.png", "c.mov") | {"rows.jsonl": json_lines(rows)})
    found = read(top, captions={"table": str(top / "rows.jsonl")}, **VIDEO)
    assert found.captions == {"a.mp4": "one", "b.png": "2", "c.mov": None}
    assert found.lines["Samples"] == "2 loose videos and 1 loose image"
