import pytest

from latent_assets.errors import SourceError
from latent_assets_tests.sources.layouts import PACKINGS, lay_out, names, read, settle
from latent_assets_tests.sources.test_partners import open_shard

KOHYA = names("10_sks dog/a.jpg", "10_sks dog/b.jpg", "1_red_cat/c.jpg", "3_sks dog/d.jpg") | {
    "10_sks dog/a.txt": "a dog asleep",
    "0_old/e.jpg": "x",
    "0_old/e.txt": "a dog that is left out",
}


@pytest.mark.parametrize("packing", PACKINGS)
def test_numbered_folders_give_repeats_classes_and_missing_captions(tmp_path, packing):
    found = read(lay_out(tmp_path, KOHYA, packing), repeats=True)
    assert found.repeats == {"10_sks dog/a.jpg": 10, "10_sks dog/b.jpg": 10, "3_sks dog/d.jpg": 3}
    assert (found.classes, list(found.labels.values())) == (["red_cat", "sks dog"], [1, 1, 0, 1])
    assert list(found.captions.values()) == ["a dog asleep", "sks dog", "red_cat", "sks dog"]
    assert found.warnings == []
    assert "10 for 10_sks dog" in found.lines["Repeats"]


def test_without_the_key_the_description_only_points_to_it(tmp_path):
    source = lay_out(tmp_path, {name: text for name, text in KOHYA.items() if name[0] != "0"})
    found = read(source)
    assert (found.repeats, found.classes) == ({}, ["10_sks dog", "1_red_cat", "3_sks dog"])
    assert (found.captions["1_red_cat/c.jpg"], found.warnings) == (None, [])
    assert "`repeats: true`" in found.lines["Repeats"]
    assert open_shard(source).stamp().digest != open_shard(source, repeats=True).stamp().digest
    assert set(read(source, repeats=True, captions=False).captions.values()) == {None}
    assert read(source, repeats=True, labels={"level": 1}).classes == ["red_cat", "sks dog"]


@pytest.mark.parametrize("packing", PACKINGS)
def test_samples_that_kohya_would_skip_are_stored_with_a_warning(tmp_path, packing):
    files = names("5_dog/a.jpg", "5_dog/old/b.jpg", "extra/c.jpg", "d.png", "7/e.jpg")
    if packing != "folder":
        del files["7/e.jpg"]
    source = lay_out(tmp_path, files, packing)
    found = read(source, repeats=True)
    assert found.repeats.items() >= {"5_dog/a.jpg": 5, "5_dog/old/b.jpg": 5}.items()
    assert found.labels.keys() == files.keys()
    kept = settle(source, "repeat-folders", repeats=True)
    assert kept.repeats == {key: int(key[0]) for key in files if key[-5] in "ae"}
    assert kept.labels.keys() == kept.repeats.keys()


def test_the_sources_own_name_counts_unless_it_holds_numbered_folders_or_is_a_date(tmp_path):
    keys = [
        "4_cat/a.jpg",
        "6_dog/b.jpg",
        "2024_trip/c.jpg",
        "9_set/2_fox/d.jpg",
        "20240101_x/e.jpg",
    ]
    top = lay_out(tmp_path, names(*keys))
    alone = read(top / "4_cat", repeats=True)
    assert (alone.repeats, alone.captions, alone.classes) == (
        {"a.jpg": 4},
        {"a.jpg": "cat"},
        ["cat"],
    )
    both = read([top / "4_cat", top / "6_dog"], repeats=True)
    assert both.repeats == {"4_cat/a.jpg": 4, "6_dog/b.jpg": 6}
    assert read(top / "2024_trip", repeats=True).repeats == {}
    assert read(top / "9_set", repeats=True).repeats == {"2_fox/d.jpg": 2}
    with pytest.raises(SourceError, match="20240101_x stands for 20,240,101 repeats, but the lim"):
        read(top, repeats=True)
    assert "may be a date" in read(top, repeats=True, exclude=["20240101_x/"]).warnings[0]


def test_a_projects_regularisation_images_get_a_warning(tmp_path):
    source = lay_out(tmp_path, names("img/20_sks dog/a.jpg", "reg/1_dog/a.jpg"))
    assert settle(source, "repeat-folders", repeats=True).repeats == {"img/20_sks dog/a.jpg": 20}


def test_a_source_with_no_repeats_at_all_is_an_error(tmp_path):
    with pytest.raises(SourceError, match="all samples lie in folders with 0 repeats: 00_a/"):
        read(lay_out(tmp_path, names("00_a/a.jpg")), repeats=True)
