"""These functions save real language models with small seeded weights, in diffusers' layout."""

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

CAPTIONS = [
    "A cat",
    None,
    "Ein Kätzchen, 一只猫 🦊 {0} [IMG] &amp;amp;  cafÃ©\tau lait",
    "word " * 300 + "end",
    "A cat",
]
WIDTH = 16
_SPECIAL = ["<pad>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "[IMG]"]
_SPECIAL += ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_VOCABULARY = {
    token: number
    for number, token in enumerate(_SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet()))
}
CHAT_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>reply{% endif %}"
    "{% if enable_thinking is defined %}{{ 'ponder' if enable_thinking else 'hurry' }}{% endif %}"
)
TEMPLATE_OF_PARTS = (
    "{{ bos_token }}{% for turn in messages %}[{{ turn.role }}]{{ turn.content[0].text }}"
    "{% endfor %}{% if add_generation_prompt %}[reply]{% endif %}"
)
_SIZES = {
    "vocab_size": len(_VOCABULARY),
    "hidden_size": WIDTH,
    "intermediate_size": 24,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_VISION_SIZES = {"hidden_size": 16, "intermediate_size": 16}


def tokenizer_of_bytes(pattern="$A", **settings):
    """Return a tokenizer with a token for each byte. The pattern adds the special tokens."""
    backend = Tokenizer(models.BPE(_VOCABULARY, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(_SPECIAL)
    backend.post_processor = processors.TemplateProcessing(
        pattern, special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    usual = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **usual | settings)


def _build(kind, layers):
    sizes = _SIZES | {"num_hidden_layers": layers}
    if kind == "umt5":
        widths = {"d_model": WIDTH, "d_kv": 8, "d_ff": 24, "num_heads": 2}
        config = transformers.UMT5Config(vocab_size=len(_VOCABULARY), num_layers=layers, **widths)
        return transformers.UMT5EncoderModel(config)
    if kind == "qwen2_5_vl":
        rotary = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 100.0}
        vision = {
            "depth": 2,
            "num_heads": 2,
            "out_hidden_size": WIDTH,
            "fullatt_block_indexes": [1],
        }
        config = transformers.Qwen2_5_VLConfig(
            text_config=sizes | {"rope_parameters": rotary},
            vision_config=_VISION_SIZES | vision,
            image_token_id=_VOCABULARY["<|image_pad|>"],
            video_token_id=_VOCABULARY["<|video_pad|>"],
            vision_start_token_id=_VOCABULARY["<|vision_start|>"],
        )
        return transformers.Qwen2_5_VLForConditionalGeneration(config)
    if kind in ("mistral3", "gemma3"):
        vision = _VISION_SIZES | {"num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.AutoConfig.for_model(kind, text_config=sizes, vision_config=vision)
        return transformers.AutoModelForImageTextToText.from_config(config)
    config = transformers.AutoConfig.for_model(kind, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config)


def save_language_model(folder, kind, layers=3, tokenizer=None, dtype=torch.bfloat16, **saving):
    """Save a model with its head, and return it in float32 with the values that were saved."""
    torch.manual_seed(0)
    model = _build(kind, layers).eval().requires_grad_(False)
    for weight in model.parameters():
        # As they start, the norms would do nothing, and the attention would ignore the positions.
        spread = weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.2
        start = weight if weight.ndim == 1 else 0
        weight.data = (start + spread * torch.randn_like(weight)).to(dtype)
    model.save_pretrained(folder / "text_encoder", **saving)
    (tokenizer or tokenizer_of_bytes()).save_pretrained(folder / "tokenizer")
    for weight in model.parameters():
        weight.data = weight.data.float()
    return model


def save_processor(folder):
    """Save and return the processor with which Qwen2.5-VL takes images."""
    processor = transformers.Qwen2VLProcessor(
        transformers.Qwen2VLImageProcessor(),
        tokenizer_of_bytes(),
        transformers.Qwen2VLVideoProcessor(),
    )
    processor.save_pretrained(folder / "processor")
    return type(processor).from_pretrained(folder / "processor")


def stored_rows(store, column):
    """Return each sample's row, and then the empty caption's."""
    return [*(store.read(column, [row])[0] for row in range(len(store))), store.read_empty(column)]


def assert_close(found, expected):
    assert found.shape == tuple(expected.shape)
    np.testing.assert_allclose(found, expected, atol=1e-4 * float(abs(expected).max()))
