"""`Codec` against the rows of real stores, and against diffusers' own decoding."""

import io
import pickle
import random
import shutil
import sys

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL, AutoencoderOobleck
from PIL import ExifTags, Image

from latent_assets import LatentDataset
from latent_assets.codec import Codec
from latent_assets.errors import ModelError, UnreadableError
from latent_assets_tests import reference, seeded, sounds
from latent_assets_tests.datasets import Project, call, encoded, npy, picture, write_files
from latent_assets_tests.models.test_autoencoders import saved
from latent_assets_tests.models.test_hub import MODEL, files, hub  # noqa: F401
from latent_assets_tests.test_factories import CODES, MINE, own_cache, write_model  # noqa: F401


@pytest.fixture(scope="module")
def plain(tmp_path_factory, vae_folder):
    """This project has been run, and its source is gone."""
    project = Project(tmp_path_factory.mktemp("plain"), vae_folder)
    project.run(image={"size": 32, "flip": True}, storage="float16")
    shutil.rmtree(project.source)
    return project


def awkward_files():
    exif, clear = Image.Exif(), picture(2).convert("RGBA")
    exif[ExifTags.Base.Orientation] = 6
    clear.putalpha(Image.linear_gradient("L").resize(clear.size))
    return {
        "turned.jpg": encoded(picture(1).resize((403, 301)), exif=exif),
        "clear.png": encoded(clear, "PNG"),
        "grey.webp": encoded(picture(3).convert("L"), "WEBP"),
    }


def assert_shows(images, pixels):
    """`pixels` are a diffusers decoder's output, in [-1, 1]."""
    expected = ((pixels.detach() / 2 + 0.5).clamp(0, 1) * 255).permute(0, 2, 3, 1)
    assert {image.mode for image in images} == {"RGB"}
    np.testing.assert_allclose(np.stack(images), expected, atol=0.55)


@pytest.mark.parametrize(
    "image",
    [
        *({"crop": crop} for crop in ("adm", "bilinear", "bicubic", "fast")),
        {"crop": "bucket", "step": 8},
        {"decode": "plain"},
    ],
    ids=str,
)
def test_a_file_gives_its_row_however_it_is_passed(project, image):
    write_files(project.folder / "awkward", awkward_files())
    project.run(source="awkward", image={"size": 32, **image})
    codec = Codec(project.store)
    for key, row in project.by_key().items():
        path = project.folder / "awkward" / key
        with Image.open(path) as unloaded, Image.open(path) as loaded:
            before = loaded.tobytes(), loaded.size, dict(loaded.info)
            samples = [path, str(path), path.read_bytes(), unloaded]
            if (image.get("crop"), key) != ("fast", "turned.jpg"):
                samples.append(loaded)
            np.testing.assert_allclose(codec.encode(samples), [row] * len(samples), atol=1e-5)
            assert (loaded.tobytes(), loaded.size, loaded.info) == before
            assert (unloaded.tobytes(), unloaded.size, unloaded.info) == before


def test_moments_are_diffusers_in_the_stored_type_and_may_be_mirrored(plain, vae_folder):
    codec, data = Codec(plain.open()), list(plain.files.values())
    crops = [reference.adm_crop(each, 32) for each in data]
    for mirrored, views in ((False, crops), (True, [crop[:, ::-1] for crop in crops])):
        moments = codec.encode(iter(data), mirrored=mirrored)
        assert moments.dtype == np.float16
        assert reference.worst_error(moments, reference.moments(vae_folder, views)) < 1e-3


def test_the_chosen_frame_of_an_animation_is_encoded(plain):
    first, second = Image.new("RGB", (40, 40), "red"), Image.new("RGB", (40, 40), "blue")
    animation = Image.open(io.BytesIO(encoded(first, "GIF", save_all=True, append_images=[second])))
    animation.seek(1)
    found, expected = Codec(plain.store).encode([animation, second])
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_images_of_different_buckets_are_refused_with_the_fix(project):
    project.run(image={"size": 32, "crop": "bucket", "step": 8})
    with pytest.raises(ValueError, match=r"\(24, 40, 3\), \(40, 24, 3\).*each by itself"):
        Codec(project.store).encode([Image.new("RGB", (100, 60)), Image.new("RGB", (60, 100))])


