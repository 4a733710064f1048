import json
import re

import pytest

from latent_assets.errors import SourceError
from latent_assets_tests.datasets import write_files, write_tar, write_zip
from latent_assets_tests.sources.reading import read_source

IMAGES = {"a.jpg": b"1", "sub/b.x.png": b"2", "c.jpg": b"3"}
A, B = 'a "café", 猫; NA', "two\nlines"
EXPECTED = {"a.jpg": A, "sub/b.x.png": B, "c.jpg": None}
CSV = 'file_name,text\na.jpg,"a ""café"", 猫; NA"\nsub/b.x.png,"two\nlines"\nc.jpg,\n'
JSONL = "".join(json.dumps({"file_name": k, "text": v}) + "\n" for k, v in EXPECTED.items())

SAVED = {
    "plain": str.encode,
    "Notepad": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "blank lines around": lambda text: f"\n \n{text}\n\n".encode(),
}
KEPT_IN = {
    "txt": {"a.txt": A, "sub/b.x.TXT": B, "c.txt": " "},
    "txt after the extension": {"a.jpg.txt": A, "sub/b.x.png.txt": B},
    "csv": {"metadata.csv": CSV},
    "csv from Excel": {
        "metadata.csv": "sep=;\nMy photos;;\n;File_Name ; Caption\n"
        '0;.\\a.jpg;"a ""café"", 猫; NA"\n;;\n1;sub\\b.x.png;"two\nlines"\n'
    },
    "jsonl": {"metadata.jsonl": JSONL},
    "a table in each folder": {
        "metadata.jsonl": JSONL.splitlines()[0],
        "sub/metadata.csv": 'file_name\tprompt\nb.x.png\t"two\nlines"',
    },
}


def captions(source, **settings):
    found = read_source(source, **settings).items()
    return {re.sub(r".*\.(tar|zip)/", "", key): caption for key, (_, caption) in found}


@pytest.fixture(params=["folder", "tar", "zip"])
def pack(request, tmp_path):
    write = {"folder": write_files, "tar": write_tar, "zip": write_zip}[request.param]
    return lambda files: write(tmp_path / f"source.{request.param}", files | IMAGES)


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
@pytest.mark.parametrize("files", KEPT_IN.values(), ids=KEPT_IN)
def test_captions_as_people_save_them(pack, files, save):
    assert captions(pack({name: save(text) for name, text in files.items()})) == EXPECTED


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": "café".encode("cp1252")}, r"a\.txt is not UTF-8"),
        ({"a.txt": "cafe".encode("utf-16-le")}, "holds a NUL"),
        ({"metadata.csv": b"file_name,text\na.jpg,red, round"}, "line 2, has a cell without"),
        ({"metadata.csv": b"file_name,text\na.jpg,red\nround"}, "line 3, has fewer cells"),
        ({"metadata.csv": b"file_name,text,x,y\na.jpg,red, round"}, "line 2, has fewer cells"),
        ({"metadata.csv": b'file_name,text\na.jpg,"open\nc.jpg,x'}, "is not CSV"),
        ({"metadata.csv": b"file_name,text,caption\na.jpg,x,y"}, "has text and caption"),
        ({"metadata.csv": b"file_name,text\na.jpg,x\n./a.jpg,y"}, "gives a.jpg two captions"),
        ({"metadata.jsonl": b'{"file_name": "a.jpg", "text": ["x", "y"]}'}, "several captions"),
        ({"metadata.jsonl": b'{"file_name": "a.jpg", "text": 1.50}'}, "holds 1.5, where one text"),
        ({"metadata.jsonl": b'{"image": "a.jpg", "text": "x"}'}, "a caption but no file_name"),
        ({"metadata.jsonl": b'\n{"file_name": "a.jpg"'}, "line 2, is not JSON"),
        ({"metadata.csv": CSV.encode(), "a.txt": b"other"}, "a.jpg has different captions"),
        (
            {"metadata.csv": b"file_name,text\na.jpg,x", "metadata.jsonl": JSONL.encode()},
            "different",
        ),
    ],
)
def test_what_is_ambiguous_is_an_error_if_captions_are_needed_and_else_a_warning(
    pack, files, message, caplog
):
    with pytest.raises(SourceError, match=message):
        captions(pack(files), captions=True)
    assert captions(pack(files), captions=False) == dict.fromkeys(IMAGES)
    assert "left out" not in caplog.text
    assert captions(pack(files))["a.jpg"] is None
    assert re.search(message, caplog.text)


