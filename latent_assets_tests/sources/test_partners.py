import pickle
import re

import pyarrow
import pyarrow.parquet
import pytest

from latent_assets.errors import RecipeError, SourceError, UnreadableError
from latent_assets.pipeline import list_recipe_source
from latent_assets.recipe import as_recipe
from latent_assets.sources import KINDS, arrivals, partners_still_arriving, stamp_as_read
from latent_assets_tests.sources.layouts import json_lines, lay_out, names, packed, read
from latent_assets_tests.sources.reading import memory_below

CONTROL = "controls/control"


def open_shard(source, **settings):
    recipe = as_recipe({"source": source, "store": "unused"} | settings)
    listing = list_recipe_source(recipe, quiet=True)
    kind, files = next((kind, files) for kind, files in listing.files.items() if files)
    return KINDS[kind].open(listing.origin, files)


def partners(source, name=CONTROL, **settings):
    """Return each sample's partner as a worker reads it, or the reason why it cannot."""
    found = {}
    for sample in pickle.loads(pickle.dumps(list(open_shard(source, **settings).samples()))):
        try:
            found[sample.key] = sample.partners[name]().decode()
        except UnreadableError as reason:
            found[sample.key] = str(reason)
    return found


def test_a_parallel_folder_gives_partners_by_path_and_stem(tmp_path):
    targets = names("t/cat/1.jpg", "t/dog/1.jpg", "t/dog/2.b.jpg", "t/dog/3.jpg", "t/dog/4.jpg")
    controls = {"c/cat/1.PNG": "cat", "c/dog/1.jpg.webp": "dog", "c/dog/2.b.jpg": "b"}
    top = lay_out(tmp_path, targets | controls | names("c/dog/4.jpg", "c/dog/4.png", "c/dog/1.txt"))
    assert partners(top / "t", controls=str(top / "c")) == {
        "cat/1.jpg": "cat",
        "dog/1.jpg": "dog",
        "dog/2.b.jpg": "b",
        "dog/3.jpg": f"there is no image dog/3.* in {top}/c",
        "dog/4.jpg": f"{top}/c has both dog/4.jpg and dog/4.png, so remove one",
    }


def test_a_flat_folder_serves_subfolders_unless_a_name_repeats(tmp_path):
    targets = names("t/cat/1.jpg", "t/cat/2.jpg", "t/dog/1.jpg", "t/dog/3.jpg")
    top = lay_out(tmp_path, targets | {"m/1.png": "1", "m/2.png": "2"})
    found = partners(top / "t", "mask/", mask=str(top / "m"))
    assert found["cat/2.jpg"] == "2"
    assert "fits dog/1.jpg too" in found["cat/1.jpg"]
    assert "fits cat/1.jpg too" in found["dog/1.jpg"]
    assert found["dog/3.jpg"] == f"there is no image 3.* in {top}/m"


def test_a_split_takes_the_partners_of_its_own_folder(tmp_path):
    files = names("t/train/1.jpg", "t/val/1.jpg") | {"c/train/1.png": "t", "c/val/1.png": "v"}
    top = lay_out(tmp_path, files)
    assert partners(top / "t", split="val", controls=str(top / "c")) == {"1.jpg": "v"}


def test_a_folder_of_partners_in_the_source_is_no_class(tmp_path):
    files = names("cat/1.jpg", "dog/2.jpg", "aux/masks/cat/1.png", "aux/masks/dog/2.png")
    top = lay_out(tmp_path, files | names("aux/masks/9.png", "aux/masks/cat/1.txt"))
    found = read(top, mask=str(top / "aux/masks"))
    assert (found.labels, found.warnings) == ({"cat/1.jpg": 0, "dog/2.jpg": 1}, [])