@pytest.mark.parametrize(
    ("samples", "error", "message"),
    [
        ("a.jpg", TypeError, r"encode\(\[sample\]\)"),
        ([], ValueError, "no samples"),
        ([np.zeros((32, 32, 3))], TypeError, "sample 0 is of the type ndarray"),
        ([picture(0), b"<html>"], UnreadableError, "sample 1 cannot be encoded: an HTML page"),
        ([Image.new("RGB", (0, 4))], UnreadableError, "no pixels"),
    ],
)
def test_bad_samples_are_named(plain, samples, error, message):
    with pytest.raises(error, match=message):
        Codec(plain.store).encode(samples)


@pytest.fixture(scope="module", params=["SD3", "FLUX.2", "Qwen-Image", "Wan 2.2", "DC-AE"])
def codec_and_reconstructions(request, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("decoding"), "vae")
    vae = saved(project.folder, request.param)
    project.run(source="images/dog", image={"size": 64})
    means = torch.tensor(project.open().read("moments", [0, 1])).chunk(2, 1)[0]
    if request.param in ("Qwen-Image", "Wan 2.2"):
        return Codec(project.store), vae.decode(means[:, :, None]).sample[:, :, 0]
    return Codec(project.store), vae.decode(means).sample


@pytest.mark.parametrize(
    "scaling",
    [{"normalize": name} for name in ("model", "channel", "none")]
    + [{"normalize": "channel", "target_std": 0.5}],
    ids=str,
)
def test_decoding_undoes_the_datasets_scaling(codec_and_reconstructions, scaling):
    codec, expected = codec_and_reconstructions
    dataset = LatentDataset(codec.store.path, latents="mean", **scaling)
    latents = torch.stack([torch.as_tensor(dataset[row]["latents"]) for row in (0, 1)])
    assert_shows(codec.decode(latents, **scaling), expected)


def test_a_trainers_tensors_and_state_are_taken_as_they_are(plain, vae_folder):
    latents = torch.randn(3, 4, 4, 6).bfloat16().requires_grad_()
    vae = AutoencoderKL.from_pretrained(vae_folder)
    expected = vae.decode(latents.float() / vae.config.scaling_factor).sample
    moments = Codec(plain.store).encode([picture(0)])

    def state():
        generators = random.getstate(), np.random.get_state()[1:3], torch.get_rng_state().tolist()
        return pickle.dumps(generators), torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")

    codec = Codec(plain.store, device=torch.device("cpu"))
    with torch.autocast("cpu"):
        before = state()
        assert_shows(codec.decode(latents), expected)
        assert np.array_equal(codec.encode([picture(0)]), moments)
        assert state() == before
    copied = pickle.loads(pickle.dumps(codec))
    assert_shows(copied.decode(latents.detach().double().numpy()[::-1]), expected.flip(0))
    assert codec.decode(latents[:0]) == []


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((2, 8, 4, 4), {}, r"\(N, 4, height, width\)\. For moments.*\[:, :4\]"),
        ((4, 4, 4), {}, "add the batch axis"),
        ((2, 5, 4, 4), {}, r"shape \(2, 5, 4, 4\)"),
        ((2, 4, 4, 4), {"normalize": "unit"}, "normalize is 'unit'"),
        ((2, 4, 4, 4), {"target_std": 0.5}, "needs normalize='channel'"),
    ],
)
def test_wrong_latents_are_explained(plain, shape, options, message):
    with pytest.raises(ValueError, match=message):
        Codec(plain.store).decode(torch.zeros(shape), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:1"}, "cuda:1, but torch sees 0 GPUs"),
        ({"device": 0}, "cuda:0, but torch sees 0 GPUs"),
        ({"vae": "./nowhere"}, "nowhere does not exist"),
    ],
)
def test_a_gpu_or_a_folder_that_is_not_there_is_named(plain, options, message):
    with pytest.raises(ModelError, match=message):
        Codec(plain.store, **options).encode([picture(0)])


def test_moved_weights_are_named_and_others_are_refused(project, vae_folder):
    folder = shutil.copytree(vae_folder, project.folder / "pipeline/vae")
    project.run(vae={"model": "pipeline", "subfolder": "vae"})
    moved, data = folder.rename(project.folder / "moved"), project.files["cat/0.jpg"]
    with pytest.raises(ModelError, match=r"Codec\(store, vae="):
        Codec(project.store).encode([data])
    found = Codec(project.store, vae=moved).encode([data])[0]
    np.testing.assert_allclose(found, project.by_key()["cat/0.jpg"], atol=1e-5)
    seeded.edit_weights(moved, lambda tensors: tensors["decoder.conv_in.bias"].add_(1))
    with pytest.raises(ModelError, match="have changed"):
        Codec(project.store, vae=moved).decode(found[None, :4])


