"""The export `kohya` has the names and arrays that sd-scripts writes, and leaves the source be."""

import contextlib
import json
import os
import shlex
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

import latent_assets as la
from latent_assets_tests.cli.calling import invoke
from latent_assets_tests.datasets import contents, encoded, jpeg, picture, write_files, write_tar
from latent_assets_tests.formats.fine_tuning import (
    CAPTIONS,
    KOHYA_IMAGE,
    SIZES,
    assert_is_standard_normal,
    fine_tuning_project,
    lines_that_would_fit,
    noise_in,
    text_of,
)
from latent_assets_tests.seeded import save_clip, save_vae

LATENTS = ["10_sks dog/wide_0192x0108", "10_sks dog/wide_1_0050x0090", "2_cat/wide_0070x0070"]
STEMS = [name.rpartition("_")[0] for name in LATENTS]


def export(project, name="out", **options):
    return la.export(project.store, "kohya", project.folder / name, progress=False, **options)


def arrays(path):
    with np.load(path) as file:
        return dict(file)


def layouts(found):
    return {name: (values.dtype.name, values.shape) for name, values in found.items()}


@pytest.fixture
def latents_only(tmp_path, vae_folder):
    return fine_tuning_project(
        tmp_path, vae_folder, preset="kohya-sdxl", image=KOHYA_IMAGE, text=[]
    )


def test_sdxl_has_the_trainers_files_and_flags(sdxl, tmp_path):
    before = contents(sdxl.source)
    result = invoke("export", sdxl.store, "--format", "kohya", "--out", tmp_path)
    assert shlex.split(result.stdout) == shlex.split(
        f"--train_data_dir {tmp_path} --cache_info --caption_extension .txt --resolution 64,64 "
        "--enable_bucket --bucket_reso_steps 32 --min_bucket_reso 32 --max_bucket_reso 128 "
        "--cache_latents --cache_latents_to_disk --flip_aug --alpha_mask "
        "--cache_text_encoder_outputs --cache_text_encoder_outputs_to_disk"
    )
    assert "no place" not in result.stderr
    assert {str(path.relative_to(tmp_path)) for path in contents(tmp_path)} == {
        *(f"{name}_sdxl.npz" for name in LATENTS),
        *(stem + ending for stem in STEMS for ending in (".txt", "_te_outputs.npz")),
        *(f"{folder}/metadata_cache.json" for folder in ("10_sks dog", "2_cat")),
        *sdxl.open().keys,
        "latent-assets.json",
    }
    links = {path: path.readlink() for path in tmp_path.rglob("*") if path.is_symlink()}
    assert links == {tmp_path / key: sdxl.source / key for key in sdxl.open().keys}
    captions = [(tmp_path / f"{stem}.txt").read_text("utf-8") for stem in STEMS]
    assert captions == ["a dog\n", "sks dog\n", "Kätzchen\n"]
    assert json.loads((tmp_path / "2_cat/metadata_cache.json").read_text()) == {
        str(tmp_path / "2_cat/wide.jpg"): {"caption": "Kätzchen", "resolution": [70, 70]}
    }
    assert contents(sdxl.source) == before


def test_sdxls_arrays(sdxl, tmp_path):
    la.export(sdxl.store, "kohya", tmp_path, progress=False)
    store, found = sdxl.open(), [arrays(tmp_path / f"{name}_sdxl.npz") for name in LATENTS]
    assert layouts(found[0]) == {
        "latents": ("float32", (4, 8, 8)),
        "latents_flipped": ("float32", (4, 8, 8)),
        "original_size": ("int64", (2,)),
        "crop_ltrb": ("float64", (4,)),
        "alpha_mask": ("float32", (64, 64)),
    }
    assert [each["original_size"].tolist() for each in found] == [[192, 108], [50, 90], [70, 70]]
    # 192x108 fits into 64x64 as 64x36, and 50x90 fits into 32x96 as 32x57.6.
    np.testing.assert_allclose(
        [each["crop_ltrb"] for each in found], [[0, 14, 64, 50], [0, 19, 32, 76.6], [0, 0, 64, 64]]
    )
    assert (found[0]["alpha_mask"] == 1).all()
    np.testing.assert_allclose(found[1]["alpha_mask"][:, 9], np.linspace(1, 0, 96), atol=0.02)
    plain, mirrored = (
        [noise_in(each[name], store.read(column, [row])[0]) for row, each in enumerate(found)]
        for name, column in {"latents": "moments", "latents_flipped": "moments_flip"}.items()
    )
    assert_is_standard_normal(*plain, *mirrored)
    assert_is_standard_normal(*((a - b) / 2**0.5 for a, b in zip(plain, mirrored, strict=True)))
    columns = {
        "hidden_state1": "text/clip-l",
        "hidden_state2": "text/clip-g",
        "pool2": "text_pooled/clip-g",
    }
    for row, stem in enumerate(STEMS):
        text = arrays(tmp_path / f"{stem}_te_outputs.npz")
        assert [values.shape for values in text.values()] == [(77, 8), (77, 16), (24,)]
        for name, column in columns.items():
            np.testing.assert_array_equal(text[name], store.read(column, [row])[0], strict=True)


