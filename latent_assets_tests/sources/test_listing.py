import pytest
from torchvision.datasets import ImageFolder

from latent_assets.errors import SourceError
from latent_assets.sources import IMAGES, SourceOptions, list_source
from latent_assets_tests.datasets import write_files


def lay_out(root, *names):
    return write_files(root, dict.fromkeys(names, b"x"))


def listing(root, *locations, split=None, store="out/store.zarr"):
    return list_source(
        [str(root / location) for location in locations or [""]],
        split,
        root / store,
        SourceOptions(IMAGES),
    )


def test_order_and_labels_are_torchvisions(tmp_path):
    lay_out(tmp_path, "a/z.jpg", "a/b/c.jpg", "a/b-c/d.jpg", "a/b/x/c.jpg", "a-b/x.PNG", "B/1.jpg")
    (tmp_path / "Empty").mkdir()
    expected, found = ImageFolder(tmp_path, allow_empty=True), listing(tmp_path)
    assert found.origin.classes.names == expected.classes
    assert [str(tmp_path / key) for key in found.files["files"]] == [p for p, _ in expected.samples]


def test_a_flat_folder_and_folders_of_archives_have_no_classes(tmp_path):
    found = listing(lay_out(tmp_path, "1.jpg", "part/a.tar"))
    assert found.files == {"files": ["1.jpg"], "tar": ["part/a.tar"], "zip": [], "parquet": []}
    assert found.origin.classes.names == []


def test_clutter_and_stores_are_neither_samples_nor_classes(tmp_path):
    clutter = ["z/._1.jpg", "__MACOSX/z/1.jpg", ".ipynb_checkpoints/1.jpg", "z/Thumbs.db"]
    stores = ["out/store.zarr/1.jpg", "old.zarr/zarr.json", "old.zarr/1.jpg"]
    found = listing(lay_out(tmp_path, "z/1.jpg", *clutter, *stores))
    assert (found.files["files"], found.origin.classes.names) == (["z/1.jpg"], ["z"])


def test_links_are_followed_loops_ended_and_dead_ones_kept(tmp_path):
    lay_out(tmp_path, "root/a/1.jpg", "elsewhere/2.jpg")
    root = tmp_path / "root"
    (root / "b").symlink_to(tmp_path / "elsewhere")
    (root / "a/3.jpg").symlink_to(tmp_path / "elsewhere/2.jpg")
    (root / "a/loop").symlink_to(root)
    (root / "a/dead.jpg").symlink_to(tmp_path / "gone")
    assert listing(root).files["files"] == ["a/1.jpg", "a/3.jpg", "a/dead.jpg", "b/2.jpg"]
    for pattern in ("**/*.jpg", "**", "*"):
        assert listing(root, pattern).files == listing(root).files


@pytest.mark.parametrize(
    ("locations", "root", "archives"),
    [
        (["d[1]/x/s-00.tar"], "d[1]/x", ["s-00.tar"]),
        (["d[1]/x/s-*.tar"], "d[1]/x", ["s-00.tar", "s-01.tar"]),
        (["d[1]/x/s-{00..01}.tar"], "d[1]/x", ["s-00.tar", "s-01.tar"]),
        (["d[1]/**/s-00.tar"], "d[1]", ["x/s-00.tar", "y/s-00.tar"]),
        (["d[1]/x/s-01.tar", "d[1]/y", "d[1]/y/s-00.tar"], "d[1]", ["x/s-01.tar", "y/s-00.tar"]),
    ],
)
def test_where_keys_start(tmp_path, locations, root, archives):
    lay_out(tmp_path, "d[1]/x/s-00.tar", "d[1]/x/s-01.tar", "d[1]/y/s-00.tar")
    found = listing(tmp_path, *locations)
    assert (found.origin.root, found.files["tar"]) == (tmp_path / root, archives)


def test_splits_must_be_chosen_between(tmp_path):
    lay_out(tmp_path, "train/plane/1.jpg", "train/train/1.jpg", "val/plane/2.jpg")
    with pytest.raises(SourceError, match=r"train/ and val/.* Which one"):
        listing(tmp_path)
    with pytest.raises(SourceError, match="split is 'trian'"):
        listing(tmp_path, split="trian")
    assert listing(tmp_path, split="train").origin.classes.names == ["plane", "train"]


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("absent", "does not exist"),
        ("notes", r"holds no images .* only 1 \.txt"),
        ("{s-0.tar,notes}", "notes holds no images"),
        ("*.png", "nothing matches"),
        ("s-{0..1}.tar", r"s-1\.tar, but nothing matches"),
        ("s-{0.tar", "brace"),
    ],
)
def test_a_source_that_is_not_all_there(tmp_path, location, message):
    with pytest.raises(SourceError, match=message):
        listing(lay_out(tmp_path, "notes/a.txt", "s-0.tar"), location)


def test_every_listed_folder_must_hold_something(tmp_path):
    (lay_out(tmp_path, "disk1/a.tar") / "disk2").mkdir()
    with pytest.raises(SourceError, match=r"disk2 holds no images .* mounted"):
        listing(tmp_path, "disk1", "disk2")


@pytest.mark.parametrize("hidden", [".cache/a", ".cache/a/*.jpg", "{.cache,data}/a"])
def test_a_hidden_folder_is_read_if_it_is_named(tmp_path, hidden):
    found = listing(lay_out(tmp_path, ".cache/a/1.jpg", "data/a/2.jpg"), hidden, "data/a")
    assert found.files["files"] == [".cache/a/1.jpg", "data/a/2.jpg"]


@pytest.mark.parametrize(
    ("locations", "split", "labels"),
    [
        (
            ["A", "B"],
            "train",
            {"A/train/cat/1.jpg": 0, "A/train/dog/2.jpg": 1, "B/train/dog/3.jpg": 1},
        ),
        (["B/train", "B/val"], None, {"train/dog/3.jpg": 1, "val/cat/4.jpg": 0}),
        (["A/train/{cat,dog}"], None, {"cat/1.jpg": 0, "dog/2.jpg": 1}),
        (["A/train/cat", "A/train/dog"], None, {"cat/1.jpg": -1, "dog/2.jpg": -1}),
    ],
)
def test_each_location_is_labelled_as_it_would_be_alone(tmp_path, locations, split, labels):
    lay_out(
        tmp_path, "A/train/cat/1.jpg", "A/train/dog/2.jpg", "B/train/dog/3.jpg", "B/val/cat/4.jpg"
    )
    found = listing(tmp_path, *locations, split=split)
    assert {key: found.origin.classes.label(key) for key in found.files["files"]} == labels


@pytest.mark.parametrize("folders", [["train"], ["Train", "eval"], ["train2017", "val2017"]])
def test_other_names_for_splits(tmp_path, folders):
    with pytest.raises(SourceError, match="look like splits"):
        listing(lay_out(tmp_path, *(f"{folder}/1.jpg" for folder in folders)))


def test_an_empty_alternative_in_braces_stays_below_the_root(tmp_path):
    write_files(tmp_path, {"part-0.tar": b"", "extra/part-1.tar": b""})
    found = list_source([f"{tmp_path}/{{,extra}}/part-?.tar"], None, "store", SourceOptions(IMAGES))
    assert sorted(found.files["tar"]) == ["extra/part-1.tar", "part-0.tar"]
