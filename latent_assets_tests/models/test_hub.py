"""Models from a hub that fails, or cannot be reached, against the same files in a folder."""

import json
import re
import shutil
import time
from itertools import repeat

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import constants, file_download
from safetensors.torch import load_file, save_file

from latent_assets.errors import ModelError
from latent_assets.models import find_feature_model, find_vae
from latent_assets.models import repository as fetching
from latent_assets.recipe import FeatureSettings, VaeSettings
from latent_assets_tests import seeded
from latent_assets_tests.models.hub import serving
from latent_assets_tests.models.running import embed, text_encoder

MODEL = "lab/model"
USUAL_WAITS = fetching._SECONDS_BEFORE_RETRIES
CLIP = {"subfolder": "text_encoder_2", "padded": True}
TOKENIZER_CONFIG = "tokenizer_2/tokenizer_config.json"


@pytest.fixture(scope="module")
def files(tmp_path_factory, vae_folder):
    """The repository has a timm model, a VAE and a CLIP, each in both formats."""
    folder = tmp_path_factory.mktemp("repository")
    seeded.save_clip(folder)
    shutil.copytree(vae_folder, folder / "vae")
    save_file({"weight": torch.ones(1)}, folder / "model.safetensors")
    trained = {"input_size": [3, 32, 32], "mean": [0] * 3, "std": [1] * 3}
    (folder / "config.json").write_text(json.dumps({"pretrained_cfg": trained}))
    for path in list(folder.rglob("*.safetensors")):
        name = "pytorch_model.bin" if path.stem == "model" else f"{path.stem}.bin"
        torch.save(load_file(path), path.with_name(name))
    return folder


@pytest.fixture
def hub(files, tmp_path, monkeypatch):
    """The libraries have read their variables by now, so what they made of them is replaced."""
    with serving(files) as hub:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)
        monkeypatch.setattr(time, "sleep", lambda _: None)
        # huggingface_hub repeats a request six times within each of our attempts.
        monkeypatch.setattr(fetching, "_SECONDS_BEFORE_RETRIES", ())
        yield hub


def text(model):
    return text_encoder(model, **CLIP).description.settings


def vae(model):
    return find_vae(VaeSettings(model=str(model), subfolder="vae"), 32).description.settings


def timm_model(model):
    """The hub's copy is found as timm's published weights, which the stand-in gives too."""
    weights = None if model == MODEL else str(model)
    feature = FeatureSettings(name="timm:resnet18.a1_in1k", weights=weights)
    return find_feature_model(feature, 32).description.settings


def dinov2(model):
    feature = FeatureSettings(name="dinov2-vit-s", weights=str(model))
    return find_feature_model(feature, 32).description.settings


@pytest.mark.parametrize(
    ("describe", "name"),
    [
        (text, TOKENIZER_CONFIG),
        (text, "tokenizer_2/tokenizer.json"),
        (text, "tokenizer_2/special_tokens_map.json"),
        (text, "tokenizer_2/added_tokens.json"),
        (text, "tokenizer_2/merges.txt"),
        (text, "text_encoder_2/model.safetensors"),
        (vae, "vae/diffusion_pytorch_model.safetensors"),
        (timm_model, "model.safetensors"),
        (dinov2, "model.safetensors"),
    ],
)
def test_a_file_whose_request_fails_is_not_taken_as_absent(hub, describe, name):
    hub.faults["HEAD", name] = repeat(503)
    for _ in range(2):  # The second attempt finds what the first one left in the cache.
        with pytest.raises(ModelError, match=rf"cannot get {name} .*503.*Try again later"):
            describe(MODEL)
    hub.faults.clear()
    assert describe(MODEL) == describe(hub.folder)


def test_a_failed_config_does_not_lead_to_the_model_in_another_folder(hub):
    hub.faults["HEAD", "config.json"] = repeat(500)
    with pytest.raises(ModelError, match=r"cannot get config\.json .*500"):
        find_vae(VaeSettings(model=MODEL), 32)


@pytest.mark.parametrize(
    ("method", "fault"),
    [
        *[("HEAD", fault) for fault in (429, 403, "reset", "silence")],
        *[("GET", fault) for fault in (500, 404, "reset")],
    ],
)
def test_no_kind_of_failure_means_that_a_file_is_absent(hub, monkeypatch, method, fault):
    if fault == "silence":  # No other file is left to be caught by the short timeouts.
        huggingface_hub.snapshot_download(
            MODEL, allow_patterns="t*_2/*", ignore_patterns=TOKENIZER_CONFIG
        )
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.02)
        monkeypatch.setattr(file_download, "_ETAG_RETRY_TIMEOUT", 0.02)
    hub.faults[method, TOKENIZER_CONFIG] = repeat(fault)
    with pytest.raises(ModelError, match=f"cannot get {TOKENIZER_CONFIG}"):
        text(MODEL)


@pytest.mark.parametrize("is_mirror", [False, True])
@torch.no_grad()
def test_a_passing_failure_is_retried_and_the_padding_is_right(hub, monkeypatch, is_mirror):
    monkeypatch.setattr(fetching, "_SECONDS_BEFORE_RETRIES", USUAL_WAITS)
    hub.is_mirror = is_mirror
    hub.faults["HEAD", TOKENIZER_CONFIG] = iter([429, "reset", 520])
    hub.faults["GET", TOKENIZER_CONFIG] = iter([500, 502])
    found = embed(["a cat"], model=MODEL, **CLIP)["a cat"].states
    tokenizer = transformers.CLIPTokenizer.from_pretrained(hub.folder / "tokenizer_2")
    model = transformers.CLIPTextModelWithProjection.from_pretrained(hub.folder / "text_encoder_2")
    ids = tokenizer("a cat", padding="max_length", max_length=77, return_tensors="pt").input_ids
    np.testing.assert_allclose(found, model(ids).last_hidden_state[0], atol=1e-4)


