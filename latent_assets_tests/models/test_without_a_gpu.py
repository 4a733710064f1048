"""Checks that a GPU's code would work there: the devices of its tensors, and its kernels."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only

from latent_assets.models import FEATURE_MODELS, TextEncoder
from latent_assets.models.device import CudaDevice
from latent_assets.models.fast_paths import substituted
from latent_assets.models.precisions import LoadedModel, Trial
from latent_assets.models.rescaling import Peaks, Rescaled
from latent_assets.models.storing import summarize, to_stored
from latent_assets.recipe import TextSettings
from latent_assets_tests import seeded
from latent_assets_tests.datasets import REPOSITORY, call
from latent_assets_tests.models.running import vae
from latent_assets_tests.models.video_vaes import save_video_vae, video_vae

triton = pytest.importorskip("triton")


class AbsentGpu(CudaDevice):
    def __init__(self):
        self.name = "absent"


class Preloaded:
    """Weights are read from their files before tensors become fake."""

    def __init__(self, model):
        self.description, network = model.description, model.load()
        self.load = lambda: network


@pytest.fixture
def fake_cuda():
    """In this mode, tensors have shapes, types and devices, but no values."""
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    yield FakeTensorMode(allow_non_fake_inputs=True)
    torch.__future__.set_overwrite_module_params_on_conversion(False)


def pixels(size):
    return torch.empty(2, size, size, 3, device="cuda").permute(0, 3, 1, 2)


def in_precision(model, inputs, precision):
    return Trial(model, inputs).build(precision)


@pytest.fixture(params=["full", "neighborhood", "none", "features", "text", "audio"])
def model_and_inputs(request, vae_folder, oobleck_folder, tmp_path):
    if request.param == "features":
        return FEATURE_MODELS["dinov2-vit-s"](None, 256), lambda: pixels(256)
    if request.param == "text":
        model = TextEncoder(TextSettings(**seeded.save_clip(tmp_path)))
        return model, lambda: torch.zeros(2, 9, dtype=torch.int64, device="cuda")
    if request.param == "audio":
        return vae(oobleck_folder, None), lambda: torch.empty(1, 2, 8192, device="cuda")
    return vae(vae_folder, attention=request.param), lambda: pixels(32)


def test_every_tensor_of_a_batch_is_on_the_gpu(model_and_inputs, fake_cuda):
    preloaded, make_inputs = Preloaded(model_and_inputs[0]), model_and_inputs[1]
    with fake_cuda:
        model, inputs = LoadedModel(preloaded, AbsentGpu()), make_inputs()
        (computed,) = model.compute(in_precision(model, inputs, "float16"), inputs)
        for storage in ("float16", "int8"):
            stored, values = to_stored(computed, storage)
            _, *summary = summarize(values, model.description)
            assert all(tensor.is_cuda for tensor in (stored, *summary))


@pytest.mark.parametrize("name", ["Wan 2.2 5B", "HunyuanVideo", "LTX-Video", "CogVideoX"])
def test_every_tensor_of_a_clip_is_on_the_gpu(name, fake_cuda, tmp_path):
    save_video_vae(tmp_path, name)
    preloaded = Preloaded(video_vae(tmp_path, {"frames": 9}))
    with fake_cuda:
        model = LoadedModel(preloaded, AbsentGpu())
        clips = torch.empty(2, 9, 32, 32, 3, device="cuda").movedim(-1, 1)
        mode = in_precision(model, clips, "float16")
        faster = substituted(mode.body, model.network.gpu_substitutes)
        (computed,) = model.compute(mode._replace(body=faster or mode.body), clips)
        _, *summary = summarize(computed, model.description)
    assert (faster is not None) == name.startswith("Wan")
    assert (computed.shape[1:], computed.dtype) == (model.description.shape, torch.float16)
    assert all(tensor.is_cuda for tensor in (computed, *summary))


def test_a_tensor_left_on_the_cpu_is_noticed(fake_cuda):
    preloaded = Preloaded(FEATURE_MODELS["dinov2-vit-s"](None, 256))
    prepare = preloaded.load().prepare
    vars(prepare)["mean"] = prepare._buffers.pop("mean")
    with fake_cuda:
        model = LoadedModel(preloaded, AbsentGpu())
        with pytest.raises(RuntimeError, match=r"different devices|same device"):
            model.compute(model.exact(), pixels(256))


class CompiledOnly:
    """This stands in for a kernel. It has Triton compile what a launch would, and runs nothing."""

    def __init__(self, kernel):
        self.kernel, self.binaries = (
            triton.jit(kernel.fn, do_not_specialize=kernel.do_not_specialize),
            [],
        )

    def __getitem__(self, grid):
        def as_pointer(tensor):
            assert tensor.is_cuda
            return triton.MockTensor(tensor.dtype)

        def launch(*arguments, **options):
            arguments = tree_map_only(torch.Tensor, as_pointer, arguments)
            self.binaries.append(self.kernel.warmup(*arguments, grid=grid, **options))

        return launch


def test_the_fused_encoder_launches_kernels_that_compile_for_an_h100(
    vae_folder, fake_cuda, monkeypatch, tmp_path
):
    from triton.backends.compiler import GPUTarget

    from latent_assets.models.gpu import kernels

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    h100 = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", h100)
    public = {
        name: CompiledOnly(kernel)
        for name, kernel in vars(kernels).items()
        if isinstance(kernel, triton.JITFunction) and not name.startswith("_")
    }
    for name, kernel in public.items():
        monkeypatch.setattr(kernels, name, kernel)
    preloaded = Preloaded(vae(vae_folder))
    body = preloaded.load().body
    for name, output_type in preloaded.load().rescalable.items():
        body.set_submodule(name, Rescaled.of(body.get_submodule(name), Peaks(1, 1e5), output_type))
    with fake_cuda:
        model = LoadedModel(preloaded, AbsentGpu())
        form = model.exact()
        fused = substituted(form.body, model.network.gpu_substitutes)
        assert model.compute(form._replace(body=fused), pixels(32))[0].shape == (2, 8, 4, 4)
    for kernel in public.values():
        assert kernel.binaries
        assert all("sm_90" in binary.asm["ptx"] for binary in kernel.binaries)


def test_the_kernels_give_the_right_values_under_tritons_interpreter():
    cases = "latent_assets_tests/models/kernel_cases.py"
    run = call(sys.executable, "-m", "pytest", "-q", cases, cwd=REPOSITORY, TRITON_INTERPRET=1)
    assert run.returncode == 0, run.stdout
