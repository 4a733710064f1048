"""These tests hold decoder-only language models and UMT5 to transformers' own results."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from latent_assets.errors import LatentAssetsError, ModelError
from latent_assets.models import weights
from latent_assets.models.device import find_device
from latent_assets.models.precisions import LoadedModel
from latent_assets.models.text.runner import TextRunner
from latent_assets_tests import reference, seeded
from latent_assets_tests.language_models import (
    CHAT_TEMPLATE,
    WIDTH,
    assert_close,
    save_language_model,
    save_processor,
    tokenizer_of_bytes,
)
from latent_assets_tests.models.running import embed, text_encoder

TEXTS = ["a cat", "Ein Kätzchen, 一只猫", "word " * 20]
KINDS = ["gemma2", "llama", "mistral3", "qwen2_5_vl", "qwen3", "umt5"]
RARER_KINDS = ["gemma", "gemma3", "gemma3_text", "mistral", "qwen2"]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    tokenizer = tokenizer_of_bytes(chat_template=CHAT_TEMPLATE)
    return folder, save_language_model(folder, "qwen3", tokenizer=tokenizer), tokenizer


def states_of(model, tokenizer, text, **options):
    tokens = tokenizer(text, return_tensors="pt", **options)
    inputs = {"input_ids": tokens.input_ids, "attention_mask": tokens.attention_mask}
    return [states[0] for states in model(**inputs, output_hidden_states=True).hidden_states]


@pytest.mark.parametrize(
    "kind", [*KINDS, *(pytest.param(kind, marks=pytest.mark.slow) for kind in RARER_KINDS)]
)
def test_each_kind_of_model_gives_transformers_states(tmp_path, kind):
    model, tokenizer = save_language_model(tmp_path, kind), tokenizer_of_bytes()
    for layer, chosen in ((None, [3]), ([2, 0, -3], [2, 0, 1])):
        for text, found in embed(TEXTS, model=tmp_path, layer=layer, max_length=40).items():
            states = states_of(model, tokenizer, text, truncation=True, max_length=40)
            assert_close(found.states, torch.cat([states[n] for n in chosen], -1))
            assert found.is_truncated == (text == TEXTS[2])


@pytest.mark.parametrize("kind", ["mistral3", "qwen2_5_vl"])
@pytest.mark.parametrize("has_older_names", [False, True])
def test_no_head_no_vision_tower_and_no_deeper_layer_is_read(
    tmp_path, monkeypatch, kind, has_older_names
):
    saving = {"save_original_format": has_older_names, "max_shard_size": "20KB"}
    model = save_language_model(tmp_path, kind, layers=4, **saving).model.language_model
    read, read_file = {}, weights._read_file

    def recording(path, wanted):
        for name, tensor in read_file(path, wanted):
            read[name] = tensor.numel()
            yield name, tensor

    monkeypatch.setattr(weights, "_read_file", recording)
    encoder = text_encoder(tmp_path, layer=[1, 2])
    held = list(encoder.load().body.parameters())
    needed = [model.embed_tokens.weight, *model.layers[:2].parameters()]
    count = sum(weight.numel() for weight in needed)
    assert sum(read.values()) == sum(weight.numel() for weight in held) == count
    assert {weight.dtype for weight in held if weight.ndim == 2} == {torch.bfloat16}
    assert 2 * count <= encoder.device_bytes < 2.5 * count


@pytest.mark.parametrize("kind", ["gemma2", "umt5"])
def test_float32_files_are_narrowed_only_where_that_loses_nothing(tmp_path, kind):
    save_language_model(tmp_path, kind).save_pretrained(tmp_path / "text_encoder")
    assert next(text_encoder(tmp_path).load().body.parameters()).dtype == torch.bfloat16
    model = save_language_model(tmp_path, kind, dtype=torch.float32)
    found = embed(["a cat"], model=tmp_path)["a cat"].states
    assert_close(found, states_of(model, tokenizer_of_bytes(), "a cat")[-1])


@pytest.mark.parametrize(("precision", "bound"), [("float16", 3e-3), ("bfloat16", 3e-2)])
def test_half_precision_shares_the_weights_of_float32(qwen, monkeypatch, precision, bound):
    folder, model, tokenizer = qwen
    monkeypatch.setattr("latent_assets.models.precisions.LARGE_BYTES", 0)
    runner = TextRunner(text_encoder(folder), find_device(), precision, "float32")
    encoded = runner.start({text: text for text in TEXTS})()
    assert encoded.usage.precision == precision
    for text, found in encoded.embeddings.items():
        expected = states_of(model, tokenizer, text)[-1].numpy()
        assert 1e-5 < reference.worst_error(found.states[None], expected[None]) < bound
    loaded: LoadedModel = runner._runner._model
    chosen = runner._runner._modes._chosen.body
    assert set(map(id, chosen.parameters())) == set(map(id, loaded.exact().body.parameters()))


@pytest.mark.parametrize(
    ("kind", "layer"), [("qwen3", "down_proj.weight"), ("umt5", "SelfAttention.o.weight")]
)
def test_a_row_that_overflows_float16_is_redone_in_float32(tmp_path, kind, layer):
    model = save_language_model(tmp_path, kind)
    next(weight for name, weight in model.named_parameters() if name.endswith(layer)).mul_(2**20)
    model.save_pretrained(tmp_path / "text_encoder")
    runner = TextRunner(text_encoder(tmp_path), find_device(), "float16", "float32")
    encoded = runner.start({"a cat": "cat.jpg"})()
    assert encoded.usage.redone == 1
    expected = states_of(model, tokenizer_of_bytes(), "a cat")[-1]
    assert_close(encoded.embeddings["a cat"].states, expected)


def test_the_layers_of_umt5_that_always_overflow_float16_run_in_float32(tmp_path):
    model = save_language_model(tmp_path, "umt5")
    model.encoder.block[0].layer[1].DenseReluDense.wo.weight.mul_(2**20)
    model.save_pretrained(tmp_path / "text_encoder")
    runner = TextRunner(text_encoder(tmp_path), find_device(), "float16", "float32")
    encoded = runner.start({"a cat": "cat.jpg"})()
    assert (encoded.usage.precision, encoded.usage.redone) == ("float16", 0)
    expected = states_of(model, tokenizer_of_bytes(), "a cat")[-1].numpy()
    assert reference.worst_error(encoded.embeddings["a cat"].states[None], expected[None]) < 1e-2


def test_the_table_of_umt5_may_be_saved_under_its_other_name(tmp_path):
    model, file = save_language_model(tmp_path, "umt5"), tmp_path / "text_encoder/model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    del tensors["shared.weight"]
    save_file(tensors, file)
    found = embed(["a cat"], model=tmp_path)["a cat"].states
    assert_close(found, states_of(model, tokenizer_of_bytes(), "a cat")[-1])


@pytest.mark.parametrize("layer", [None, 2])
def test_a_t5_with_low_memory_keeps_its_values_and_its_fingerprint(layer):
    settings = {"model": "google-t5/t5-small", "layer": layer, "max_length": 16}
    usual, light = (text_encoder(**settings, low_memory=low) for low in (None, True))
    assert light.description == usual.description
    assert usual.device_bytes == 6 * sum(each.numel() for each in usual.load().body.parameters())
    assert light.device_bytes < 0.7 * usual.device_bytes
    expected = embed(TEXTS, **settings)
    for text, found in embed(TEXTS, **settings, low_memory=True).items():
        assert_close(found.states, expected[text].states)


def test_a_template_goes_into_the_chat_and_its_prefix_is_dropped(qwen):
    folder, model, tokenizer = qwen
    chat = {"system": "Be brief.", "arguments": {"enable_thinking": False}}
    options = {"template": "Draw {}!", "chat": chat, "drop": 7, "max_length": 60}
    for text, found in embed(["", "a {cat}", "word " * 20], model=folder, **options).items():
        prompt = (
            f"<|im_start|>system\nBe brief.<|im_end|><|im_start|>user\nDraw {text}!<|im_end|>"
            "<|im_start|>replyhurry"
        )
        assert_close(found.states, states_of(model, tokenizer, prompt)[-1][7:67])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("is_masked", [False, True])
def test_kept_padding_is_attended_or_masked(qwen, side, is_masked):
    folder, model, tokenizer = qwen
    options = {"padded": True, "mask_padding": is_masked, "padding_side": side, "max_length": 32}
    for text, found in embed(["", *TEXTS], model=folder, **options).items():
        tokens = tokenizer(
            [text], padding="max_length", padding_side=side, max_length=32, truncation=True
        )
        mask = torch.tensor(tokens.attention_mask) if is_masked else None
        assert_close(found.states, model.model(torch.tensor(tokens.input_ids), mask)[0][0])


@torch.no_grad()
def test_clip_takes_several_layers_a_template_and_masked_padding(tmp_path):
    clip = seeded.save_clip(tmp_path)
    options = {"layer": [1, -2], "template": "a {}", "padded": True, "mask_padding": True}
    found = embed(["cat"], **clip, **options)["cat"]
    model = transformers.CLIPTextModelWithProjection.from_pretrained(tmp_path / "text_encoder_2")
    tokenizer = transformers.CLIPTokenizer.from_pretrained(tmp_path / "tokenizer_2")
    tokens = tokenizer("a cat", padding="max_length", max_length=77, return_tensors="pt")
    output = model(**tokens, output_hidden_states=True)
    assert_close(found.states, torch.cat(output.hidden_states[1:3], -1)[0])
    assert_close(found.pooled, output.text_embeds[0])


def test_a_prompt_without_tokens_gets_the_end_token(qwen):
    folder, model, tokenizer = qwen
    found = embed([""], model=folder)[""].states
    assert found.shape == (1, WIDTH)
    assert_close(found, states_of(model, tokenizer, "</s>")[-1])


def test_a_processors_chat_template_is_used_and_fingerprinted(tmp_path):
    model = save_language_model(tmp_path, "llama")
    fingerprints = []
    for greeting in ("Hi ", "Ho "):
        template = {"chat_template": greeting + "{{ messages[0].content }}"}
        (tmp_path / "tokenizer/chat_template.json").write_text(json.dumps(template))
        found = embed(["cat"], model=tmp_path, chat=True)["cat"].states
        assert_close(found, states_of(model, tokenizer_of_bytes(), f"{greeting}cat")[-1])
        fingerprints.append(text_encoder(tmp_path, chat=True).description.settings)
    assert fingerprints[0] != fingerprints[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": [1, 4]}, "is 4, but it has 3 layers"),
        ({"drop": 9}, "drops 9 tokens, but the prompt of a cat has only 5"),
        ({"drop": 9, "padded": True}, "drops 9 tokens, but the prompt of a cat has only 5"),
        ({"drop": 1, "padded": True, "padding_side": "left"}, "Set `padding_side: right`"),
        ({"sees_controls": True}, "needs a qwen2_5_vl model, but it is a qwen3 model"),
        ({"projection": True}, "projection is for CLIP"),
        ({"chat": {"arguments": {"tokenize": True}}}, "the chat template of text fails"),
    ],
)
def test_settings_that_do_not_suit_the_model_are_explained(qwen, options, message):
    with pytest.raises(LatentAssetsError, match=message):
        embed(["a cat"], model=qwen[0], **options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization_config": {"quant_method": "fp8"}}, "has quantized weights"),
        ({"num_hidden_layers": 4, "layer_types": None}, "they have 3 layers, and it has 4"),
        ({"attention_bias": True}, "missing: layers.0.self_attn.k_proj.bias"),
        ({"intermediate_size": 8}, "transformers cannot load"),
        ({"model_type": "umt5"}, "lack shared.weight or encoder.block"),
    ],
)
def test_a_config_that_does_not_suit_the_weights_is_explained(qwen, tmp_path, changes, message):
    config = shutil.copytree(qwen[0], tmp_path / "copy") / "text_encoder/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(ModelError, match=message):
        embed(["a cat"], model=tmp_path / "copy")


def test_a_chat_template_that_writes_the_date_gets_the_same_one_every_day(tmp_path):
    template = "{{ strftime_now('%d %b %Y') }}: {{ messages[0].content }}"
    tokenizer = tokenizer_of_bytes(chat_template=template)
    model = save_language_model(tmp_path, "llama", layers=1, tokenizer=tokenizer)
    found = embed(["cat"], model=tmp_path, chat=True)["cat"].states
    assert_close(found, states_of(model, tokenizer, "01 Jan 2025: cat")[-1])


def test_weights_without_a_vision_tower_cannot_see_controls(tmp_path):
    save_language_model(tmp_path, "qwen2_5_vl", layers=1)
    save_processor(tmp_path)
    file = tmp_path / "text_encoder/model.safetensors"
    save_file({k: v.clone() for k, v in load_file(file).items() if "visual" not in k}, file)
    with pytest.raises(ModelError, match="they have no vision tower"):
        text_encoder(tmp_path, sees_controls=True).load()


def test_a_chat_needs_a_tokenizer_with_a_template(tmp_path):
    save_language_model(tmp_path, "llama", layers=1)
    with pytest.raises(ModelError, match="needs a chat template"):
        embed(["a cat"], model=tmp_path, chat=True)


@pytest.mark.published_weights
@torch.no_grad()
def test_smollm2_gives_transformers_states():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    texts = ["", "Ein Kätzchen, 一只猫 🦊", "a tabby cat on a mat, " * 30]
    options = {"chat": {"system": "Describe it."}, "drop": 5, "max_length": 64}
    for layer, chosen in ((None, [30]), ([9, 18, -4], [9, 18, 27])):
        for text, found in embed(texts, model=name, layer=layer, **options).items():
            turns = [
                {"role": "system", "content": "Describe it."},
                {"role": "user", "content": text},
            ]
            ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
            states = model(torch.tensor([ids[:69]]), output_hidden_states=True).hidden_states
            expected = np.concatenate([states[n][:, 5:] for n in chosen], -1)
            assert reference.worst_error(found.states[None], expected) < 1e-4
