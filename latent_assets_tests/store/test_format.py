"""These tests read the store as other programs do, with zarr-python alone."""

import sys
import warnings

import numpy as np
import pytest
import zarr

from latent_assets_tests.datasets import call, python_examples, write_files
from latent_assets_tests.sounds import noise, sound_file


@pytest.mark.parametrize("is_audio", [False, True])
def test_the_reader_in_the_docs_works_without_this_package(project, oobleck_folder, is_audio):
    write_files(project.source, {"cat/0-broken.jpg": b""})
    write_files(project.source, {f"{n}.wav": sound_file(noise(n)) for n in (5000, 140_000)})
    if is_audio:
        project.settings |= {"image": None, "audio": {}, "vae": {"model": str(oobleck_folder)}}
    project.run(compression="zstd")
    (reader,) = python_examples("format.md")
    script = f"""import sys; sys.modules["latent_assets"] = None
{reader}
import numpy
numpy.savez("read.npz", **{{key: row for key, _, row in samples("store.zarr", "moments")}})"""
    result = call(sys.executable, "-c", script, cwd=project.folder)
    assert result.returncode == 0, result.stderr
    np.testing.assert_equal(dict(np.load(project.folder / "read.npz")), project.by_key())


def test_every_file_belongs_to_the_zarr_hierarchy(project):
    project.run()
    with warnings.catch_warnings(action="error"):
        nodes = dict(zarr.open_group(project.store, mode="r").members(max_depth=None))
    folders = {str(p.relative_to(project.store)) for p in project.store.rglob("*") if p.is_dir()}
    assert set(nodes) == folders


def test_attributes_record_the_conventions(project, vae_folder):
    project.run()
    root = zarr.open_group(project.store, mode="r")
    snapshot = root["snapshots/000001"].attrs
    (column,) = snapshot["columns"]
    assert root.attrs["format_version"] == 1
    assert snapshot["recipe"]["shard_size"] == 4
    assert {
        "model": str(vae_folder),
        "crop": "adm",
        "size": 32,
        "pixel_range": [-1, 1],
        "second_half": "log_variance",
        "scaling_factor": 0.18215,
        "shift_factor": None,
    }.items() <= column["conventions"].items()
    assert (
        root[f"columns/moments/{column['fingerprint']}"].attrs["conventions"]
        == column["conventions"]
    )