def test_partners_beside_their_samples_are_known_by_a_suffix_or_a_pattern(tmp_path):
    top = lay_out(tmp_path, names("a.jpg", "b.jpg") | {"a_mask.png": "A", "b_mask.png": "B"})
    mask = {"folder": str(top), "suffix": "_mask"}
    assert partners(top, "mask/", mask=mask) == {"a.jpg": "A", "b.jpg": "B"}
    assert read(top, mask=mask).warnings == []
    with pytest.raises(SourceError, match="holds no other images"):
        read(top, mask=str(top))
    (top / "a_mask.png").rename(top / "a.png")
    assert partners(top / "*.jpg", "mask/", mask=str(top))["a.jpg"] == "A"


def test_the_partners_of_an_excluded_sample_become_no_samples(tmp_path):
    beside = lay_out(tmp_path / "1", names("a.jpg", "a_mask.png", "b.jpg", "b.jpg_mask.png"))
    mask = {"folder": str(beside), "suffix": "_mask"}
    assert list(read(beside, mask=mask, exclude=["a.jpg"]).labels) == ["b.jpg"]
    assert list(read(beside, mask=mask, exclude=["b.jpg"]).labels) == ["a.jpg"]

    rows = [{"image": f"/x/out/{n}.jpg", "before": f"/x/in/{n}.png", "text": n} for n in "ab"]
    files = names("out/a.jpg", "out/b.jpg", "in/a.png", "in/b.png")
    top = lay_out(tmp_path / "2", files | {"rows.jsonl": json_lines(rows)})
    settings = {"controls": {"column": "before"}, "captions": {"table": str(top / "rows.jsonl")}}
    found = read(top, exclude=["out/a.jpg"], **settings)
    assert (found.labels, found.classes, found.warnings) == ({"out/b.jpg": 0}, ["out"], [])


def test_a_table_that_cannot_mean_what_it_says_is_explained(tmp_path):
    top = lay_out(tmp_path, {"a.jpg": "A", "metadata.csv": "image,before\na.jpg,a.jpg\n"})
    with pytest.raises(SourceError, match=r"lacks the heading file_name.*`columns\.key`"):
        read(top, controls={"column": "before"})
    columns = {"key": "image"}
    with pytest.raises(SourceError, match=r"names each sample's own file.* give that `folder`"):
        read(top, controls={"column": "before"}, columns=columns)
    assert partners(top, controls={"column": "image"}, columns=columns) == {"a.jpg": "A"}
    with pytest.raises(RecipeError, match="mask should be `alpha` or a folder"):
        read(top, mask=True)


def test_numbered_controls_that_are_not_read_get_a_warning(tmp_path):
    top = lay_out(tmp_path, names("t/a.jpg") | {f"c/a_{n}.png": str(n) for n in range(3)})
    controls = [{"name": f"c{n}", "folder": str(top / "c"), "suffix": f"_{n}"} for n in range(3)]
    assert partners(top / "t", "controls/c1", controls=controls) == {"a.jpg": "1"}
    assert read(top / "t", controls=controls).warnings == []
    short = read(top / "t", controls=controls[:2])
    assert short.rules == ["unread-partners"]
    assert "such as a_2.png in" in short.warnings[0]
    with pytest.raises(SourceError, match=r"a\.png would match a\.jpg.* Set `suffix: '_0'`"):
        read(top / "t", controls=str(top / "c"))


def test_what_cannot_give_partners_is_refused_by_the_listing(tmp_path):
    top = lay_out(tmp_path, names("t/a.jpg", "c/a.png") | {"x.tar": packed(names("a.jpg"))})
    with pytest.raises(RecipeError, match=r"the mask is to be in .*gone, but there is no such"):
        read(top / "t", mask=str(top / "gone"))
    with pytest.raises(
        RecipeError, match=r"^the control cannot be paired with the samples in x\.tar"
    ):
        read(top / "x.tar", controls=str(top / "c"))
    with pytest.raises(SourceError, match="the source has no table"):
        read(top / "t", controls={"column": "control_path"})
    with pytest.raises(RecipeError, match="the source is a factory"):
        read({"factory": "json:loads"}, controls=str(top / "c"))


