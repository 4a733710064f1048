"""An export's files reach the disk whole, and before the export appears."""

import os

from latent_assets.formats.destinations import staged


def test_every_file_is_whole_and_synced_before_the_export_appears(tmp_path, monkeypatch):
    out, synced, fsync = tmp_path / "out", {}, os.fsync

    def recording_fsync(descriptor):
        if not out.exists():
            status = os.fstat(descriptor)
            synced[status.st_ino] = status.st_size
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", recording_fsync)
    files = {"small": b"a", "deep/medium": bytes(range(256)) * 600, "large": b"xyz" * 3 * 2**20}
    with staged(out) as destination:
        for name, data in files.items():
            with destination.open(name) as file:
                file.write(data)
                file.write(b"end")
    for name, data in files.items():
        assert (out / name).read_bytes() == data + b"end"
        assert synced[(out / name).stat().st_ino] == len(data) + 3
    assert {out.stat().st_ino, (out / "deep").stat().st_ino} <= synced.keys()
