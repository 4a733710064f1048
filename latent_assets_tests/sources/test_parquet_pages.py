"""A large column of files is read a value at a time, and must equal what was written."""

import resource
import zlib

import numpy as np
import pyarrow
import pytest

from latent_assets.errors import SourceError, UnreadableError
from latent_assets.sources import contract
from latent_assets_tests.datasets import write_parquet
from latent_assets_tests.sources.reading import memory_below, open_archive

MB = 2**20
RANDOM = np.random.default_rng(0)
NOISE = RANDOM.bytes(3 * MB)
PHRASES = b"".join(NOISE[start : start + 40] for start in RANDOM.integers(0, 9000, 30_000))
# Some files do not compress, some refer far back, and some are repeated, missing or empty.
FILES = [NOISE, None, PHRASES, b"", bytes(3 * MB), NOISE[:70], NOISE, None, None]
FILES += [NOISE[n : n * 50] for n in range(20)] + [b"same"] * 20 + [PHRASES[1:]]


@pytest.fixture
def streamed(monkeypatch):
    """Stream every column, however small. The result lists the columns that Arrow was asked for."""
    from latent_assets.sources.parquet import samples

    asked, usual = [], pyarrow.parquet.ParquetFile.iter_batches

    def iter_batches(table, size, groups, columns, **options):
        asked.extend(columns)
        return usual(table, size, groups, columns, **options)

    monkeypatch.setattr(samples, "_MAX_CHUNK_FOR_ARROW", 0)
    monkeypatch.setattr(pyarrow.parquet.ParquetFile, "iter_batches", iter_batches)
    return asked


def write(folder, columns, **options):
    return write_parquet(folder / "a.parquet", columns, **{"row_group_size": None} | options)


def contents(path):
    def content(sample):
        try:
            return sample.read()
        except UnreadableError:
            return None

    return [content(sample) for sample in open_archive(path).samples()]


@pytest.mark.parametrize(
    "options",
    [{}, {"use_dictionary": False, "compression": "zstd", "write_page_checksum": True}],
    ids=["defaults", "plain"],
)
def test_memory_does_not_follow_the_page(tmp_path, options):
    def file(number):
        return NOISE[number : number + MB // 2]

    column = [{"bytes": file(n), "path": f"{n}.jpg"} for n in range(160)]
    path = write(tmp_path, {"image": column}, **options)
    with memory_below(30 * MB):
        found = {s.key: zlib.crc32(s.read()) for s in open_archive(path).samples()}
    assert found == {f"a.parquet/{n}.jpg": zlib.crc32(file(n)) for n in range(160)}


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_dictionary": False},
        {"version": "1.0", "write_page_checksum": True},
        {"write_batch_size": 4, "data_page_size": 100, "row_group_size": 30},
        {"compression": "none"},
        {"compression": "zstd"},
        {"compression": "gzip", "compression_level": 1},
        {"compression": "brotli", "compression_level": 1},
    ],
    ids=str,
)
def test_each_way_of_writing_is_streamed(tmp_path, streamed, version, options):
    path = write(tmp_path, {"image": FILES}, data_page_version=version, **options)
    assert contents(path) == FILES
    assert streamed == []


def test_a_column_that_allows_no_nulls_is_streamed(tmp_path, streamed):
    schema = pyarrow.schema([pyarrow.field("image", pyarrow.large_binary(), nullable=False)])
    pyarrow.parquet.write_table(pyarrow.table([FILES[-30:]], schema), tmp_path / "a.parquet")
    assert (contents(tmp_path / "a.parquet"), streamed) == (FILES[-30:], [])


def test_streamed_files_keep_their_names_labels_and_captions(tmp_path, streamed):
    images = [{"bytes": b"%d" % n, "path": f"{n}.jpg"} for n in range(40)]
    images[1:4] = [None, {"bytes": None, "path": "2.jpg"}, {"bytes": b"3", "path": None}]
    columns = {"text": [f"of {n}" for n in range(40)], "image": images, "label": list(range(40))}
    path = write(tmp_path, columns, row_group_size=25)
    source = open_archive(path)
    keys = [sample.key for sample in source.samples()]
    assert [key.partition("/")[2] for key in keys[:5]] == [
        *("0.jpg", "000001", "2.jpg", "000003", "4.jpg")
    ]
    assert [(source.label(k), source.caption(k)) for k in keys] == [
        (n, f"of {n}") for n in range(40)
    ]
    assert contents(path) == [image and image["bytes"] for image in images]
    assert "image" not in streamed


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "lz4"},
        {"use_dictionary": False, "column_encoding": "DELTA_LENGTH_BYTE_ARRAY"},
    ],
    ids=str,
)
def test_arrow_reads_what_cannot_be_streamed(tmp_path, streamed, options):
    assert (contents(write(tmp_path, {"image": FILES}, **options)), streamed) == (FILES, ["image"])