def test_stamps_follow_each_change_of_a_partner(tmp_path):
    top = lay_out(tmp_path, names("t/a.jpg", "t/b.jpg", "c/a.png", "c/b.png", "m/a.png", "m/b.png"))
    settings = {"controls": str(top / "c"), "mask": str(top / "m")}

    def stamps():
        shard = open_shard(top / "t", **settings)
        stamp = shard.stamp()
        a, b = shard.samples(stamp)
        assert (stamp_as_read(a), stamp_as_read(b)) == (a.stamp, b.stamp)
        assert shard.stamp_as_read({"a.jpg": a.stamp, "b.jpg": b.stamp}) == stamp
        return stamp.digest, a.stamp, b.stamp

    seen = [stamps()]
    assert stamps() == seen[0]
    (top / "c/a.png").write_text("edited")
    seen.append(stamps())
    (top / "c/a.png").unlink()
    seen.append(stamps())
    (top / "c/a.webp").write_text("added again")
    seen.append(stamps())
    assert [len(set(each)) for each in zip(*seen, strict=True)] == [4, 4, 1]

    shard = open_shard(top / "t", **settings)
    sample, _ = shard.samples()
    (top / "m/a.png").write_text("before it is read")
    sample.partners["mask/"]()
    (top / "m/a.png").write_text("after it was read, and longer")
    assert shard.stamp_as_read({sample.key: stamp_as_read(sample)}) is None


@pytest.mark.parametrize("start", ["{top}/", "", "./set/", "/another/machine/", "D:\\data\\"])
def test_musubis_table_gives_partners_wherever_its_paths_start(tmp_path, start):
    top = lay_out(tmp_path, names("t/a.jpg", "t/b.jpg") | {"c/x.png": "X", "c/y.png": "Y"})
    start = start.format(top=top)
    rows = [
        {"image_path": f"{start}t/a.jpg", "control_path": f"{start}c/x.png", "caption": "one"},
        {"image_path": f"{start}t/b.jpg", "control_path_0000": f"{start}c/y.png", "caption": "two"},
    ]
    (top / "rows.jsonl").write_text(json_lines(rows))
    settings = {"captions": {"table": str(top / "rows.jsonl")}}
    settings["controls"] = {"column": "control_path_0"}
    assert partners(top / "t", **settings) == {"a.jpg": "X", "b.jpg": "Y"}
    found = read(top, **settings)
    assert (found.captions, found.warnings) == ({"t/a.jpg": "one", "t/b.jpg": "two"}, [])
    assert found.classes == ["t"]


def test_an_imagefolders_table_gives_partners_or_says_what_is_wrong(tmp_path):
    cells = ["edges/a.png", "a.jpg", "", "edges/gone.png", "https://example.invalid/e.png"]
    rows = "".join(f"{stem}.jpg,{cell}\n" for stem, cell in zip("abcde", cells, strict=True))
    files = {f"{stem}.jpg": stem for stem in "abcdef"} | {"edges/a.png": "edge"}
    top = lay_out(tmp_path, files | {"metadata.csv": "file_name,edge_file_name\n" + rows})
    found = partners(top, controls={"column": "edge_file_name"})
    assert partners(top, controls={"column": "edge"}).keys() == found.keys()
    assert (found.pop("a.jpg"), found.pop("b.jpg")) == ("edge", "a")
    reasons = ["has no edge_file_name", "names edges/gone.png, but", "one file's path", "no row in"]
    for found_reason, reason in zip(found.values(), reasons, strict=True):
        assert reason in found_reason
    with pytest.raises(SourceError, match="has no column depth, but file_name, edge_file_name"):
        read(top, controls={"column": "depth"})


def test_a_numbered_column_that_is_not_read_gets_a_warning(tmp_path):
    row = {"file_name": "a.jpg", "control_path_0": "../c/0.png", "control_path_1": "../c/1.png"}
    files = names("t/a.jpg", "c/0.png", "c/1.png") | {"t/metadata.jsonl": json_lines([row])}
    source = lay_out(tmp_path, files) / "t"
    controls = [{"name": f"c{n}", "column": f"control_path_{n}"} for n in range(2)]
    assert read(source, controls=controls).warnings == []
    (warning,) = read(source, controls=controls[:1]).warnings
    assert re.match("The columns control_path_1 seem", warning)


