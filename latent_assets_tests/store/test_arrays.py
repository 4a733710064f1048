"""These tests hold our writer and our reader to zarr-python and TensorStore."""

import json

import numpy as np
import pytest
import tensorstore
import zarr
from awscrt.checksums import crc32c

from latent_assets import DamagedStoreError, StoreError, open_store
from latent_assets.store import NORMALIZATIONS, ShardRows, verify_store, writer
from latent_assets_tests.datasets import spy
from latent_assets_tests.store.building import column, publish_rows, random_rows


def assert_other_readers_give(path, expected, dimensions):
    by_zarr = zarr.open_array(path, mode="r")
    by_tensorstore = tensorstore.open(
        {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}
    ).result()
    np.testing.assert_array_equal(by_zarr[:], expected, strict=True)
    np.testing.assert_array_equal(by_tensorstore.read().result(), expected, strict=True)
    assert by_zarr.metadata.dimension_names == by_tensorstore.domain.labels == dimensions


@pytest.mark.parametrize("compression", ["none", "zstd"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(("count", "files"), [(1, 1), (4, 1), (8, 2), (11, 3)])
def test_every_reader_gives_the_rows_back(tmp_path, monkeypatch, compression, dtype, count, files):
    rows = random_rows(count, 6, 50, dtype=dtype)
    monkeypatch.setattr(writer, "FILE_BYTES", 4 * rows[0].nbytes)
    batches = np.split(rows, range(3, count, 3))
    (array,) = publish_rows(tmp_path, column(dtype), batches, compression).arrays

    assert len(list((tmp_path / array.path).glob("c.*"))) == files
    assert_other_readers_give(tmp_path / array.path, rows, ("sample", "channel", "width"))
    order = [*np.random.default_rng(0).permutation(count), 0, -1]
    np.testing.assert_array_equal(
        open_store(tmp_path).read("moments", order), rows[order], strict=True
    )


def test_compression_compresses(tmp_path):
    rows = np.ones((2, 64, 64), np.float16)
    assert publish_rows(tmp_path, column(), [rows], "zstd").stored_bytes < rows.nbytes / 10


def test_each_shape_has_its_own_array(tmp_path):
    batches = [random_rows(2, 4, 6), random_rows(1, 4, 9), random_rows(3, 4, 6)]
    narrow, wide = publish_rows(tmp_path, column(), batches).arrays
    dimensions = ("sample", "channel", "width")
    assert_other_readers_give(tmp_path / narrow.path, np.concatenate(batches[::2]), dimensions)
    assert_other_readers_give(tmp_path / wide.path, batches[1], dimensions)

    store = open_store(tmp_path)
    np.testing.assert_array_equal(store.read("moments", [2]), batches[1])
    np.testing.assert_array_equal(store.read("moments", [5, 0]), [batches[2][2], batches[0][0]])
    with pytest.raises(StoreError, match=r"shapes \[\(4, 6\), \(4, 9\)\]"):
        store.read("moments", [1, 2])


def test_sequences_are_joined_along_time(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "FILE_BYTES", 1024)
    batches = [random_rows(2, 4, 5), random_rows(1, 4, 215), random_rows(1, 4, 64)]
    clips = [clip for batch in batches for clip in batch]
    described = column(dimensions=("channel", "time"), sequence_axis=1)
    (array,) = publish_rows(tmp_path, described, batches).arrays

    assert_other_readers_give(tmp_path / array.path, np.hstack(clips).T, ("time", "channel"))
    store = open_store(tmp_path)
    for row, clip in enumerate(clips):
        np.testing.assert_array_equal(store.read("moments", [row])[0], clip)


def test_sequences_may_all_be_empty(tmp_path):
    described = column(dimensions=("channel", "time"), sequence_axis=1)
    (array,) = publish_rows(tmp_path, described, [random_rows(2, 4, 0)]).arrays
    assert_other_readers_give(tmp_path / array.path, random_rows(0, 4), ("time", "channel"))
    assert damage_to(array, tmp_path) == []


def damage_to(array, path):
    return [message for message in verify_store(path, repair=False) if array.path in message]


@pytest.mark.parametrize(
    ("change", "is_damage"),
    [
        ({}, False),
        ({"storage_transformers": []}, False),
        ({"shape": [2, 4, 6]}, True),
        ({"fill_value": 0}, True),
        ({"node_type": "group"}, True),
    ],
)
def test_verify_takes_any_spelling_of_an_arrays_metadata_but_no_other_meaning(
    tmp_path, change, is_damage
):
    (array,) = publish_rows(tmp_path, column(), [random_rows(3, 4, 6)]).arrays
    path = tmp_path / array.path / "zarr.json"
    metadata = json.loads(path.read_bytes()) | change
    del metadata["attributes"]
    body = json.dumps(metadata, sort_keys=True)[:-1].encode() + b',"attributes":{"crc32c":"'
    path.write_bytes(body + b'%08x"}}' % crc32c(body))
    assert bool(damage_to(array, tmp_path)) == is_damage


def publish_codes(path, shape, compression="none"):
    """Most of these codes are too large for float32 to hold exactly."""
    codes = np.random.default_rng(0).integers(2**31, size=(5, *shape), dtype=np.int32)
    dimensions = ("codebook", "height", "width")[-len(shape) :]
    described = column("int32", dimensions, discrete=True)
    (array,) = publish_rows(path, described, [codes[:2], codes[2:]], compression).arrays
    return codes, array


@pytest.mark.parametrize("compression", ["none", "zstd"])
@pytest.mark.parametrize("shape", [(7,), (3, 5), (2, 3, 5)])
def test_every_reader_gives_integer_codes_back(tmp_path, compression, shape):
    codes, array = publish_codes(tmp_path, shape, compression)
    assert_other_readers_give(tmp_path / array.path, codes, tuple(array.dimensions))
    with spy(ShardRows, "read") as general_path:
        read = open_store(tmp_path).read("moments", [4, 0, 2])
    np.testing.assert_array_equal(read, codes[[4, 0, 2]], strict=True)
    assert general_path.called == (compression == "zstd")
    assert damage_to(array, tmp_path) == []


@pytest.mark.parametrize("compression", ["none", "zstd"])
def test_every_reader_gives_masks_back_even_if_they_equal_the_fill_value(tmp_path, compression):
    masks = np.random.default_rng(0).integers(256, size=(3, 4, 6), dtype=np.uint8)
    masks[1] = 0
    described = column("uint8", ("height", "width"))
    (array,) = publish_rows(tmp_path, described, [masks], compression).arrays
    assert_other_readers_give(tmp_path / array.path, masks, tuple(array.dimensions))
    np.testing.assert_array_equal(
        open_store(tmp_path).read("moments", range(3)), masks, strict=True
    )
    assert damage_to(array, tmp_path) == []


def test_lost_codes_cannot_pass_for_data(tmp_path):
    _, array = publish_codes(tmp_path, (7,))
    (tmp_path / array.path / "c.0.0").unlink()
    assert (zarr.open_array(tmp_path / array.path, mode="r")[:] == -1).all()
    assert damage_to(array, tmp_path)
    with pytest.raises(DamagedStoreError, match="shard 00000"):
        open_store(tmp_path).read("moments", [0])


@pytest.mark.parametrize("normalize", NORMALIZATIONS)
def test_codes_are_never_scaled(tmp_path, normalize):
    codes, _ = publish_codes(tmp_path, (3, 5))
    affine = NORMALIZATIONS[normalize](open_store(tmp_path))
    assert affine == (0, 1, 1)
    np.testing.assert_array_equal(affine.apply(codes[0]), codes[0], strict=True)
