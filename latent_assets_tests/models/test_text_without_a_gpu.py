"""These tests run the language models on fake CUDA tensors, which have devices but no values."""

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl

from latent_assets.models import saved_types
from latent_assets.models.device import CudaDevice
from latent_assets.models.precisions import LoadedModel, Trial
from latent_assets.models.storing import summarize, to_stored
from latent_assets.models.text.prompts import CaptionWithImages
from latent_assets.models.text.runner import TextRunner
from latent_assets_tests.language_models import WIDTH, save_language_model, save_processor
from latent_assets_tests.models.running import text_encoder

IMAGE = np.zeros((56, 84, 3), np.uint8)


class AbsentGpu(CudaDevice):
    def __init__(self):
        self.name = "absent"

    def upload(self, samples):
        batch = np.stack(samples)
        return torch.empty(batch.shape, dtype=getattr(torch, batch.dtype.name), device="cuda")


@pytest.fixture
def fake_cuda():
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    yield FakeTensorMode(allow_non_fake_inputs=True)
    torch.__future__.set_overwrite_module_params_on_conversion(False)


@pytest.fixture
def grid_of_the_image(monkeypatch):
    """transformers reads the values of an image's grid, so its helpers are given the real one."""

    def is_lengths(value):
        return getattr(value, "dtype", None) == torch.int32

    def with_the_real_grid(helper):
        def call(grid, *arguments, **options):
            assert grid.is_cuda
            with unset_fake_temporarily():
                found = helper(torch.tensor([[1, 4, 6]]), *arguments, **options)
                if isinstance(found, tuple):  # These indices and lengths are read on the host.
                    return [each.numpy() if is_lengths(each) else each for each in found]
            return found.to("cuda")

        return call

    for name in ("position_ids", "attention_seqlens", "window_index"):
        helper = with_the_real_grid(getattr(modeling_qwen2_5_vl, f"get_vision_{name}"))
        monkeypatch.setattr(modeling_qwen2_5_vl, f"get_vision_{name}", helper)


def run_on_fake_cuda(encoder, captions, free_bytes, fake_cuda, monkeypatch):
    """Return the loaded model, and the output of a batch in each precision."""
    network, tokens = encoder.load(), encoder.load_tokenizer()(captions)
    monkeypatch.setattr(encoder, "load", lambda: network)
    types_multiplied = []
    for layer in network.body.modules():
        if isinstance(layer, saved_types.CastingLinear):
            layer.register_forward_hook(lambda *call: types_multiplied.append(call[-1].dtype))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free_bytes, free_bytes))
    # torch would turn autocast off on a machine without a GPU.
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    with fake_cuda:
        runner = TextRunner(encoder, AbsentGpu(), "float32", "float16")
        model: LoadedModel = runner._runner._model
        inputs = runner._upload(tokens)
        outputs = [
            model.compute(Trial(model, inputs).build(precision), inputs)[0]
            for precision in ("float32", "float16")
        ]
        assert types_multiplied[0] == torch.float32
        assert torch.float16 in types_multiplied
        for computed in outputs:
            stored, values = to_stored(computed, "float16")
            _, *summary = summarize(values, model.description)
            assert all(tensor.is_cuda for tensor in (stored, *summary))
    return model, outputs


@pytest.mark.parametrize("kind", ["gemma2", "mistral3", "umt5"])
def test_a_language_model_stays_in_its_saved_type_on_the_gpu(
    kind, tmp_path, fake_cuda, monkeypatch
):
    save_language_model(tmp_path, kind)
    options = {"layer": [1, 2], "padded": True, "mask_padding": True, "max_length": 9, "drop": 2}
    encoder = text_encoder(tmp_path, **options)
    model, outputs = run_on_fake_cuda(encoder, ["a cat", "a"], 2**40, fake_cuda, monkeypatch)
    assert [computed.shape for computed in outputs] == [(2, 9, 2 * WIDTH)] * 2
    weights = list(model.network.body.parameters())
    assert all(weight.is_cuda for weight in weights)
    assert sum(weight.nbytes for weight in weights) == pytest.approx(encoder.device_bytes, rel=0.2)


def test_matrices_that_do_not_fit_stay_on_the_host(tmp_path, fake_cuda, monkeypatch, caplog):
    save_language_model(tmp_path, "qwen3")
    encoder, room = text_encoder(tmp_path), 15_000
    free_bytes = saved_types._WORKING_BYTES + room
    model, _ = run_on_fake_cuda(encoder, ["a cat", "a"], free_bytes, fake_cuda, monkeypatch)
    on_the_gpu = sum(weight.nbytes for weight in model.network.body.parameters() if weight.is_cuda)
    assert room - 1000 < on_the_gpu <= room < encoder.device_bytes
    assert "copied there for each batch" in caplog.text


@pytest.mark.usefixtures("grid_of_the_image")
def test_the_control_images_reach_the_encoder_on_the_gpu(tmp_path, fake_cuda, monkeypatch):
    save_language_model(tmp_path, "qwen2_5_vl")
    save_processor(tmp_path)
    encoder = text_encoder(tmp_path, sees_controls=True)
    captions = [CaptionWithImages("a cat", [IMAGE, IMAGE], "content"), ""]
    model, outputs = run_on_fake_cuda(encoder, captions, 2**40, fake_cuda, monkeypatch)
    assert [computed.shape for computed in outputs] == [(2, 2 * 8 + 5, WIDTH)] * 2
    assert all(weight.is_cuda for weight in model.network.body.vision_tower.parameters())