def test_the_hubs_commit_is_pinned(project, hub, tmp_path, caplog):  # noqa: F811
    project.run(vae={"model": MODEL, "subfolder": "vae"})
    (cache,) = (tmp_path / "cache").glob("models--*")
    seeded.save_vae(cache / "snapshots" / ("1" * 40) / "vae", widths=(8, 8, 8, 8))
    (cache / "refs/main").write_text("1" * 40)
    found = Codec(project.store).encode([project.files["cat/0.jpg"]])[0]
    np.testing.assert_allclose(found, project.by_key()["cat/0.jpg"], atol=1e-5)
    assert "differs" not in caplog.text


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_audio_is_encoded_from_files_or_waveforms_and_decoded_to_them(project, oobleck_folder):
    data = sounds.sound_file(sounds.noise(9000))
    write_files(project.folder / "sounds", {"a.wav": data})
    project.run(source="sounds", image=None, audio={}, vae={"model": str(oobleck_folder)})
    codec, waveform = Codec(project.store), reference.waveform(data)
    moments = codec.encode([data, waveform])
    np.testing.assert_allclose(moments, [project.by_key()["a.wav"]] * 2, atol=1e-4)
    vae = AutoencoderOobleck.from_pretrained(oobleck_folder).requires_grad_(False)
    expected = vae.decode(torch.tensor(moments[:, :4])).sample
    np.testing.assert_allclose(codec.decode(moments[:, :4]), expected, atol=1e-5)
    with pytest.raises(ValueError, match=r"floats \(channels, time\) at 44100 Hz"):
        codec.encode([waveform.T])
    with pytest.raises(ValueError, match="holds audio"):
        codec.encode([data], mirrored=True)


def test_an_imported_store_uses_the_declared_vae(project, vae_folder):
    data = project.files["cat/0.jpg"]
    moments = reference.moments(vae_folder, [reference.adm_crop(data, 32)])
    write_files(project.folder / "cache", {"a.npy": npy(np.ones((8, 4, 4), np.float32))})
    project.run(source="cache", cache_format="edm2")
    codec = Codec(project.store)
    np.testing.assert_allclose(codec.encode([data]), moments, atol=1e-4)
    expected = AutoencoderKL.from_pretrained(vae_folder).decode(torch.tensor(moments[:, :4])).sample
    assert_shows(codec.decode(moments[:, :4], "none"), expected)


def test_a_factorys_codes_survive_a_move_of_its_project(project, caplog):
    decode = "def decode(self, z):\n  return z.sub_(70000)[:, None].expand(-1, 3, -1, -1) / 2e3"
    write_model(project.folder / "code", CODES, members=decode)
    project.run(vae=MINE | {"folder": "code"})
    moved = (project.folder / "code").rename(project.folder / "moved")
    codec = Codec(project.store, vae=moved)
    codes = codec.encode([project.files[key] for key in codec.store.keys])
    assert codes.dtype == np.int32
    assert np.array_equal(codes, codec.store.read("moments", range(10)))
    batch = torch.tensor(codes).long()
    assert_shows(
        codec.decode(batch), (torch.tensor(codes) - 70000)[:, None].repeat(1, 3, 1, 1) / 2e3
    )
    assert np.array_equal(batch, codes)
    with pytest.raises(ValueError, match="are integers"):
        codec.decode(batch.float())
    assert "WARNING" not in caplog.text
    write_model(moved, f"{CODES} + 1")
    Codec(project.store, vae=moved).encode([picture(0)])
    assert "differs in its source" in caplog.text


def test_making_a_codec_loads_nothing(plain, vae_folder):
    script = f"""import sys
from latent_assets.codec import Codec
print(Codec({str(plain.store)!r}))
assert not sys.modules.keys() & {{"torch", "dagster"}}"""
    result = call(sys.executable, "-c", script)
    assert result.stdout == f"<Codec of '{plain.store}': {vae_folder}, 32 px, crop adm>\n"
    assert result.returncode == 0, result.stderr
