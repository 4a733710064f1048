"""These tests give small models the configs and tokenizer files that published repositories have.

transformers 4 wrote those files, and they differ from what the installed version would save.
"""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from latent_assets.models.text.prompts import CaptionWithImages
from latent_assets_tests.language_models import (
    WIDTH,
    assert_close,
    save_language_model,
    tokenizer_of_bytes,
)
from latent_assets_tests.models.running import embed, text_encoder

TEXT = "a cat in a garden"


def edit_json(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def last_state(model, ids):
    return model(input_ids=torch.tensor([ids]), output_hidden_states=True).hidden_states[-1][0]


@pytest.mark.parametrize(("kind", "dtype"), [("UMT5", torch.float32), ("T5", torch.float16)])
@torch.no_grad()
def test_the_encoders_of_wan_and_sd3_have_one_table_but_do_not_tie_it(tmp_path, kind, dtype):
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    tokenizer.save_pretrained(tmp_path)
    sizes = {"d_model": WIDTH, "d_kv": 8, "d_ff": 24, "num_heads": 2, "num_layers": 2}
    config = sizes | {"vocab_size": 32128, "feed_forward_proj": "gated-gelu"}
    torch.manual_seed(0)
    built = getattr(transformers, f"{kind}Config")(**config)
    model = getattr(transformers, f"{kind}EncoderModel")(built).eval().to(dtype)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    del tensors["encoder.embed_tokens.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    config |= {"model_type": kind.lower(), "tie_word_embeddings": False, "is_encoder_decoder": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    found = embed([TEXT], model=tmp_path, low_memory=True)[TEXT].states
    assert_close(found, last_state(model.float(), tokenizer.encode(TEXT)))


@pytest.mark.parametrize("has_text_config", [False, True])
def test_qwen_has_its_sizes_at_the_top_and_a_tokenizer_of_two_files(tmp_path, has_text_config):
    model = save_language_model(tmp_path, "qwen2_5_vl", max_shard_size="20KB")

    def as_published(config):
        text = config.pop("text_config")
        rotary = text.pop("rope_parameters")
        text["rope_theta"] = rotary["rope_theta"]
        text["rope_scaling"] = {"type": "mrope", "mrope_section": rotary["mrope_section"]}
        flat = {key: value for key, value in text.items() if key != "layer_types"} | config
        return flat | {"text_config": text} if has_text_config else flat

    edit_json(tmp_path / "text_encoder/config.json", as_published)
    folder, tokenizer = tmp_path / "tokenizer", tokenizer_of_bytes()
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(tokenizer.get_vocab()))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    found = embed([TEXT], model=tmp_path)[TEXT].states
    assert_close(found, last_state(model, tokenizer.encode(TEXT)))


def test_qwens_image_processor_has_a_file_of_its_own_that_names_an_older_class(tmp_path):
    save_language_model(tmp_path, "qwen2_5_vl", layers=1)
    tokenizer_of_bytes().save_pretrained(tmp_path / "processor")
    config = {"image_processor_type": "Qwen2VLImageProcessorFast", "max_pixels": 56 * 112}
    (tmp_path / "processor/preprocessor_config.json").write_text(json.dumps(config))
    tokenizer = text_encoder(tmp_path, style="qwen-image-edit").load_tokenizer()
    (tokens,) = tokenizer([CaptionWithImages(TEXT, [np.zeros((112, 224, 3), np.uint8)], "")])
    # The image is halved to fit `max_pixels`, and a token stands for 28x28 pixels.
    assert tokens.ids.count(tokenizer.image_token) == 2 * 4


def test_the_tokenizer_of_flux2_names_a_class_that_would_split_its_words_otherwise(tmp_path):
    model = save_language_model(tmp_path, "mistral3")
    config = {"tokenizer_class": "LlamaTokenizerFast", "processor_class": "PixtralProcessor"}
    edit_json(tmp_path / "tokenizer/tokenizer_config.json", lambda saved: saved | config)
    found = embed([TEXT], model=tmp_path)[TEXT].states
    assert_close(found, last_state(model, tokenizer_of_bytes().encode(TEXT)))
