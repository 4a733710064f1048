"""Each class, from files to a training item, against what its own pipeline makes of the crop."""

import json
import math
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from latent_assets import LatentDataset
from latent_assets.errors import ModelError
from latent_assets.models import declared_vae, find_vae
from latent_assets.models.vaes.registry import IMAGE_VAES
from latent_assets.recipe import VaeSettings
from latent_assets.store import NORMALIZATIONS
from latent_assets_tests import reference, seeded
from latent_assets_tests.cli.calling import as_json
from latent_assets_tests.models import running

KL = {
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "block_out_channels": [8, 8, 16, 16],
    "norm_num_groups": 4,
    "layers_per_block": 1,
}
FLUX_1 = KL | {"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False}
VIDEO = {"base_dim": 8, "num_res_blocks": 1}
WAN_2_2 = {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12}
SANA = {
    "attention_head_dim": 4,
    "scaling_factor": 0.41407,
    "encoder_block_types": ["ResBlock"] * 3 + ["EfficientViTBlock"] * 3,
    "decoder_block_types": ["ResBlock"] * 3 + ["EfficientViTBlock"] * 3,
    **{f"{half}_block_out_channels": [8, 8, 16, 16, 32, 32] for half in ("encoder", "decoder")},
    **{f"{half}_layers_per_block": [1] * 6 for half in ("encoder", "decoder")},
}
# They leave the latents as they are, so that a pipeline gives what it would add noise to.
NO_NOISE = SimpleNamespace(
    scale_noise=lambda latents, *_: latents, config=SimpleNamespace(sigma_data=1)
)
PLAIN = {"dtype": torch.float32, "device": "cpu", "generator": None}


def pipeline(vae, **more):
    return SimpleNamespace(vae=vae, scheduler=NO_NOISE, **more)


def sd3(vae, pixels):
    prepare = diffusers.StableDiffusion3Img2ImgPipeline.prepare_latents
    return prepare(pipeline(vae), pixels, None, 1, 1, **PLAIN)


def flux_1(vae, pixels):
    return diffusers.FluxImg2ImgPipeline._encode_vae_image(pipeline(vae), pixels, None)


def flux_2(vae, pixels):
    kind = diffusers.Flux2Pipeline
    return kind._encode_vae_image(
        pipeline(vae, _patchify_latents=kind._patchify_latents), pixels, None
    )


def qwen_image(vae, pixels):
    encode = diffusers.QwenImageImg2ImgPipeline._encode_vae_image
    return encode(pipeline(vae), pixels[:, :, None], None).squeeze(2)


def wan(vae, pixels):
    own = pipeline(vae, vae_scale_factor_temporal=4, vae_scale_factor_spatial=8)
    return diffusers.WanVideoToVideoPipeline.prepare_latents(
        own, pixels[:, :, None], **PLAIN
    ).squeeze(2)


def sana(vae, pixels):
    prepare = diffusers.SanaSprintImg2ImgPipeline.prepare_latents
    return prepare(
        pipeline(vae, vae_scale_factor=32), pixels, torch.zeros(1), 1, 32, 64, 64, **PLAIN
    )


MODELS = {
    "SD3": ("AutoencoderKL", FLUX_1 | {"scaling_factor": 1.5305, "shift_factor": 0.0609}, sd3),
    "FLUX.1": (
        "AutoencoderKL",
        FLUX_1 | {"scaling_factor": 0.3611, "shift_factor": 0.1159},
        flux_1,
    ),
    "FLUX.2": ("AutoencoderKLFlux2", KL, flux_2),
    "Qwen-Image": ("AutoencoderKLQwenImage", VIDEO, qwen_image),
    "Wan 2.1": ("AutoencoderKLWan", VIDEO, wan),
    "Wan 2.2": ("AutoencoderKLWan", VIDEO | WAN_2_2, wan),
    "DC-AE": ("AutoencoderDC", SANA, sana),
}


def saved(folder, name, dtype=torch.float32):
    torch.manual_seed(0)
    kind, config, _ = MODELS[name]
    vae = getattr(diffusers, kind)(**config).eval().requires_grad_(False)
    if hasattr(vae, "bn"):
        vae.bn.running_mean.normal_()
        vae.bn.running_var.uniform_(1e-3, 2)
    torch.nn.Module.to(vae, dtype).save_pretrained(folder / "vae")
    if name == "Wan 2.2":  # as it is published
        path = folder / "vae/config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"clip_output": False}))
    return torch.nn.Module.float(vae)


def test_every_class_is_tested():
    assert {kind for kind, *_ in MODELS.values()} == set(IMAGE_VAES)


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, torch.float32) for name in MODELS), ("FLUX.2", torch.bfloat16)]
)
def test_an_item_is_what_the_pipeline_feeds_its_denoiser(project, monkeypatch, name, dtype):
    vae = saved(project.folder, name, dtype)
    project.run(source="images/dog", image={"size": 64}, vae={"model": "vae"})
    posterior = diffusers.models.autoencoders.vae.DiagonalGaussianDistribution
    monkeypatch.setattr(posterior, "sample", lambda self, generator=None: self.mean)
    dataset = LatentDataset(project.store, latents="mean")
    item = dataset[1]
    crop = torch.tensor(reference.adm_crop(project.files[f"dog/{item['key']}"], 64))
    pixels = crop.permute(2, 0, 1)[None] / 127.5 - 1
    expected = MODELS[name][2](vae, pixels)[0]
    torch.testing.assert_close(item["latents"], expected, atol=1e-4, rtol=1e-4)

    # The same holds for exports, and the way back leads to the decoder.
    latents = dataset.denormalize(item["latents"])
    np.testing.assert_allclose(
        NORMALIZATIONS["model"](dataset.store).apply(latents.numpy()), expected, atol=1e-4
    )
    fed = latents[None, :, None] if "Wan" in name or "Qwen" in name else latents[None]
    decoded = vae.decode(fed).sample.reshape(pixels.shape).clamp(-1, 1)
    psnr = as_json("preview", project.store, "--out", project.folder / "p.png")["psnr"][item["key"]]
    assert psnr == pytest.approx(
        -10 * math.log10(((decoded - pixels) / 2).square().mean()), abs=0.01
    )


