"""The export `musubi` has the names, tensors and metadata that musubi-tuner writes."""

import json
import tomllib

import numpy as np
import pytest
import torch
import transformers
from safetensors import safe_open

import latent_assets as la
from latent_assets.formats.values import as_bfloat16
from latent_assets_tests import videos
from latent_assets_tests.datasets import jpeg, write_files
from latent_assets_tests.formats.fine_tuning import (
    fine_tuning_project,
    lines_that_would_fit,
    photos,
    text_of,
)
from latent_assets_tests.language_models import save_language_model
from latent_assets_tests.models.video_vaes import save_video_vae


def export(project, out):
    return la.export(project.store, "musubi", out, progress=False)


def read(path):
    with safe_open(path, "pt") as file:
        return {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118


def datasets(out):
    return tomllib.loads((out / "dataset.toml").read_text("utf-8"))["datasets"]


def normalized_mean(project, column, row):
    """Scale as diffusers' pipelines do, with the numbers in the VAE's own config."""
    with open(f"{project.settings['vae']['model']}/vae/config.json") as file:
        config = json.load(file)
    mean, std = (torch.tensor(config[f"latents_{k}"]).view(-1, 1, 1, 1) for k in ("mean", "std"))
    values = torch.from_numpy(project.open().read(column, [row])[0][:16]).float()
    return ((values.view(16, -1, *values.shape[-2:]) - mean) / std).bfloat16()


def test_qwen_image(qwen, tmp_path):
    report = export(qwen, tmp_path)
    config = str(tmp_path / "dataset.toml")
    assert report.flags == ["--dataset_config", config, "--model_version", "original"]
    assert datasets(tmp_path) == [
        {
            "image_directory": str(tmp_path),
            "cache_directory": str(tmp_path),
            "batch_size": 1,
            "num_repeats": 1,
            "resolution": [64, 64],
            "enable_bucket": True,
            "bucket_no_upscale": False,
        }
    ]
    tensors, metadata = read(tmp_path / "wide_1_0050x0090_qi.safetensors")
    expected = {"latents_1x10x6_bfloat16": normalized_mean(qwen, "moments", 1)}
    torch.testing.assert_close(tensors, expected, atol=0, rtol=2**-7)
    usual = {"architecture": "qwen_image", "format_version": "1.0.1"}
    assert metadata == usual | {"width": "50", "height": "90"}

    # Two images are called `wide`, so each gets a stem of its own, which its text file shares.
    (latents,) = tmp_path.glob("wide-*_0192x0108_qi.safetensors")
    tensors, metadata = read(str(latents).replace("_0192x0108_qi", "_qi_te"))
    embedding = torch.from_numpy(qwen.open().read("text/qwen", [0])[0]).bfloat16()
    torch.testing.assert_close(tensors, {"varlen_vl_embed_bfloat16": embedding}, atol=0, rtol=0)
    assert metadata == usual | {"caption1": "a dog\nthe same dog"}
    assert len(list(tmp_path.glob("*.safetensors"))) == 6


def test_a_path_that_the_trainer_would_misread_is_refused(qwen, tmp_path):
    with pytest.raises(la.ExportError, match="takes the path for a pattern"):
        export(qwen, tmp_path / "run [1]")


def test_a_path_may_have_an_ideographic_space(qwen, tmp_path):
    out = export(qwen, tmp_path / "\u72ac\u3000photos").path
    assert datasets(out)[0]["cache_directory"] == str(out)


def test_an_edit_model_fits_after_the_lines_of_its_refusal(tmp_path, qwen_folder):
    write_files(tmp_path / "before", photos(seed=5))
    write_files(tmp_path / "style", photos(seed=9))
    own = {"fit": "own", "image": {"size": 32}}
    project = fine_tuning_project(
        tmp_path,
        qwen_folder,
        repeats=True,
        mask="alpha",
        captions={"several": "all"},
        image={"size": 64, "crop": "bucket"},
        controls=[{"name": "z", "folder": "before"}, {"name": "a", "folder": "style", **own}],
        text=[{"name": "vl", "model": str(qwen_folder), "style": "qwen-image"}],
    )
    project.run()
    project.run(**lines_that_would_fit(project, "musubi"))
    report = export(project, tmp_path / "out")
    assert (report.flags[-1], report.dropped) == ("edit-2509", ["further captions", "mask"])
    assert {each["cache_directory"]: each["num_repeats"] for each in datasets(report.path)} == {
        str(report.path / "10_images"): 10,
        str(report.path / "2_images"): 2,
    }
    tensors, _ = read(report.path / "10_images/wide_1_0050x0090_qie.safetensors")
    expected = {
        "latents_1x10x6_bfloat16": normalized_mean(project, "moments", 1),
        "latents_control_0_1x10x6_bfloat16": normalized_mean(project, "controls/z", 1),
        "latents_control_1_1x8x2_bfloat16": normalized_mean(project, "controls/a", 1),
    }
    torch.testing.assert_close(tensors, expected, atol=0, rtol=2**-7)


def test_a_store_of_another_model_is_told_the_presets_models(images):
    lines = lines_that_would_fit(images, "musubi")
    assert lines["vae"] == {"model": "Qwen/Qwen-Image"}
    assert lines["text"] == text_of("musubi-qwen-image", "Qwen/Qwen-Image")
    assert lines["image"].items() >= {"crop": "musubi", "size": 32}.items()


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    models = tmp_path_factory.mktemp("wan")
    save_video_vae(models / "vae")
    save_language_model(models, "umt5", layers=1)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "patch_size": 8}
    config = transformers.CLIPVisionConfig(**sizes, num_hidden_layers=2, image_size=16)
    transformers.CLIPVisionModel(config).save_pretrained(models / "image_encoder")
    processor = {"size": {"height": 16, "width": 16}, "do_center_crop": False}
    write_files(
        models, {"image_processor/preprocessor_config.json": json.dumps(processor).encode()}
    )
    project = fine_tuning_project(
        tmp_path_factory.mktemp("clips"),
        models,
        preset="wan",
        source="videos",
        image=None,
        video={"size": 32, "frames": [1, 5], "clips": "consecutive", "first_frame": True},
        features=[{"name": "wan-clip", "weights": str(models)}],
        text=text_of("wan", models),
    )
    files = {"pan.mp4": videos.mp4(seconds=0.7), "pan.txt": b"bars", "still.jpg": jpeg(0)}
    write_files(project.folder / "videos", files)
    project.run()
    return project