def test_the_presets_clips_read_captions_as_the_trainers_do(latents_only, clips_folder):
    captions = {f"{STEMS[0]}.txt": "Tom&amp;Ann\u2019s !", f"{STEMS[2]}.txt": "tom&ann's !"}
    write_files(latents_only.source, {name: text.encode() for name, text in captions.items()})
    clip_g = text_of("kohya-sdxl", clips_folder)[1] | {"text_mask": True}
    # With another pad token, "!" is a word like any other, and CLIP never looks at later tokens.
    save_clip(latents_only.folder / "other", pad_token="<|endoftext|>")
    other = clip_g | {"name": "other", "model": "./other", "style": None}
    latents_only.run(text=[clip_g, other])
    store = latents_only.open()
    length = store.read("text_mask/other", [2]).sum()
    expected = store.read("text/other", [2, 2])[:, :length]
    np.testing.assert_allclose(store.read("text/clip-g", [0, 2])[:, :length], expected, atol=1e-5)


def test_flux(tmp_path, clips_folder):
    clip, t5 = text_of("kohya-flux", clips_folder)
    t5 |= {"model": "google-t5/t5-small", "subfolder": None, "max_length": 6}
    vae = save_vae(tmp_path / "vae", latent_channels=16, use_quant_conv=False)
    project = fine_tuning_project(tmp_path, vae, preset="kohya-flux", image=KOHYA_IMAGE)
    project.run(text=[clip, t5 | {"mask_padding": True}], captions={"several": "all"})
    report, store = export(project), project.open()
    assert report.flags[-3:] == ["--t5xxl_max_token_length", "6", "--apply_t5_attn_mask"]
    assert report.dropped == ["the embeddings of each sample's further captions"]
    found = arrays(report.path / f"{LATENTS[1]}_flux.npz")
    assert list(found) == ["latents_12x4", "original_size_12x4", "crop_ltrb_12x4"]
    unscaled = found["latents_12x4"] / 0.3611 + 0.1159
    assert_is_standard_normal(noise_in(unscaled, store.read("moments", [1])[0]))
    text = arrays(report.path / f"{STEMS[0]}_flux_te.npz")
    assert layouts(text) == {
        "l_pooled": ("float32", (8,)),
        "t5_out": ("float32", (6, 512)),
        "txt_ids": ("float32", (6, 3)),
        "t5_attn_mask": ("int64", (6,)),
        "apply_t5_attn_mask": ("bool", ()),
    }
    assert text["t5_attn_mask"].tolist() == [1, 1, 1, 1, 0, 0]  # T5 reads "a" as two tokens.
    assert text["apply_t5_attn_mask"]
    assert not text["txt_ids"].any()
    np.testing.assert_array_equal(text["t5_out"], store.read("text/t5", [0])[0])
    np.testing.assert_array_equal(text["l_pooled"], store.read("text_pooled/clip", [0])[0])


def test_without_embeddings_the_trainer_draws_among_the_captions(latents_only):
    latents_only.run(captions={"several": "all"})
    report = export(latents_only)
    assert (report.flags[-2:], report.dropped) == (
        ["--cache_latents_to_disk", "--enable_wildcard"],
        [],
    )
    assert (report.path / f"{STEMS[0]}.txt").read_text() == "a dog\nthe same dog\n"