def test_blank_rows_above_a_header_do_not_count_as_titles(pack):
    assert (
        captions(pack({"metadata.csv": b",\n" * 20 + b"file_name,text\na.jpg,x"}))["a.jpg"] == "x"
    )


def test_a_heading_may_be_written_as_words(pack):
    assert captions(pack({"metadata.csv": b"File Name,Text\na.jpg,x"}))["a.jpg"] == "x"


@pytest.mark.parametrize(
    "table",
    [
        {"metadata.csv": b"File Name,file_name,text\nIMG_1.jpg,a.jpg,x"},
        {"metadata.csv": b"File name,export.csv\nfile_name;text\na.jpg;x"},
        {"metadata.jsonl": b'{"File Name": "IMG_1.jpg", "file_name": "a.jpg", "text": "x"}'},
    ],
)
def test_file_name_wins_over_the_heading_in_words(pack, table):
    assert captions(pack(table))["a.jpg"] == "x"


def test_the_recipe_chooses_the_file_and_the_field(pack):
    table = b"file_name,text,Long\nc.jpg,short,long"
    source = pack({"a.txt": b"tags", "a.caption": b"words", "metadata.csv": table})
    assert list(filter(None, captions(source, members={"caption": "caption"}).values())) == [
        "words"
    ]
    assert captions(source, columns={"caption": "long"})["c.jpg"] == "long"
    with pytest.raises(SourceError, match="has no captions in 'lang'"):
        captions(source, columns={"caption": "lang"})


def test_a_file_that_captions_no_sample_may_hold_anything(pack):
    assert captions(
        pack({"README.txt": b"\xe9", "a.json": b"{masks"}), captions=True
    ) == dict.fromkeys(IMAGES)


def test_webdataset_members(tmp_path):
    members = {"0.json": b'{"caption": "old"}', "1.img.jpg": b"", "0.jpg": b"", "0.txt": b"new"}
    source = write_tar(tmp_path / "a.tar", members | {"1.json": b'{"Caption": ["one"], "w": 1}'})
    assert captions(source) == {"0.jpg": "new", "1.img.jpg": "one"}
    assert captions(source, members={"caption": "json"})["0.jpg"] == "old"


def test_a_pattern_or_a_split_finds_the_captions_that_it_does_not_name(tmp_path, caplog):
    table = b"file_name,text\ntrain/x/b.jpg,above\ntest/x/b.jpg,wrong"
    files = {"train/x/a.jpg": b"", "train/x/a.txt": b"beside", "train/x/b.jpg": b""}
    write_files(tmp_path, files | {"metadata.csv": table})
    assert captions(tmp_path, split="train") == {"x/a.jpg": "beside", "x/b.jpg": "above"}
    assert "not samples" not in caplog.text
    (tmp_path / "train/metadata.csv").write_text("file_name,text\nx/b.jpg,on the way")
    assert captions(tmp_path / "train/*/*.jpg") == {"x/a.jpg": "beside", "x/b.jpg": "on the way"}
    assert captions(tmp_path / "train/x/a.jpg") == {"a.jpg": "beside"}


def test_a_sample_does_not_take_anothers_caption(pack):
    found = captions(pack({"a.txt": b"mine", "a.v2.jpg": b""}))
    assert (found["a.jpg"], found["a.v2.jpg"]) == ("mine", None)


def test_a_named_field_is_read_in_the_place_of_the_text_files(pack):
    source = pack({"a.txt": b"old", "c.txt": b"old", "a.json": b'{"recaption": "new"}'})
    found = captions(source, columns={"caption": "recaption"})
    assert (found["a.jpg"], found["c.jpg"]) == ("new", None)


def test_a_row_that_names_no_sample_is_warned_of(pack, caplog):
    assert captions(pack({"metadata.csv": b"file_name,text\na.jpg,x\nc.JPG,y"}))["a.jpg"] == "x"
    assert re.search(r"files that are not samples: \S*c\.JPG\.", caplog.text)


def test_a_table_beside_an_archive_is_warned_of(tmp_path, caplog):
    write_zip(write_files(tmp_path, {"metadata.csv": CSV.encode()}) / "a.zip", IMAGES)
    assert captions(tmp_path) == dict.fromkeys(IMAGES)
    assert "Put it in the archive" in caplog.text


def test_a_name_that_matches_nothing_is_warned_of(project, caplog):
    project.run(members={"caption": "captoin"})
    assert "10 of 10 samples have no caption" in caplog.text
