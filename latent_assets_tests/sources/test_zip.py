import json
import zipfile

import pytest

from latent_assets.errors import SourceError, UnreadableError
from latent_assets_tests.datasets import write_zip
from latent_assets_tests.sources.reading import open_archive, read_archive

MEMBERS = {"00000/img0.png": b"first" * 50, "00000/img1.png": b"second" * 50}


@pytest.mark.parametrize("folder", ["", "zipped folder/"])
@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_labels_come_from_dataset_json(tmp_path, folder, compression):
    listed = json.dumps({"labels": [["00000/img1.png", 3], ["00000/img0.png", 7]]})
    members = {folder + name: data for name, data in (MEMBERS | {"dataset.json": listed}).items()}
    found = read_archive(write_zip(tmp_path / "a.zip", members, compression))
    assert list(found.values()) == list(zip(MEMBERS.values(), [7, 3], strict=True))


@pytest.mark.parametrize("extra", [{}, {"dataset.json": '{"labels": null}'}])
def test_without_labels_there_are_none(tmp_path, extra):
    found = read_archive(write_zip(tmp_path / "a.zip", MEMBERS | extra))
    assert [label for _, label in found.values()] == [-1, -1]


def test_names_as_each_system_writes_them(tmp_path):
    with zipfile.ZipFile(write_zip(tmp_path / "a.zip", {"é\\1.jpg": b"x"}), "a") as archive:
        archive.writestr("猫/2.jpg", b"x")
        archive.writestr("__MACOSX/猫/._2.jpg", b"x")
    assert "猫/2.jpg" in read_archive(tmp_path / "a.zip")
    assert list(read_archive(write_zip(tmp_path / "b.zip", {"é\\1.jpg": b"x"}))) == ["é/1.jpg"]


@pytest.mark.parametrize("method", ["STORED", "DEFLATED", "BZIP2", "LZMA"])
def test_a_damaged_member_is_rejected_alone(tmp_path, method):
    path = write_zip(tmp_path / "a.zip", MEMBERS, getattr(zipfile, f"ZIP_{method}"))
    data = bytearray(path.read_bytes())
    data[data.index(b"img0.png") + (20 if method == "LZMA" else 10)] ^= 0xFF
    path.write_bytes(data)
    damaged, whole = open_archive(path).samples()
    assert whole.read() == b"second" * 50
    with pytest.raises(UnreadableError, match="damaged in the archive"):
        damaged.read()


@pytest.mark.parametrize("length", [0, 100, -30])
def test_an_archive_cut_short_fails(tmp_path, length):
    path = write_zip(tmp_path / "a.zip", MEMBERS)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(SourceError, match=r"a\.zip is cut short or damaged"):
        read_archive(path)
