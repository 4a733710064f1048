import diffusers
import pytest
import torch

from latent_assets_tests.datasets import Project, jpeg, write_files, write_tar
from latent_assets_tests.formats.fine_tuning import (
    KOHYA_IMAGE,
    fine_tuning_project,
    save_two_clips,
    text_of,
)
from latent_assets_tests.language_models import save_language_model, save_processor
from latent_assets_tests.seeded import edit_weights, save_vae
from latent_assets_tests.sounds import noise, sound_file

MIRRORED = {"size": 32, "flip": True}


@pytest.fixture(scope="package")
def sharp_vae(tmp_path_factory):
    """Its posterior is narrow, so that a sample shows which image it is of."""
    folder = save_vae(tmp_path_factory.mktemp("sharp"))
    return edit_weights(folder, lambda tensors: tensors["quant_conv.bias"][4:].sub_(10))


@pytest.fixture(scope="package")
def images(tmp_path_factory, sharp_vae):
    """Not to be changed: the tests share it."""
    project = Project(tmp_path_factory.mktemp("images"), sharp_vae)
    write_files(project.source, {"cat/2-broken.jpg": b""})
    project.run(image=MIRRORED, features=["dinov2-vit-s", "timm:resnet18.a1_in1k"])
    return project


@pytest.fixture(scope="package")
def archives(tmp_path_factory, sharp_vae):
    project = Project(tmp_path_factory.mktemp("archives"), sharp_vae)
    for name, ids in {"sa_000000.tar": [10, 9, 2], "sa_000001.tar": [2]}.items():
        write_tar(project.folder / "tars" / name, {f"./sa_{n}.jpg": jpeg(n) for n in ids})
    project.run(source="tars", vae={"model": str(sharp_vae), "scaling_factor": 0.13025})
    return project


@pytest.fixture(scope="package")
def sounds(tmp_path_factory, oobleck_folder):
    project = Project(tmp_path_factory.mktemp("sounds"), oobleck_folder)
    lengths = {"000/a.wav": 5000, "000/b.wav": 9000, "083/c.wav": 2048}
    write_files(
        project.folder / "sounds/train", {k: sound_file(noise(n)) for k, n in lengths.items()}
    )
    project.run(preset="stable-audio", source="sounds", split="train", image=None, storage=None)
    return project


OWN_MODELS = """\
import torch

class Pooling(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def forward(self, x):
        z = torch.nn.functional.avg_pool2d(x, 8)
        codes = (z[:, 0] * 50).long() + 50
        return {"latents": z, "codes": codes, "vector": z.mean((2, 3))}[self.kind]

def make(kind):
    return Pooling(kind)
"""


def with_own_models(folder, vae_kind):
    """Run a user's VAE or tokenizer, and a user's encoder that gives one vector for each image."""
    project = Project(folder, "")
    write_files(folder, {"pooling.py": OWN_MODELS.encode()})
    feature = {"name": "mine", "factory": "pooling:make", "args": {"kind": "vector"}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        project.run(
            image=MIRRORED,
            vae={"factory": "pooling:make", "args": {"kind": vae_kind}},
            features=[feature, feature | {"name": "small", "storage": "int8"}],
        )
    return project


@pytest.fixture(scope="package")
def codes(tmp_path_factory):
    return with_own_models(tmp_path_factory.mktemp("codes"), "codes")


@pytest.fixture(scope="package")
def own_latents(tmp_path_factory):
    return with_own_models(tmp_path_factory.mktemp("own"), "latents")


@pytest.fixture(scope="package")
def clips_folder(tmp_path_factory):
    return save_two_clips(tmp_path_factory.mktemp("clips"))


@pytest.fixture(scope="package")
def sdxl(tmp_path_factory, sharp_vae, clips_folder):
    project = fine_tuning_project(
        tmp_path_factory.mktemp("sdxl"),
        sharp_vae,
        preset="kohya-sdxl",
        image=KOHYA_IMAGE | {"flip": True},
        mask="alpha",
        text=text_of("kohya-sdxl", clips_folder),
    )
    project.run()
    return project


@pytest.fixture(scope="package")
def qwen_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    torch.manual_seed(0)
    diffusers.AutoencoderKLQwenImage(base_dim=8, num_res_blocks=1).save_pretrained(folder / "vae")
    save_language_model(folder, "qwen2_5_vl", layers=1)
    save_processor(folder)
    return folder


@pytest.fixture(scope="package")
def qwen(tmp_path_factory, qwen_folder):
    project = fine_tuning_project(
        tmp_path_factory.mktemp("qwen-store"),
        qwen_folder,
        preset="musubi-qwen-image",
        image={"size": 64},
        text=text_of("musubi-qwen-image", qwen_folder),
        storage="float16",
    )
    project.run()
    return project
