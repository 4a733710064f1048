"""The commands in docs/switching.md, with small models and crops in the place of the real ones."""

import re
import shlex

import torch

from latent_assets.recipe import load_recipe
from latent_assets_tests import seeded
from latent_assets_tests.cli.calling import as_json
from latent_assets_tests.datasets import REPOSITORY, jpeg, write_files, write_tar
from latent_assets_tests.recipe.test_presets import SCRIPTS
from latent_assets_tests.sounds import noise, sound_file

PAGE = (REPOSITORY / "docs/switching.md").read_text()


def test_every_command_runs(tmp_path, monkeypatch, vae_folder, oobleck_folder):
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path, {f"imagenet/train/n0{n}/a.JPEG": jpeg(n) for n in range(2)})
    write_files(
        tmp_path, {f"vggsound/train/00{n}/a.wav": sound_file(noise(4096)) for n in range(2)}
    )
    write_tar(tmp_path / "sa1b/sa_000000.tar", {f"./sa_{n}.jpg": jpeg(n) for n in range(2)})
    torch.save({"model": seeded.latent_diffusion_vae()}, "kl16.ckpt")

    commands = [shlex.split(line) for line in re.findall(r"^latent-assets (.*)", PAGE, re.M)]
    assert len(commands) > len(SCRIPTS)
    for command in commands:
        if "stable-audio" in command:
            command += ["--vae-path", oobleck_folder]
        elif command[0] == "run":
            command += ["--resolution", 32, "--num-workers", 0]
            command += [] if "--vae-path" in command else ["--vae-path", vae_folder]
        assert as_json(*command)["samples"] == 2


def test_the_override_for_speed(tmp_path):
    (example,) = re.findall(r"```yaml\n(.*?)```", PAGE, re.S)
    recipe = load_recipe(write_files(tmp_path, {"a.yaml": example.encode()}) / "a.yaml")
    assert (recipe.precision, recipe.storage, len(recipe.features)) == ("auto", "float16", 1)