@pytest.mark.parametrize("name", ["DC-AE", "FLUX.2"])
def test_only_a_posterior_gets_noise(project, name):
    saved(project.folder, name)
    project.run(image={"size": 64}, vae={"model": "vae"})
    sample, mean = (
        LatentDataset(project.store, latents=kind)[0]["latents"] for kind in ("sample", "mean")
    )
    assert sample.shape == mean.shape
    assert torch.equal(sample, mean) == (name == "DC-AE")


def as_its_authors_save_it(tensors, path):
    moved = {"quant_conv": "encoder.", "post_quant_conv": "decoder."}
    save_file({moved.get(name.split(".")[0], "") + name: t for name, t in tensors.items()}, path)


def in_a_whole_model(tensors, path):
    torch.save({"state_dict": {f"vae.{name}": t for name, t in tensors.items()}}, path)


@pytest.fixture(scope="module")
def lone_flux_2():
    torch.manual_seed(0)
    vae = diffusers.AutoencoderKLFlux2(block_out_channels=[32] * 4, layers_per_block=1)
    vae.bn.running_mean.normal_()
    vae.bn.running_var.uniform_(1e-3, 2)
    return vae.eval().requires_grad_(False)


@pytest.mark.parametrize("save", [save_file, as_its_authors_save_it, in_a_whole_model])
def test_a_lone_flux_2_file_keeps_its_batch_norm(project, lone_flux_2, save):
    save(lone_flux_2.state_dict(), project.folder / "ae.ckpt")
    project.run(source="images/dog", vae={"model": "./ae.ckpt"})
    dataset = LatentDataset(project.store, latents="mean")
    crop = torch.tensor(reference.adm_crop(project.files[f"dog/{dataset[0]['key']}"], 32))
    expected = flux_2(lone_flux_2, crop.permute(2, 0, 1)[None] / 127.5 - 1)
    torch.testing.assert_close(dataset[0]["latents"], expected[0], atol=1e-4, rtol=1e-4)
    latents = dataset.denormalize(dataset[0]["latents"])
    decoded = running.vae(project.folder / "ae.ckpt").load_decoder()(latents.numpy())
    np.testing.assert_allclose(
        decoded * 2 - 1, lone_flux_2.decode(latents[None]).sample[0], atol=1e-4
    )


def test_a_recipes_scale_replaces_a_lone_files_batch_norm(project, lone_flux_2, caplog):
    save_file(lone_flux_2.state_dict(), project.folder / "ae.ckpt")
    project.run(source="images/dog", vae={"model": "./ae.ckpt", "scaling_factor": 2})
    assert "is not used, because vae.scaling_factor is set" in caplog.text
    assert LatentDataset(project.store)[0]["latents"].shape == (32, 4, 4)
    assert project.run(source="images/dog", vae={"model": "./ae.ckpt"}) == (0, 0)
    assert LatentDataset(project.store)[0]["latents"].shape == (128, 2, 2)


def test_a_lone_flux_2_file_still_serves_where_its_latents_cannot_be_folded(
    project, lone_flux_2, caplog
):
    save_file(lone_flux_2.state_dict(), path := project.folder / "ae.ckpt")
    settings = VaeSettings(model=str(path))
    buckets = project.prepared(
        vae={"model": str(path)}, image={"size": 32, "crop": "bucket", "step": 8}
    )
    for conventions in (
        find_vae(settings, 24).description.conventions,
        buckets.producers[0].column.conventions,
        declared_vae(settings, is_audio=False),
    ):
        assert (conventions["scaling_factor"], conventions.get("fold")) == (None, None)
    assert caplog.text.count("are not all multiples of 16") == 2
    assert "because the latents are imported" in caplog.text


def test_a_lone_file_has_the_groups_that_its_metadata_states(tmp_path):
    torch.manual_seed(0)
    vae = diffusers.AutoencoderKL(block_out_channels=[32], norm_num_groups=8, act_fn="mish")
    save_file(vae.state_dict(), tmp_path / "a.ckpt", {"config": vae.to_json_string()})
    crops = running.crops(16)
    expected = vae.encode(torch.tensor(np.stack(crops)).permute(0, 3, 1, 2) / 127.5 - 1)
    found = running.run_model(running.vae(tmp_path / "a.ckpt"), crops).values
    assert reference.worst_error(found, expected.latent_dist.parameters.detach().numpy()) < 1e-4


def test_a_deeply_nested_config_is_refused(project):
    (seeded.save_vae(project.folder / "vae") / "config.json").write_text("[" * 100_000)
    with pytest.raises(ModelError, match=r"config\.json is not a JSON object"):
        project.prepared(vae={"model": "./vae"})


def test_another_class_is_refused_with_those_that_work(project):
    config = seeded.save_vae(project.folder / "vae") / "config.json"
    config.write_text(json.dumps({"_class_name": "AutoencoderTiny"}))
    with pytest.raises(
        ModelError, match=r"AutoencoderTiny\. Those .* AutoencoderKLWan, AutoencoderDC"
    ):
        project.prepared(vae={"model": "vae"})