@pytest.mark.parametrize(
    ("image", "flags"),
    [
        ({"buckets": "one", "resolution": [96, 64]}, "96,64 --cache_latents"),
        ({"enlarge": False}, "32 --bucket_no_upscale --min_bucket_reso 32 --max_bucket_reso 64"),
    ],
)
def test_the_flags_follow_the_bucket_rule(latents_only, image, flags):
    latents_only.run(image=KOHYA_IMAGE | image)
    assert flags in " ".join(export(latents_only).flags)


@pytest.mark.parametrize(
    ("repeats", "folders"),
    [
        (True, {"10_sks dog", "2_cat", "2_2_cat_more", "1_images"}),
        (False, {"1_10_sks dog", "1_2_cat", "1_2_cat_more", "1_images"}),
    ],
)
def test_every_image_lies_in_a_folder_that_the_trainer_reads(latents_only, repeats, folders):
    write_files(latents_only.source, {"loose.jpg": jpeg(0), "2_cat/more/a.jpg": jpeg(1)})
    latents_only.run(repeats=repeats, labels=False)
    out = export(latents_only).path
    assert {path.parent.relative_to(out).as_posix() for path in out.rglob("*.npz")} == folders
    assert (out / "1_images/loose.txt").read_text() == "\n"


def test_numbered_folders_stay_if_the_recipe_is_silent(latents_only, caplog):
    latents_only.run(preset=None, image=KOHYA_IMAGE | {"crop": "kohya"})
    assert (export(latents_only).path / "10_sks dog/wide.jpg").is_symlink()
    assert "repeats the images in 10_sks dog, 2_cat" in caplog.text


