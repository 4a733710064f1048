"""These tests check that a remembered hash saves a read, and never outlives the file's content."""

import hashlib
import os
import time

import pytest

from latent_assets.hashing import digest_json
from latent_assets.models import digests
from latent_assets_tests.datasets import spy


@pytest.fixture
def weights(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    monkeypatch.setattr(digests, "LARGE_BYTES", 1)
    monkeypatch.setattr(digests, "SECONDS_TO_SETTLE", 0)
    (tmp_path / "weights").write_bytes(b"old")
    return tmp_path / "weights"


def count_reads(weights):
    expected = digest_json([hashlib.sha256(weights.read_bytes()).hexdigest()[:32]])
    with spy(digests, "digest_file") as reads:
        assert digests.digest_weights([weights]) == expected
    return reads.call_count


def test_a_large_file_is_read_again_only_once_it_has_changed(weights):
    assert [count_reads(weights), count_reads(weights)] == [1, 0]
    before = weights.stat()
    time.sleep(0.02)
    weights.write_bytes(b"new")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [count_reads(weights), count_reads(weights)] == [1, 0]


def test_the_hash_of_a_file_that_was_just_written_is_not_remembered(weights, monkeypatch):
    monkeypatch.setattr(digests, "SECONDS_TO_SETTLE", 60)
    assert [count_reads(weights), count_reads(weights)] == [1, 1]


def test_a_damaged_or_unwritable_cache_only_costs_a_read(weights, tmp_path, monkeypatch):
    count_reads(weights)
    (note,) = (tmp_path / "caches/latent-assets/hashes").iterdir()
    note.write_text(note.read_text()[:9])
    assert [count_reads(weights), count_reads(weights)] == [1, 0]
    monkeypatch.setenv("XDG_CACHE_HOME", str(weights))
    assert count_reads(weights) == 1
