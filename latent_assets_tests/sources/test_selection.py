"""`exclude` and the names of files decide what is a sample, in folders and archives alike."""

import pickle

import pytest

from latent_assets.errors import RecipeError, SourceError
from latent_assets.sources import KeyFilter
from latent_assets_tests.sources.layouts import (
    PACKINGS,
    each,
    images,
    lay_out,
    names,
    packed,
    parquet,
    read,
)

KEYS = ["a/0.jpg", "a/0_x.png", "a/old/1.jpg", "b/2.jpg", "b/\udcff.jpg", "old.jpg"]
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 123\n"
PAGE = "\n<!DOCTYPE html><html><body>Please sign in.</body></html>"


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize(
    ("patterns", "left_out"),
    [
        ("*_x.png", ["a/0_x.png"]),
        (["old/"], ["a/old/1.jpg"]),
        (["old*"], ["a/old/1.jpg", "old.jpg"]),
        (["**/a/*.jpg"], ["a/0.jpg"]),
        (["*.jpg", "!0.jpg", "!old.jpg"], ["a/old/1.jpg", "b/2.jpg", "b/\udcff.jpg"]),
        (["b/", "!2.jpg"], ["b/2.jpg", "b/\udcff.jpg"]),
    ],
)
def test_patterns_match_as_in_gitignore(tmp_path, packing, patterns, left_out):
    found = read(lay_out(tmp_path, names(*KEYS), packing), exclude=patterns)
    assert list(found.labels) == [key for key in KEYS if key not in left_out]


def test_an_archive_counts_as_a_folder_and_a_row_as_a_file(tmp_path):
    tars = {name: packed(names("0.jpg", "1.jpg")) for name in ("a.tar", "b.tar")}
    found = read(lay_out(tmp_path, tars), exclude=["a.tar/", "/b.tar/1.jpg"])
    assert list(found.labels) == ["b.tar/0.jpg"]
    table = lay_out(tmp_path / "other", {"a.parquet": parquet(image=[b"x"] * 3, label=[5, 6, 7])})
    assert read(table, exclude="000001").labels == {"a.parquet/000000": 5, "a.parquet/000002": 7}


def test_what_is_left_out_is_no_class_and_no_stray_row(tmp_path):
    table = "file_name,text\nb/0.jpg,gone\nc/0.jpg,kept"
    source = lay_out(tmp_path, names("a/0.jpg", "b/0.jpg", "c/0.jpg") | {"metadata.csv": table})
    assert read(source, exclude="b/")[:4] == (
        {"a/0.jpg": 0, "c/0.jpg": 1},
        {"a/0.jpg": None, "c/0.jpg": "kept"},
        ["a", "c"],
        [],
    )
    with pytest.raises(SourceError, match="Check `exclude`"):
        read(source, exclude="*.jpg")


def test_a_filter_that_was_used_can_go_to_a_worker():
    used = KeyFilter(("*.png",), "train")
    assert used.takes("train/a.jpg")
    assert not pickle.loads(pickle.dumps(used)).takes("train/a.png")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"exclude": ["#recycle"]}, "exclude.0 is '#recycle', which is not a pattern"),
        ({"exclude": [""]}, "not a pattern"),
        ({"exclude": ["[z-a]"]}, "not a pattern"),
        ({"labels": "folders"}, "should be true or false, or hold the keys level"),
        ({"labels": {"levle": 2}}, "Did you mean 'level'"),
        ({"labels": {"level": 0}}, "labels.level is 0. Give a folder's depth"),
        ({"labels": {"pattern": "cat"}}, "one pair of parentheses"),
        ({"labels": {"pattern": "("}}, "not a regular expression"),
        ({"labels": {"level": 1, "table": "a.csv"}}, "both `level` and `table`"),
        ({"labels": False, "label_map": "a.csv"}, "also says where the labels are"),
        ({"labels": {"table": "/no/such.csv"}}, "there is no such file"),
        ({"labels": {"column": "y"}}, "labels.column would have no effect"),
        ({"captions": {"several": "each"}}, "captions.several is 'each'"),
    ],
)
def test_a_wrong_setting_is_refused(tmp_path, settings, message):
    with pytest.raises(RecipeError, match=message):
        read(lay_out(tmp_path, names("a.jpg")), **settings)


@pytest.mark.parametrize("packing", PACKINGS)
def test_bins_and_caches_are_neither_samples_nor_classes(tmp_path, packing):
    folders = ["$RECYCLE.BIN/S-1", "System Volume Information", "#recycle", "@Recycle", "LOST.DIR"]
    clutter = [f"{folder}/0.jpg" for folder in folders] + ["cat/.trashed-1700000000-a.jpg"]
    source = lay_out(tmp_path, names("cat/0.jpg", "dog/0.jpg", *clutter), packing)
    found = read(source, labels=None if packing == "folder" else {"level": 2})
    assert (found.labels, found.warnings) == ({"cat/0.jpg": 0, "dog/0.jpg": 1}, [])


@pytest.mark.parametrize("packing", PACKINGS)
def test_further_endings_are_samples(tmp_path, packing):
    pictures = ["a.jxl", "b.HIF", "c.jpg_large", "d.jpg?w=640&q=0.8"]
    files = names(*pictures, "e.aac", "f.wma", "g.ape") | {"d.jpg?w=640&q=0.8.txt": "a dog"}
    source = lay_out(tmp_path, files, packing)
    assert read(source).captions == dict(zip(pictures, [None, None, None, "a dog"], strict=True))
    assert list(read(source, audio={}).labels) == ["e.aac", "f.wma", "g.ape"]


def test_a_readmes_picture_does_not_hide_the_parquet_files(tmp_path):
    files = {"data/train-0.parquet": parquet(image=images()), "assets/teaser.png": b"\x89PNG"}
    found = read(lay_out(tmp_path, files))
    assert (list(found.labels), found.warnings) == ([*each("data/train-0.parquet/p{}.jpg")], [])


@pytest.mark.parametrize(("content", "cause"), [(POINTER, "Git LFS pointer"), (PAGE, "web page")])
@pytest.mark.parametrize(
    "name",
    [
        "a.tar",
        "a.tar.gz",
        "a.zip",
        "a.parquet",
        "metadata.csv",
        "metadata.jsonl",
        "dataset.json",
        "p0.txt",
    ],
)
def test_a_failed_download_is_named(tmp_path, name, content, cause):
    samples = {} if name.startswith("a.") else each("p{}.jpg")
    with pytest.raises(SourceError, match=f"{name} is a {cause}"):
        read(lay_out(tmp_path, samples | {name: content}), captions=True)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tar", packed(names("a.jpg"), "zip"), r"holds a \.zip file"),
        ("a.zip", packed(names("a.jpg")), r"holds a \.tar file"),
        ("a.zip", b"Rar!\x1a\x07" + bytes(600), "is packed with RAR"),
    ],
    ids=range(3),
)
def test_an_archive_under_another_formats_name_is_named(tmp_path, name, content, message):
    with pytest.raises(SourceError, match=message):
        read(lay_out(tmp_path, {name: content}))


def test_a_class_tar_that_is_cut_short_inside_its_archive_is_named(tmp_path):
    inner = packed({"n00000011_1.JPEG": "x" * 2000})[:1500]
    with pytest.raises(SourceError, match=r"set\.tar is cut short or damaged \(n00000011\.tar"):
        read(lay_out(tmp_path, {"n00000011.tar": inner}, "tar"))