@pytest.mark.parametrize(("decode", "size"), [("plain", [96, 32]), ("corrected", [32, 96])])
def test_a_rotated_image_is_listed_with_the_size_that_was_encoded(latents_only, decode, size):
    exif = Image.Exif()
    exif[0x0112] = 6
    write_files(
        latents_only.source, {"2_cat/z.jpg": encoded(picture(0).resize((96, 32)), exif=exif)}
    )
    latents_only.run(image=KOHYA_IMAGE | {"decode": decode})
    folder = export(latents_only).path / "2_cat"
    listed = json.loads((folder / "metadata_cache.json").read_text())
    assert listed[str(folder / "z.jpg")]["resolution"] == size
    latents = arrays(folder / f"z_{size[0]:04d}x{size[1]:04d}_sdxl.npz")["latents"]
    assert latents.shape == (4, size[1] // 8, size[0] // 8)


def test_an_archives_images_are_copied_and_stay_inside(latents_only):
    members = {"../../up.jpg": jpeg(0), "a.jpg": jpeg(1), "a.txt": b"hello"}
    write_tar(latents_only.folder / "a.tar", members)
    latents_only.run(source="a.tar")
    out = export(latents_only).path
    assert (out / "1_a.tar/a.jpg").read_bytes() == jpeg(1)
    assert (out / "1_a.tar/a.txt").read_text() == "hello\n"
    assert (out / "1_a.tar_.._../up.jpg").read_bytes() == jpeg(0)


def test_a_source_that_changed_is_refused_and_one_that_moved_is_followed(latents_only):
    latents_only.run()
    moved = shutil.move(latents_only.source, latents_only.folder / "moved")
    with pytest.raises(la.SourceError, match="--source"):
        export(latents_only)
    changes = {"2_cat/wide.jpg": "2_cat/wide.jpg", "2_cat/wide.txt": "the caption of 2_cat/wide"}
    for name, named in changes.items():
        write_files(moved, {name: jpeg(0) if name.endswith(".jpg") else b"other words"})
        with pytest.raises(la.SourceError, match=f"^{named}.* has changed"):
            export(latents_only, source=moved)
        write_files(moved, latents_only.files)
    os.remove(moved / "2_cat/wide.jpg")
    with pytest.raises(la.SourceError, match=r"2_cat/wide\.jpg has changed or gone"):
        export(latents_only, source=moved)
    write_files(moved, latents_only.files)
    with contextlib.chdir(latents_only.folder):
        link = export(latents_only, source="moved").path / "2_cat/wide.jpg"
    assert link.readlink() == moved / "2_cat/wide.jpg"


def test_an_edited_mask_is_refused_but_a_touched_one_is_not(latents_only):
    folder = latents_only.folder / "masks"
    masks = {key: encoded(Image.new("L", size, 255)) for key, size in SIZES.items()}
    write_files(folder, masks)
    latents_only.run(mask="masks")
    write_files(folder, masks)
    assert export(latents_only, "touched").samples == 3
    write_files(folder, {"2_cat/wide.jpg": encoded(Image.new("L", (70, 70), 100))})
    with pytest.raises(la.SourceError, match=r"^the mask or a control of 2_cat/wide\.jpg has"):
        export(latents_only)


def test_an_edited_further_caption_is_refused(latents_only):
    latents_only.run(captions={"several": "all"})
    write_files(latents_only.source, {f"{STEMS[0]}.txt": b"a dog\nanother dog\n"})
    with pytest.raises(la.SourceError, match=r"^the caption of 10_sks dog/wide\.jpg has changed"):
        export(latents_only)


@pytest.mark.parametrize(
    ("table", "settings"),
    [
        ("table.csv", {"captions": {"table": "table.csv"}}),
        ("images/metadata.csv", {"labels": {"table": "table.csv"}}),
    ],
)
def test_captions_in_a_table_are_refused_only_once_edited(latents_only, table, settings):
    for name in CAPTIONS:
        os.remove(latents_only.source / name)
    rows = "file_name,words,label\n" + "".join(f"{key},a pet,0\n" for key in SIZES)
    write_files(latents_only.folder, dict.fromkeys([table, "table.csv"], rows.encode()))
    latents_only.run(source="images", columns={"caption": "words"}, **settings)
    assert (export(latents_only, "before").path / "2_cat/wide.txt").read_text() == "a pet\n"
    write_files(latents_only.folder, {table: rows.replace("a pet", "an animal").encode()})
    with pytest.raises(la.SourceError, match=r"^the caption of 10_sks dog/wide\.jpg has changed"):
        export(latents_only)


def test_xargs_gets_an_awkward_path_as_it_is(sdxl, tmp_path):
    out = tmp_path / "Bob's \u72ac\u3000photos"
    flags = invoke("export", sdxl.store, "--format", "kohya", "--out", out).stdout_bytes
    passed = subprocess.check_output(["xargs", "printf", r"%s\n"], input=flags)
    assert passed.splitlines()[:2] == [b"--train_data_dir", bytes(out)]


def test_two_images_with_one_stem_are_refused(latents_only):
    write_files(latents_only.source, {"2_cat/a.jpg": jpeg(0), "2_cat/a.png": jpeg(1)})
    latents_only.run()
    with pytest.raises(la.ExportError, match=r"would both become 2_cat/a\.txt"):
        export(latents_only)


def test_controls_are_said_to_be_dropped_and_their_folder_is_not_written_to(latents_only, caplog):
    shutil.copytree(latents_only.source, latents_only.folder / "controls")
    latents_only.run(controls="controls")
    assert export(latents_only).dropped == ["controls/control"]
    assert "kohya has no place for controls/control" in caplog.text
    with pytest.raises(la.RecipeError, match="lies in"):
        export(latents_only, "controls/out")


def test_the_lines_of_a_refusal_make_the_store_fit(tmp_path, vae_folder, clips_folder):
    text = [
        {"name": "first", "model": str(clips_folder)},
        {"name": "second", "model": str(clips_folder), "subfolder": "text_encoder_2", "layer": -2},
    ]
    image = {"size": 64, "step": 16, "max_aspect": 2, "flip": True}
    project = fine_tuning_project(
        tmp_path, vae_folder, preset="sdxl-buckets", image=image, text=text
    )
    project.run()
    lines = lines_that_would_fit(project, "kohya")
    assert list(lines) == ["text", "image"]
    project.run(**lines)
    assert "--flip_aug" in export(project).flags
    text = arrays(tmp_path / f"out/{STEMS[0]}_te_outputs.npz")
    assert [values.shape for values in text.values()] == [(77, 8), (77, 16), (24,)]


def test_a_vae_of_another_model_is_refused(qwen):
    lines = lines_that_would_fit(qwen, "kohya")
    assert lines["vae"]["model"] == "black-forest-labs/FLUX.1-dev"
    assert [entry["name"] for entry in lines["text"]] == ["qwen", "clip", "t5"]


def test_a_presets_key_that_a_refusal_unsets_stays_unset(latents_only):
    latents_only.run()
    latents_only.run(**lines_that_would_fit(latents_only, "repa"))
    report = la.export(latents_only.store, "repa", latents_only.folder / "out", progress=False)
    assert report.samples == 3