def test_arrow_goes_on_where_streaming_stops(tmp_path, streamed, monkeypatch):
    """Without the earlier output, a copy fails as one would that reaches too far back."""
    from latent_assets.sources.parquet import encodings

    monkeypatch.setattr(encodings, "_WINDOW_BYTES", 1)
    files = [b"first", b"second", *(PHRASES[n:] for n in range(8))]
    path = write(tmp_path, {"image": files}, use_dictionary=False)
    assert (contents(path), streamed) == (files, ["image"])


def test_a_file_over_the_limit_is_rejected_alone(tmp_path, streamed, monkeypatch):
    monkeypatch.setattr(contract, "MAX_SAMPLE_BYTES", 2 * MB)
    path = write(tmp_path, {"image": [b"a", NOISE, b"b"]}, use_dictionary=False)
    assert (contents(path), streamed) == ([b"a", None, b"b"], [])


def test_no_row_of_a_page_with_a_wrong_checksum_is_given_out(tmp_path, streamed):
    path = write(tmp_path, {"image": [NOISE] * 2}, use_dictionary=False, write_page_checksum=True)
    data = bytearray(path.read_bytes())
    data[MB] ^= 1
    path.write_bytes(data)
    with pytest.raises(SourceError, match="cut short or damaged"):
        next(open_archive(path).samples())


@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_damage_anywhere_gives_no_traceback(tmp_path, streamed, version):
    files = [b"first" * 9, None, b"second", b"first" * 9]
    path = write(tmp_path, {"image": files}, data_page_version=version)
    whole, failures = path.read_bytes(), 0
    size = pyarrow.parquet.read_metadata(path).row_group(0).column(0).total_compressed_size
    for position in range(4, 4 + size):
        for mask in (0x01, 0x80):
            data = bytearray(whole)
            data[position] ^= mask
            path.write_bytes(data)
            try:
                contents(path)
            except SourceError:
                failures += 1
    assert failures


def replace_once(path, old, new):
    data = path.read_bytes()
    assert data.count(old) == 1
    path.write_bytes(data.replace(old, new))


def test_an_impossible_level_does_not_shift_files_to_other_rows(tmp_path, streamed):
    images = [{"bytes": b"%d" % n} for n in range(16)]
    images[8:8] = [None] * 8
    path = write(tmp_path, {"image": images}, use_dictionary=False, compression="none")
    # Each pair of bytes is a run of eight rows and their level, of which 2 is the highest.
    replace_once(path, b"\x10\x02\x10\x00\x10\x02", b"\x10\x03\x10\x00\x10\x02")
    with pytest.raises(SourceError, match="cut short or damaged"):
        contents(path)


def test_rows_that_arrow_passes_over_fail_the_file(tmp_path):
    path = write(
        tmp_path, {"image": [b"a", b"b", b"c"]}, use_dictionary=False, data_page_version="1.0"
    )
    # The page's header now states two values, and no longer three.
    replace_once(path, b"\x2c\x15\x06\x15\x00", b"\x2c\x15\x04\x15\x00")
    with pytest.raises(SourceError, match=r"damaged.* states 3 rows, but holds 2"):
        contents(path)


@pytest.mark.parametrize("room", [MB, 9 * MB + 1])
def test_arrow_reads_the_file_if_the_temporary_folder_is_full(tmp_path, streamed, caplog, room):
    files = [NOISE[n:] + bytes(n) for n in range(3)]
    path, usual = write(tmp_path, {"image": files}), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, usual[1]))
    try:
        found = contents(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert (found, streamed) == (files, ["image"])
    assert "name another folder in TMPDIR" in caplog.text
