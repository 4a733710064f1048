"""Checks that a GPU's code would work there: the devices of its tensors, and its kernels."""

import sys

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from latent_assets.models import FEATURE_MODELS, TextEncoder, precisions
from latent_assets.models.device import CudaDevice
from latent_assets.models.loaded import Check, LoadedModel
from latent_assets.models.rescaling import Peaks, Rescaled
from latent_assets.models.storing import to_stored
from latent_assets.models.substitution import substituted
from latent_assets.models.summaries import summarize
from latent_assets.recipe import TextSettings
from latent_assets_tests import seeded
from latent_assets_tests.datasets import REPOSITORY, call
from latent_assets_tests.models.running import vae

triton = pytest.importorskip("triton")

TRITON_TYPES = {torch.float32: "*fp32", torch.float16: "*fp16", int: "i32", float: "fp32"}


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


def in_form(model, inputs, precision):
    return precisions._build(precisions.Rung(precision), Check(model, inputs))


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
        computed = model.compute(in_form(model, inputs, "float16"), inputs)
        for storage in ("float16", "int8"):
            stored, values = to_stored(computed, storage)
            _, *summary = summarize(values, model.description)
            assert all(tensor.is_cuda for tensor in (stored, *summary))


def test_a_tensor_left_on_the_cpu_is_noticed(fake_cuda):
    preloaded = Preloaded(FEATURE_MODELS["dinov2-vit-s"](None, 256))
    prepare = preloaded.load().prepare
    vars(prepare)["mean"] = prepare._buffers.pop("mean")
    with fake_cuda:
        model = LoadedModel(preloaded, AbsentGpu())
        with pytest.raises(RuntimeError, match="different devices|same device"):
            model.compute(model.exact(), pixels(256))


class Launches:
    """This stands in for a kernel, and notes the types and constants of each launch."""

    def __init__(self, kernel):
        self.kernel, self.variants = kernel, {}

    def __getitem__(self, grid):
        return self._launch

    def _launch(self, *arguments, num_warps=4, **named):
        values = dict(zip(self.kernel.arg_names, arguments, strict=False)) | named
        assert all(value.is_cuda for value in values.values() if torch.is_tensor(value))
        fixed = {parameter.name for parameter in self.kernel.params if parameter.is_constexpr}
        constants = {n: value for n, value in values.items() if n in fixed or value is None}
        types = {
            name: "constexpr"
            if name in constants
            else TRITON_TYPES[getattr(values[name], "dtype", type(values[name]))]
            for name in self.kernel.arg_names
        }
        source = triton.compiler.ASTSource(self.kernel, types, constants)
        self.variants[tuple(name for name in constants if values[name] is None)] = source, num_warps


def test_the_fused_encoder_launches_kernels_that_compile_for_an_h100(
    vae_folder, fake_cuda, monkeypatch, tmp_path
):
    from triton.backends.compiler import GPUTarget

    from latent_assets.models.gpu import kernels

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    public = {
        name: Launches(kernel)
        for name, kernel in vars(kernels).items()
        if isinstance(kernel, triton.JITFunction) and not name.startswith("_")
    }
    for name, launches in public.items():
        monkeypatch.setattr(kernels, name, launches)
    preloaded = Preloaded(vae(vae_folder))
    body = preloaded.load().body
    for name, output_type in preloaded.load().rescalable.items():
        body.set_submodule(name, Rescaled(body.get_submodule(name), Peaks(1, 1e5), output_type))
    with fake_cuda:
        model = LoadedModel(preloaded, AbsentGpu())
        form = model.exact()
        fused = substituted(form.body, model.network.gpu_substitutes)
        assert model.compute(form._replace(body=fused), pixels(32)).shape == (2, 8, 4, 4)
    for launches in public.values():
        assert launches.variants
        for source, warps in launches.variants.values():
            binary = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": warps})
            assert "sm_90" in binary.asm["ptx"]


def test_the_kernels_give_the_right_values_under_tritons_interpreter():
    cases = "latent_assets_tests/models/kernel_cases.py"
    run = call(sys.executable, "-m", "pytest", "-q", cases, cwd=REPOSITORY, TRITON_INTERPRET=1)
    assert run.returncode == 0, run.stdout
