"""The export `lightningdit` has the shards and the statistics that LightningDiT reads."""

import numpy as np
import pytest
import scipy.stats
import torch
from safetensors.numpy import load_file

import latent_assets as la
from latent_assets.formats.values import quick_draws
from latent_assets.formats.writers import lightningdit
from latent_assets_tests.formats.fine_tuning import (
    assert_is_standard_normal,
    lines_that_would_fit,
    noise_in,
)
from latent_assets_tests.seeded import latent_diffusion_vae


def test_the_preset_loads_va_vaes_checkpoint_and_gives_the_trainers_files(project, monkeypatch):
    # The published file is a Lightning checkpoint, which also has the models of its losses.
    others = {"loss.logvar": torch.zeros(()), "linear_proj.weight": torch.zeros(8, 32, 1, 1)}
    checkpoint = {"epoch": 1, "state_dict": latent_diffusion_vae([32] * 5, channels=32) | others}
    torch.save(checkpoint, project.folder / "vavae-imagenet256-f16d32-dinov2.pt")
    project.run(preset="vavae-256", vae=None)
    monkeypatch.setattr(lightningdit, "ROWS_PER_FILE", 4)
    out = la.export(project.store, "lightningdit", project.folder / "out", progress=False).path

    paths = sorted(out.glob("*.safetensors"))
    assert [p.name for p in paths] == [f"latents_rank00_shard00{n}.safetensors" for n in range(3)]
    shards = [load_file(path) for path in paths]
    found = {name: np.concatenate([shard[name] for shard in shards]) for name in shards[0]}
    np.testing.assert_array_equal(found.pop("labels"), np.int64([0] * 6 + [1] * 4), strict=True)
    assert {name: (z.dtype, z.shape) for name, z in found.items()} == dict.fromkeys(
        ["latents", "latents_flip"], (np.float32, (10, 32, 2, 2))
    )
    moments = np.concatenate([project.open().read(c, range(10)) for c in project.open().columns])
    draws = np.concatenate([found["latents"], found["latents_flip"]])
    assert_is_standard_normal(*map(noise_in, draws, moments))

    stats = torch.load(out / "latents_stats.pt", weights_only=True)
    mean, log_variance = torch.from_numpy(moments).chunk(2, 1)
    over = {"dim": (0, 2, 3), "keepdim": True}
    variance = mean.var(correction=0, **over) + log_variance.exp().mean(**over)
    torch.testing.assert_close(stats, {"mean": mean.mean(**over), "std": variance.sqrt()})


def test_a_store_without_a_vae_is_told_to_name_va_vae(project, clips_folder):
    checkpoint = {"state_dict": latent_diffusion_vae([32] * 5, channels=32)}
    torch.save(checkpoint, project.folder / "vavae-imagenet256-f16d32-dinov2.pt")
    project.settings |= {"text": [{"name": "clip", "model": str(clips_folder)}], "limit": 2}
    project.run(vae="none")
    project.run(**lines_that_would_fit(project, "lightningdit"))
    report = la.export(project.store, "lightningdit", project.folder / "out", progress=False)
    path, samples, left_out = report  # A program for the first release may unpack the report.
    assert (samples, left_out, report.dropped) == (2, 0, ["text/clip"])
    assert (path / "latents_stats.pt").exists()


def test_over_a_thousand_files_still_sort_in_order():
    names = lightningdit.file_names(1001)
    assert (names == sorted(names), len(set(names))) == (True, 1001)


@pytest.mark.parametrize("view", [None, "wide"])
def test_the_lines_of_a_refusal_make_the_store_fit(project, view):
    buckets = {"size": 32, "step": 16}
    views = {"wide": {"size": 48}, "square": {"crop": "adm"}}
    project.settings |= {"preset": "sdxl-buckets", "image": buckets, "views": views, "limit": 2}
    project.run()
    project.run(**lines_that_would_fit(project, "lightningdit", view=view))
    out = la.export(project.store, "lightningdit", project.folder / "out", view=view).path
    latents = load_file(out / "latents_rank00_shard000.safetensors")["latents_flip"]
    assert latents.shape[-2:] == ((6, 6) if view else (4, 4))
    assert sorted(project.open().views) == ["square", "wide"]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_quick_noise_is_normal(dtype):
    moments = np.stack([np.full(100_001, 3), np.full(100_001, -2)]).astype(dtype)
    noise = noise_in(quick_draws(moments[None], np.random.default_rng(0))[0], moments)[0]
    assert scipy.stats.kstest(noise, "norm").pvalue > 0.01
    assert abs(np.corrcoef(noise[:50_000] ** 2, noise[50_001:] ** 2)[0, 1]) < 0.02