def fill_with_transformers():
    transformers.CLIPTokenizer.from_pretrained(MODEL, subfolder="tokenizer_2")
    transformers.CLIPTextModelWithProjection.from_pretrained(MODEL, subfolder="text_encoder_2")


@pytest.mark.parametrize(
    "fill",
    [lambda: text(MODEL), fill_with_transformers, lambda: huggingface_hub.snapshot_download(MODEL)],
)
def test_a_whole_cache_needs_no_request(hub, caplog, fill):
    fill()
    hub.requests.clear()
    caplog.clear()
    assert text(MODEL) == text(hub.folder)
    assert (hub.requests, caplog.text) == ([], "")


def download(hub, *left_out):
    """Fill the cache file by file, which leaves no word of the files that do not exist."""
    for path in hub.folder.glob("t*_2/*"):
        if (name := str(path.relative_to(hub.folder))) not in left_out:
            huggingface_hub.hf_hub_download(MODEL, name)


@pytest.fixture(params=["offline mode", "no network"])
def disconnect(request, hub, monkeypatch):
    if request.param == "no network":
        return hub.stop
    return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def test_a_cache_that_may_be_whole_runs_offline_with_a_warning(hub, disconnect, caplog):
    download(hub)
    disconnect()
    assert text(MODEL) == text(hub.folder)
    assert "the cache lacks tokenizer_2/tokenizer.json and" in caplog.text


def test_a_cached_clip_without_its_tokenizers_config_is_doubted_offline(
    hub, disconnect, project, caplog
):
    download(hub, TOKENIZER_CONFIG)
    disconnect()
    text(MODEL)
    assert f"Without {TOKENIZER_CONFIG}, a CLIP gets the default pad token" in caplog.text
    with pytest.raises(ModelError, match=f"`strict` is set.*{TOKENIZER_CONFIG}"):
        project.prepared(text=[{"name": "text", "model": MODEL, **CLIP}], strict=True)


def test_a_download_that_stopped_early_is_refused_offline(hub, disconnect):
    hub.faults["HEAD", "tokenizer_2/special_tokens_map.json"] = repeat(500)
    with pytest.raises(ModelError, match="500"):
        text(MODEL)
    disconnect()
    with pytest.raises(ModelError, match="Check the name, the network"):
        text(MODEL)


def test_a_file_that_the_cache_lists_but_lacks_is_named_offline(hub, disconnect, tmp_path, caplog):
    """This file changes nothing, so a cache that was filled without it must go on working."""
    expected = text(hub.folder)
    hub.folder = shutil.copytree(hub.folder, tmp_path / "repository")
    (hub.folder / "tokenizer_2/added_tokens.json").write_text("{}")
    huggingface_hub.snapshot_download(MODEL, ignore_patterns=["*added_tokens.json"])
    disconnect()
    assert text(MODEL) == expected
    assert "the cache lacks tokenizer_2/added_tokens.json" in caplog.text


def test_cached_weights_are_kept_though_the_hub_has_a_preferred_format(hub):
    download(hub, "text_encoder_2/model.safetensors")
    assert [path.name for path in text_encoder(MODEL, **CLIP).files.weights] == [
        "pytorch_model.bin"
    ]


def as_pickles(folder):
    """Rewrite sharded safetensors as the sharded `.bin` files that older releases saved."""

    def renamed(name):
        return re.sub(r"\bmodel(\S*)\.safetensors", r"pytorch_model\1.bin", name)

    for path in list(folder.glob("*.safetensors*")):
        if path.suffix == ".json":
            path.with_name(renamed(path.name)).write_text(renamed(path.read_text()))
        else:
            torch.save(load_file(path), path.with_name(renamed(path.name)))
        path.unlink()


@pytest.mark.parametrize(
    ("variant", "is_sharded", "is_pickled"),
    [(None, True, True), ("ema", False, False), ("ema", True, False), ("ema", True, True)],
)
def test_text_weights_load_in_parts_and_as_variants(hub, tmp_path, variant, is_sharded, is_pickled):
    expected = embed(["a cat"], model=hub.folder, **CLIP)["a cat"]
    hub.folder = tmp_path / "repository"
    saving = {"variant": variant} | ({"max_shard_size": "30KB"} if is_sharded else {})
    seeded.save_clip(hub.folder, saving=saving)
    if is_pickled:
        as_pickles(hub.folder / "text_encoder_2")
    if variant:
        with pytest.raises(ModelError, match=r"has no text_encoder_2/model\.safe.*`variant`"):
            text(MODEL)
        save_file({"other": torch.ones(1)}, hub.folder / "text_encoder_2/model.safetensors")
    chosen = CLIP | ({"variant": variant} if variant else {})
    for model in (MODEL, hub.folder):
        assert (len(text_encoder(model, **chosen).files.weights) > 1) == is_sharded
        found = embed(["a cat"], model=model, **chosen)["a cat"]
        np.testing.assert_allclose(found.states, expected.states, atol=1e-5)
        np.testing.assert_allclose(found.pooled, expected.pooled, atol=1e-5)
