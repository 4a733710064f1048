import pytest

from latent_assets.sources.captions import parsing
from latent_assets_tests.sources.layouts import (
    PACKINGS,
    images,
    json_lines,
    lay_out,
    names,
    parquet,
    read,
)

ALL = {"several": "all"}
LISTS = {"a.jpg": ["one", " two\nlines ", "", "one"], "b.jpg": ["alone"]}
EXPECTED = {"a.jpg": ["one", "two\nlines", "one"], "b.jpg": ["alone"]}
ROWS = [{"file_name": key, "text": text} for key, texts in LISTS.items() for text in texts]
COCO = {
    "images": [{"id": key, "file_name": key} for key in LISTS],
    "annotations": [{"image_id": row["file_name"], "caption": row["text"]} for row in ROWS],
}


def all_captions(source, **settings):
    found = read(source, **{"captions": ALL} | settings)
    assert found.warnings == []
    return {k: [first, *found.further_captions.get(k, [])] for k, first in found.captions.items()}


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize(
    ("several", "first", "further"),
    [
        ("all", "one", {"a.jpg": ["two\u2028too", "three"]}),
        ("first_line", "one", {}),
        ("first", "one \n\ntwo\u2028too\nthree", {}),
        (None, "one \n\ntwo\u2028too\nthree", {}),
    ],
)
def test_the_lines_of_a_text_file(tmp_path, packing, several, first, further):
    files = {"a.jpg": "x", "a.txt": "\ufeff\r\none \r\n\r\ntwo\u2028too\rthree\n"}
    found = read(lay_out(tmp_path, files, packing), captions={"several": several})
    assert (found.captions, found.further_captions) == ({"a.jpg": first}, further)


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize(
    ("files", "settings"),
    [
        ({"captions.json": LISTS}, {}),
        ({"Captions.JSON": LISTS}, {}),
        ({"metadata.jsonl": json_lines(ROWS)}, {}),
        ({"metadata.jsonl": json_lines({"file_name": k, "text": v} for k, v in LISTS.items())}, {}),
        (
            {f"{k[0]}.json": {"caption": v} for k, v in LISTS.items()},
            {"members": {"caption": "json"}},
        ),
    ],
)
def test_lists_and_repeated_rows(tmp_path, packing, files, settings):
    source = lay_out(tmp_path, names(*LISTS) | files, packing)
    assert all_captions(source, **settings) == EXPECTED


@pytest.mark.parametrize("packing", PACKINGS)
def test_cocos_table(tmp_path, packing):
    table = lay_out(tmp_path / "notes", {"captions_val.json": COCO}) / "captions_val.json"
    source = lay_out(tmp_path, names(*LISTS), packing)
    assert all_captions(source, captions=ALL | {"table": str(table)}) == EXPECTED


def test_a_parquet_column_of_lists(tmp_path):
    source = lay_out(tmp_path, {"0.parquet": parquet(image=images(2), text=list(LISTS.values()))})
    assert list(all_captions(source).values()) == list(EXPECTED.values())


def test_diffusion_pipes_table_is_only_pointed_to_without_the_key(tmp_path):
    lists = {key: [f"a photo of {key}", f"{key} as a drawing"] for key in LISTS}
    found = read(lay_out(tmp_path, names(*lists) | {"captions.json": lists}))
    assert (set(found.captions.values()), found.rules) == ({None}, ["unread-captions"])
    assert "`several: all`" in found.warnings[0]


def test_too_many_captions_count_as_missing(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(parsing, "MAX_CAPTIONS", 2)
    source = lay_out(tmp_path, names(*LISTS) | {"a.txt": "1\n2\n3", "b.txt": "1\n2"})
    assert all_captions(source) == {"a.jpg": [None], "b.jpg": ["1", "2"]}
    assert "a.txt gives a sample more than the limit of 2 captions" in caplog.text
