"""Awkward files and names, from the source to the store."""

import os

import numpy as np
from PIL import Image

from latent_assets.pipeline import store_status
from latent_assets_tests import reference
from latent_assets_tests.datasets import encoded, jpeg, picture, write_files, write_tar


def assert_holds(project, vae_folder, files):
    found = project.by_key()
    assert found.keys() == files.keys()
    crops = [reference.adm_crop(files[key], 32) for key in found]
    assert reference.worst_error(list(found.values()), reference.moments(vae_folder, crops)) < 1e-4


def test_every_name_is_a_sample_of_its_own_whose_key_finds_the_file(project, vae_folder):
    names = ["a.jpg", "a.png", "a.b.jpg", "a.c.jpg", "B.JpEg", "with space.jpg", "[é] 猫 {1}.jpg"]
    names += ["e\u0301.jpg", "é.jpg", "line\nbreak.jpg", os.fsdecode(b"\xff.jpg")]
    files = {name: jpeg(seed) for seed, name in enumerate(names)}
    files["png.JPEG"] = encoded(picture(20), "PNG")
    clutter = ["._a.jpg", "__MACOSX/a.jpg", ".DS_Store", "Thumbs.db", ".ipynb_checkpoints/a.jpg"]
    source = write_files(project.folder / "flat", files | dict.fromkeys(clutter, b"x"))
    project.store = source / "store.zarr"
    for encoded_now in (len(files), 0):
        assert project.run(source="flat", store=str(project.store), num_workers=1)[0] == encoded_now
    store = project.open()
    assert_holds(project, vae_folder, {key: (source / key).read_bytes() for key in files})
    assert (store.rejects, store.classes, set(store.labels)) == ({}, [], {-1})


def test_one_name_in_two_archives_and_an_archive_with_no_samples(project, vae_folder, caplog):
    for seed, name in enumerate("ab"):
        write_tar(project.folder / f"tars/{name}.tar", {"./x.jpg": jpeg(seed)}, "w:gz")
    write_tar(project.folder / "tars/empty.tar", {"notes.txt": b"x"})
    project.run(source="tars")
    assert_holds(project, vae_folder, {"a.tar/x.jpg": jpeg(0), "b.tar/x.jpg": jpeg(1)})
    assert [shard.rows for shard in project.open().snapshot.shards] == [1, 1, 0]
    assert "empty.tar holds no samples" in caplog.text


def test_a_rejects_neighbours_keep_their_own_labels(project, vae_folder):
    images = [jpeg(0), b"", jpeg(2), jpeg(3)[:-400], jpeg(4), b"<html>404</html>", jpeg(6)]
    members = {f"{n}.jpg": data for n, data in enumerate(images)}
    write_tar(project.folder / "a.tar", members | {f"{n}.cls": b"%d" % n for n in range(7)})
    project.run(source="a.tar", max_rejected=0.5)
    assert_holds(project, vae_folder, {f"a.tar/{n}.jpg": images[n] for n in (0, 2, 4, 6)})
    assert project.open().labels.tolist() == [0, 2, 4, 6]
    reasons = project.open().rejects.values()
    assert all(map(str.__contains__, reasons, ["empty", "cut short", "HTML page"]))
    assert len(reasons) == 3


def test_extreme_shapes_are_encoded(project, vae_folder):
    colour = (200, 30, 90)
    files = {
        f"{w}.png": encoded(Image.new("RGB", (w, h), colour), "PNG")
        for w, h in [(1, 1), (20000, 3)]
    }
    write_files(project.folder / "flat", files)
    project.run(source="flat")
    expected = reference.moments(vae_folder, [np.full((32, 32, 3), colour, np.uint8)] * 2)
    assert reference.worst_error(project.open().read("moments", [0, 1]), expected) < 1e-4


def test_a_plain_run_says_how_many_files_would_differ_and_why(project, caplog):
    exif = Image.Exif()
    exif[0x0112] = 6
    turned, clear = encoded(picture(0), exif=exif), encoded(Image.new("RGBA", (9, 9)), "PNG")
    write_files(project.source, {"cat/0.jpg": turned, "cat/1.jpg": turned, "dog/a.png": clear})
    project.run()
    assert "decode: plain" not in caplog.text
    project.settings["image"] = {"size": 32, "decode": "plain"}
    project.run()
    assert "3 of 11 images" in caplog.text
    assert "(EXIF orientation: 2, transparency: 1)" in caplog.text

    write_files(project.source, {"cat/0.jpg": jpeg(50)})
    assert project.run() == (1, 0)
    assert store_status(project.store)["would_differ"] == {
        "cat/1.jpg": "EXIF orientation",
        "dog/a.png": "transparency",
    }
