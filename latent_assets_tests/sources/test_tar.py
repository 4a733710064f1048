import gzip
import tarfile

import pytest

from latent_assets.errors import SourceError, UnreadableError
from latent_assets_tests.datasets import write_tar
from latent_assets_tests.sources.reading import read_archive as read

MEMBERS = {"1.jpg": b"a" * 700, "2.jpg": b"b" * 700}


@pytest.mark.parametrize(
    ("name", "mode"), [("a.tar", "w:gz"), ("a.tar.gz", "w"), ("a.tgz", "w:gz")]
)
def test_compression_is_told_by_content(tmp_path, name, mode):
    assert read(write_tar(tmp_path / name, {"./1.jpg": b"x"}, mode)) == {"1.jpg": (b"x", -1)}


def test_labels_are_paired_wherever_they_lie(tmp_path):
    members = {
        "a.c.cls": b"\xef\xbb\xbf 2\r\n",
        "a.b.jpg": b"1",
        "a.c.jpg": b"2",
        "d.e/f.left.png": b"3",
        "g.jpg": b"4",
        "._g.jpg": b"",
        "__MACOSX/g.jpg": b"",
        "g.json": b"{}",
        "d.e/f.cls": b"3",
        "a.b.cls": b"1",
    }
    assert read(write_tar(tmp_path / "a.tar", members)) == {
        "a.b.jpg": (b"1", 1),
        "a.c.jpg": (b"2", 2),
        "d.e/f.left.png": (b"3", 3),
        "g.jpg": (b"4", -1),
    }


def test_what_is_passed_over_is_counted(tmp_path, caplog):
    caplog.set_level("INFO", "latent_assets")
    names = ["x/./0.jpg", "0.txt", "a.tar", "b.tar", ".cache/1.jpg"]
    assert list(read(write_tar(tmp_path / "a.tar", dict.fromkeys(names, b"x")))) == ["x/0.jpg"]
    assert "2 .tar, 1 .jpg." in caplog.text


def test_archives_joined_end_to_end_are_read_whole(tmp_path):
    parts = [write_tar(tmp_path / "a.tar", {name: b"x"}).read_bytes() for name in MEMBERS]
    (tmp_path / "a.tar").write_bytes(b"".join(parts))
    assert list(read(tmp_path / "a.tar")) == list(MEMBERS)


@pytest.mark.parametrize("length", [0, 100, 512, 900, 1300, 1536, 1600, 2048, 3072])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_an_archive_cut_anywhere_fails(tmp_path, length, compress):
    path = write_tar(tmp_path / "a.tar", MEMBERS, "w")
    with tarfile.open(path) as archive:
        start = archive.getmembers()[0].offset
    path.write_bytes(compress(path.read_bytes()[: start + length]))
    with pytest.raises(SourceError, match=r"a\.tar is cut short or damaged"):
        read(path)


@pytest.mark.parametrize(("mode", "position"), [("w", 1540), ("w:gz", -6)])
def test_a_damaged_header_or_gzip_checksum_fails(tmp_path, mode, position):
    path = write_tar(tmp_path / "a.tar", MEMBERS, mode)
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)
    with pytest.raises(SourceError, match="cut short or damaged"):
        read(path)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([("1.jpg", b"a"), ("./1.jpg", b"b")], "holds 1.jpg twice"),
        ([("1.jpg", b"a"), ("1.cls", b"cat")], "1.cls holds 'cat'"),
    ],
)
def test_what_is_ambiguous_fails(tmp_path, members, message):
    with pytest.raises(SourceError, match=message):
        read(write_tar(tmp_path / "a.tar", members))


def test_a_link_is_a_reject(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        link = tarfile.TarInfo("1.jpg")
        link.type, link.linkname = tarfile.SYMTYPE, "2.jpg"
        archive.addfile(link)
    with pytest.raises(UnreadableError, match="a link"):
        read(tmp_path / "a.tar")


def test_a_header_that_claims_gigabytes_is_not_read(tmp_path):
    header = tarfile.TarInfo("name")
    header.type, header.size = tarfile.GNUTYPE_LONGNAME, 2**50
    (tmp_path / "a.tar").write_bytes(header.tobuf(tarfile.GNU_FORMAT) + bytes(2048))
    with pytest.raises(SourceError, match="over the limit"):
        read(tmp_path / "a.tar")