def write_pairs(path, edited, before):
    cells = [[data and {"bytes": data, "path": None} for data in each] for each in (edited, before)]
    table = pyarrow.table({"input_image": cells[1], "edited_image": cells[0], "other": before})
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(table, path, use_dictionary=False)
    else:
        with pyarrow.ipc.new_stream(path, table.schema) as stream:
            stream.write_table(table)
    return path


@pytest.mark.parametrize("name", ["0.parquet", "0.arrow"])
def test_a_column_of_images_gives_partners(tmp_path, name):
    source = write_pairs(tmp_path / name, [b"A", b"B"], [b"a", None])
    settings = {"controls": {"column": "input_image"}, "mask": {"column": "other"}}
    assert [sample.read() for sample in open_shard(source, **settings).samples()] == [b"A", b"B"]
    assert list(partners(source, **settings).values()) == ["a", "the row holds no file"]
    with pytest.raises(SourceError, match=r"column depth, but 0\.\w+ has no files there.*input_im"):
        open_shard(source, controls={"column": "depth"})
    with pytest.raises(RecipeError, match="Name the `column` that has the images"):
        open_shard(source, controls=str(tmp_path))
    with pytest.raises(SourceError, match="Another column can be the `column` of `controls`"):
        read(source)


def test_rows_are_read_again_when_the_recipe_names_other_columns(tmp_path):
    source = write_pairs(tmp_path / "0.parquet", [b"A"], [b"a"])
    choices = [
        {"columns": {"image": "edited_image"}},
        {"columns": {"image": "input_image"}},
        {"columns": {"image": "edited_image"}, "controls": {"column": "input_image"}},
        {"columns": {"image": "edited_image"}, "controls": {"column": "other"}},
    ]
    shards = [open_shard(source, **settings) for settings in choices]
    assert len({shard.stamp().digest for shard in shards}) == len(choices)
    assert len({sample.stamp for shard in shards for sample in shard.samples()}) == len(choices)


def test_a_large_column_of_partners_is_read_one_value_at_a_time(tmp_path):
    edited, before = ([bytes([n + shift]) * 2**20 for n in range(40)] for shift in (0, 100))
    source = write_pairs(tmp_path / "0.parquet", edited, before)
    settings = {"columns": {"image": "edited_image"}, "controls": {"column": "input_image"}}
    with memory_below(30 * 2**20):
        samples = open_shard(source, **settings).samples()
        for sample, *expected in zip(samples, edited, before, strict=True):
            assert [sample.read(), sample.partners[CONTROL]()] == expected


@pytest.mark.parametrize(("key", "folder"), [("mask", "masks"), ("controls", "conditioning")])
def test_the_warning_about_companions_names_the_key_that_ends_it(tmp_path, key, folder):
    top = lay_out(tmp_path, names(*(f"{f}/{n}.png" for f in ("images", folder) for n in "ab")))
    (warning,) = read(top).warnings
    assert f"`{key}`" in warning
    assert read(top, **{key: str(top / folder)}).warnings == []


def test_a_schedule_waits_for_a_partner_that_is_being_copied(tmp_path, monkeypatch):
    top = lay_out(tmp_path, names("t/a.jpg", "t/b.jpg", "c/a.png", "c/b.png"))
    recipe = as_recipe({"source": top / "t", "store": "unused", "controls": str(top / "c")})
    context = list_recipe_source(recipe, quiet=True).origin
    monkeypatch.setattr(arrivals.time, "sleep", lambda _: (top / "c/b.png").unlink())
    assert partners_still_arriving(context, ["a.jpg", "b.jpg"]) == {"b.jpg": f"{top}/c/b.png"}