def test_wan(wan, tmp_path):
    report, store = export(wan, tmp_path), wan.open()
    assert (report.flags, report.dropped) == (["--dataset_config", f"{tmp_path}/dataset.toml"], [])
    assert sorted(path.name for path in (tmp_path / "1_videos").iterdir()) == [
        "pan_00000-005_0032x0032_wan.safetensors",
        "pan_00005-005_0032x0032_wan.safetensors",
        "pan_wan_te.safetensors",
    ]
    clips, images = datasets(tmp_path)
    assert (clips["video_directory"], clips["target_frames"]) == (f"{tmp_path}/1_videos", [5])
    assert images["image_directory"] == f"{tmp_path}/1_images"

    tensors, metadata = read(tmp_path / "1_videos/pan_00005-005_0032x0032_wan.safetensors")
    is_given = torch.tensor([1, 0]).view(1, 2, 1, 1).expand(4, 2, 4, 4).bfloat16()
    row = store.index("pan.mp4#5")
    expected = {
        "latents_2x4x4_bfloat16": normalized_mean(wan, "moments", row),
        "latents_image_2x4x4_bfloat16": torch.cat(
            [is_given, normalized_mean(wan, "first_frame", row)]
        ),
        "clip_bfloat16": torch.from_numpy(store.read("features/wan-clip", [row])[0]).half(),
    }
    torch.testing.assert_close(tensors, expected, atol=0, rtol=2**-7)
    assert metadata.items() >= {"architecture": "wan", "frame_count": "5", "width": "32"}.items()
    tensors, metadata = read(tmp_path / "1_videos/pan_wan_te.safetensors")
    assert (metadata["caption1"], tensors["varlen_t5_bfloat16"].shape) == ("bars", (4, 16))
    (still,) = (tmp_path / "1_images").glob("still_*x*_wan.safetensors")
    assert {values.shape[1] for values in read(still)[0].values() if values.ndim == 4} == {1}


@pytest.mark.parametrize("format", ["kohya", "lightningdit", "webdataset", "safetensors", "npz"])
def test_other_formats_refuse_video(wan, format, tmp_path):
    with pytest.raises(la.RecipeError, match=r"holds video, .*--format musubi"):
        la.export(wan.store, format, tmp_path)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_bfloat16_is_rounded_as_torch_rounds_it(dtype):
    values = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(dtype)
    values = values[np.isfinite(values)]
    expected = torch.from_numpy(values).bfloat16().view(torch.uint16).numpy()
    np.testing.assert_array_equal(as_bfloat16(values), expected)
