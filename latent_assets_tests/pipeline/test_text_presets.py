"""These tests hold each preset's stored text to the `encode_prompt` of diffusers' own pipeline."""

import inspect
import re
import sys

import diffusers
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import latent_assets as la
from latent_assets.errors import LatentAssetsError, RecipeError
from latent_assets.models.text import prompts
from latent_assets.models.text.architectures import FAMILIES
from latent_assets.models.text.runner import TextRunner
from latent_assets.models.text.tokenizing import PromptTokenizer
from latent_assets.pipeline import STAGES, ShardFailure, encode_shards, prepare_run, publish
from latent_assets.recipe import TextSettings, load_recipe
from latent_assets.recipe.sections.text import STYLES
from latent_assets_tests import seeded
from latent_assets_tests.datasets import REPOSITORY, call, jpeg, spy, write_files
from latent_assets_tests.language_models import (
    CAPTIONS,
    CHAT_TEMPLATE,
    TEMPLATE_OF_PARTS,
    assert_close,
    save_language_model,
    save_processor,
    stored_rows,
    tokenizer_of_bytes,
)

pytestmark = pytest.mark.usefixtures("networks_loaded_once")

PROMPTS = [caption or "" for caption in [*CAPTIONS, None]]


@pytest.fixture
def settings(tmp_path, vae_folder):
    """Give five captioned images, and the keys that keep a preset's VAE small."""
    files = {f"{n}.jpg": jpeg(n) for n in range(len(CAPTIONS))}
    files |= {f"{n}.txt": text.encode() for n, text in enumerate(CAPTIONS) if text}
    return {
        "source": write_files(tmp_path / "images", files),
        "store": tmp_path / "store.zarr",
        "image": {"size": 64},
        "vae": {"model": vae_folder},
        "storage": "float32",
        "num_workers": 0,
    }


def run(settings, **changes):
    """Run without Dagster, and return the store with the number of texts that were encoded."""
    prepared = prepare_run(load_recipe(None, settings | changes))
    results = list(encode_shards(prepared, prepared.shards, STAGES))
    for result in results:
        if isinstance(result, ShardFailure):
            raise LatentAssetsError(result.reason)
    assert publish(prepared, {}).complete
    return la.open_store(settings["store"]), sum(r.encoded("text_embeddings") for r in results)


def pipeline_of(kind, **parts):
    absent = dict.fromkeys(["scheduler", "vae", "transformer"])
    return kind(**absent, **parts)


def default_of_call(pipeline, argument):
    return inspect.signature(pipeline.__call__).parameters[argument].default


def assert_rows_equal(store, column, expected):
    for found, rows in zip(stored_rows(store, column), expected, strict=True):
        assert_close(found, rows)


@pytest.mark.parametrize("side", ["right", "left"])
def test_qwen_image(settings, tmp_path, side):
    tokenizer = tokenizer_of_bytes(padding_side=side)
    model = save_language_model(tmp_path, "qwen2_5_vl", tokenizer=tokenizer)
    store, _ = run(settings, preset="qwen-image", preset_model=tmp_path)
    pipeline = pipeline_of(diffusers.QwenImagePipeline, text_encoder=model, tokenizer=tokenizer)
    length = default_of_call(pipeline, "max_sequence_length")
    states, mask = pipeline.encode_prompt(PROMPTS, max_sequence_length=length)
    assert_rows_equal(store, "text/qwen", map(torch.Tensor.__getitem__, states, mask.bool()))


@pytest.mark.parametrize("side", ["right", "left"])
def test_flux2_klein(settings, tmp_path, side):
    tokenizer = tokenizer_of_bytes(chat_template=CHAT_TEMPLATE, padding_side=side)
    model = save_language_model(tmp_path, "qwen3", layers=28, tokenizer=tokenizer)
    store, _ = run(settings, preset="flux2-klein", preset_model=tmp_path)
    pipeline = pipeline_of(diffusers.Flux2KleinPipeline, text_encoder=model, tokenizer=tokenizer)
    assert_rows_equal(store, "text/qwen", pipeline.encode_prompt(PROMPTS)[0])
    assert store.columns == ["moments", "text/qwen"]


@pytest.mark.parametrize("side", ["left", pytest.param("right", marks=pytest.mark.slow)])
def test_flux2(settings, tmp_path, side):
    model = save_language_model(tmp_path, "mistral3", layers=31)
    processor = transformers.PixtralProcessor(
        transformers.PixtralImageProcessor(),
        tokenizer_of_bytes("<s> $A", padding_side=side),
        chat_template=TEMPLATE_OF_PARTS,
    )
    processor.save_pretrained(tmp_path / "tokenizer")
    store, _ = run(settings, text={"name": "mistral", "model": tmp_path, "style": "flux2"})
    pipeline = pipeline_of(diffusers.Flux2Pipeline, text_encoder=model, tokenizer=processor)
    assert_rows_equal(store, "text/mistral", pipeline.encode_prompt(PROMPTS)[0])


@pytest.mark.parametrize("side", ["right", "left"])
def test_z_image(settings, tmp_path, side):
    tokenizer = tokenizer_of_bytes(chat_template=CHAT_TEMPLATE, padding_side=side)
    model = save_language_model(tmp_path, "qwen3", tokenizer=tokenizer)
    store, _ = run(settings, preset="z-image", preset_model=tmp_path)
    pipeline = pipeline_of(diffusers.ZImagePipeline, text_encoder=model, tokenizer=tokenizer)
    assert_rows_equal(store, "text/qwen", pipeline.encode_prompt(list(PROMPTS), "cpu", False)[0])


@pytest.mark.parametrize("has_instruction", [True, False])
def test_sana(settings, tmp_path, has_instruction):
    tokenizer = tokenizer_of_bytes("<s> $A", padding_side="left")
    model = save_language_model(tmp_path, "gemma2", layers=2, tokenizer=tokenizer).model
    pipeline = pipeline_of(diffusers.SanaPipeline, text_encoder=model, tokenizer=tokenizer)
    instruction = default_of_call(pipeline, "complex_human_instruction")
    if not has_instruction:
        settings["text"] = {"name": "gemma", "model": tmp_path, "style": "sana", "template": "{}"}
        instruction = None
    store, _ = run(settings, preset="sana", preset_model=tmp_path)
    states, mask, *_ = pipeline.encode_prompt(PROMPTS, False, complex_human_instruction=instruction)
    assert_rows_equal(store, "text/gemma", states)
    np.testing.assert_array_equal(stored_rows(store, "text_mask/gemma"), mask)
    item = la.LatentDataset(settings["store"])[2]
    assert item["text_mask"]["gemma"].tolist() == mask[2].bool().tolist()


def test_wan(settings, tmp_path):
    tokenizer = tokenizer_of_bytes("$A </s>")
    model = save_language_model(tmp_path, "umt5", tokenizer=tokenizer)
    store, _ = run(settings, text={"name": "t5", "model": tmp_path, "style": "wan"})
    pipeline = pipeline_of(diffusers.WanPipeline, text_encoder=model, tokenizer=tokenizer)
    length = default_of_call(pipeline, "max_sequence_length")
    states, _ = pipeline.encode_prompt(PROMPTS, None, False, max_sequence_length=length)
    assert_rows_equal(store, "text/t5", (rows[rows.any(-1)] for rows in states))


@torch.no_grad()
def test_sd3(settings, tmp_path):
    parts = {}
    for suffix, pad_token, width in (("", "<|endoftext|>", 8), ("_2", "!", 16)):
        seeded.save_clip(tmp_path, pad_token, hidden_size=width)
        for part, kind in (
            ("text_encoder", transformers.CLIPTextModelWithProjection),
            ("tokenizer", transformers.CLIPTokenizer),
        ):
            folder = (tmp_path / f"{part}_2").rename(tmp_path / f"{part}{suffix}")
            parts[folder.name] = kind.from_pretrained(folder)
    parts["tokenizer"].model_max_length = 77
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    parts["text_encoder_3"] = transformers.T5EncoderModel(transformers.T5Config(**sizes)).eval()
    parts["tokenizer_3"] = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    for part in ("text_encoder_3", "tokenizer_3"):
        parts[part].save_pretrained(tmp_path / part)
    store, _ = run(settings, preset="sd3", preset_model=tmp_path)
    pipeline = pipeline_of(diffusers.StableDiffusion3Pipeline, **parts)
    states, _, pooled, _ = pipeline.encode_prompt(
        PROMPTS, None, None, do_classifier_free_guidance=False
    )
    assert_rows_equal(store, "text/clip-l", states[:, :77, :8])
    assert_rows_equal(store, "text/clip-g", states[:, :77, 8:24])
    assert_rows_equal(store, "text/t5", states[:, 77:])
    assert_rows_equal(store, "text_pooled/clip-l", pooled[:, :24])
    assert_rows_equal(store, "text_pooled/clip-g", pooled[:, 24:])


def test_planning_a_finished_store_imports_neither_torch_nor_diffusers(settings, tmp_path):
    save_language_model(tmp_path, "qwen2_5_vl", layers=1)
    keys = {"preset": "qwen-image", "preset_model": str(tmp_path), "vae": "none"}
    keys |= {key: str(settings[key]) for key in ("source", "store")}
    run(keys)  # With captions left to encode, a plan loads the tokenizer to count their tokens.
    program = (
        f"import sys, latent_assets as la; la.plan({keys!r}); "
        "print(sorted({'torch', 'diffusers', 'transformers'} & set(sys.modules)))"
    )
    result = call(sys.executable, "-c", program)
    assert result.stdout.strip() == "[]", result.stderr


def test_other_strings_in_diffusers_encode_the_texts_again(settings, tmp_path, monkeypatch):
    save_language_model(tmp_path, "qwen2_5_vl", layers=1)
    settings |= {"preset": "qwen-image", "preset_model": tmp_path}
    assert [run(settings)[1], run(settings)[1]] == [5, 0]
    read = prompts._source
    monkeypatch.setattr(prompts, "_constant", prompts._constant.__wrapped__)
    monkeypatch.setattr(prompts, "_source", lambda *file: read(*file).replace("system", "System"))
    assert run(settings)[1] == 5
    monkeypatch.setattr(prompts, "_source", lambda *file: "")
    with pytest.raises(RecipeError, match=r"prompt_template_encode .* Upgrade diffusers"):
        run(settings)


def write_control(path, seed, size=(96, 64)):
    path.parent.mkdir(exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8)
    Image.fromarray(pixels).save(path)


@pytest.fixture
def editing(settings, tmp_path, monkeypatch):
    """Give each image a control, and return the parts of an edit pipeline."""
    monkeypatch.chdir(tmp_path)
    for n in range(len(CAPTIONS)):
        write_control(tmp_path / f"controls/{n}.png", n, (64, 64) if n == 2 else (96, 32))
    settings |= {"preset": "qwen-image-edit", "preset_model": tmp_path}
    model, processor = save_language_model(tmp_path, "qwen2_5_vl"), save_processor(tmp_path)
    return {"text_encoder": model, "tokenizer": processor.tokenizer, "processor": processor}


def edit_embeddings(pipeline, prompt, images):
    return pipeline.encode_prompt(prompt, images)[0][0]


def controls_of(row, folders=("controls",)):
    return [Image.open(f"{folder}/{row}.png") for folder in folders]


def test_qwen_image_edit(settings, editing, tmp_path):
    store, _ = run(settings)
    pipeline = pipeline_of(diffusers.QwenImageEditPipeline, **editing)
    expected = [edit_embeddings(pipeline, PROMPTS[n], controls_of(n)) for n in range(5)]
    pipeline.prompt_template_encode = pipeline.prompt_template_encode.replace(
        "<|vision_start|><|image_pad|><|vision_end|>", ""
    )
    assert_rows_equal(store, "text/qwen", [*expected, edit_embeddings(pipeline, "", None)])
    assert PROMPTS[0] == PROMPTS[4]
    assert not np.allclose(store.read("text/qwen", [0]), store.read("text/qwen", [4]), atol=0.1)


def test_changing_one_control_encodes_that_rows_text_again(settings, editing, tmp_path):
    before = stored_rows(run(settings)[0], "text/qwen")
    write_control(tmp_path / "controls/4.png", 99, (96, 32))
    with spy(TextRunner, "start") as encode:
        store, encoded = run(settings)
    assert [list(call.args[1].values()) for call in encode.call_args_list] == [["4.jpg"]]
    is_same = list(map(np.array_equal, before, stored_rows(store, "text/qwen")))
    assert (encoded, is_same) == (1, [True] * 4 + [False, True])
    assert run(settings)[1] == 0
    control = {"folder": "controls", "fit": "own", "image": {"size": 96}}
    assert run(settings, controls=control)[1] == 5


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_each_of_several_captions_is_encoded_with_its_samples_control(settings, editing, workers):
    write_files(settings["source"], {"0.txt": b"a\nb\nc", "2.txt": b"d", "4.txt": b"a\nb"})
    settings |= {"captions": {"several": "all"}, "num_workers": workers}
    assert run(settings)[1] == 8
    write_files(settings["source"], {"4.txt": b"a\nc"})
    assert run(settings)[1] == 1
    pipeline = pipeline_of(diffusers.QwenImageEditPipeline, **editing)
    dataset, drawn = la.LatentDataset(settings["store"]), {}
    for epoch in range(20):
        dataset.set_epoch(epoch)
        drawn |= {(row, dataset[row]["caption"]): dataset[row]["text"]["qwen"] for row in (0, 4)}
    assert sorted(drawn) == [(0, "a"), (0, "b"), (0, "c"), (4, "a"), (4, "c")]
    for (row, caption), found in drawn.items():
        assert_close(found.numpy(), edit_embeddings(pipeline, caption, controls_of(row)))


def test_a_control_that_follows_its_targets_shape_encodes_the_text_again(settings, editing):
    settings["controls"] = {"folder": "controls", "fit": "target"}
    before = run(settings)[0].read("text/qwen", [0])
    Image.new("RGB", (256, 64)).save(settings["source"] / "0.jpg")
    store, encoded = run(settings)
    assert encoded == 1
    assert store.read("text/qwen", [0]).shape != before.shape


@pytest.mark.parametrize("positions", [None, "grid"])
def test_qwen_image_edit_plus(settings, editing, tmp_path, positions, caplog):
    (settings["source"] / "3.txt").write_text("swap them")
    for n in range(len(CAPTIONS)):
        write_control(tmp_path / f"another/{n}.png", 10 + n, (32, 96))
    folders = "controls", "another"
    text = {"name": "qwen", "model": tmp_path, "style": "qwen-image-edit-plus"}
    store, _ = run(
        settings,
        controls=[{"name": folder, "folder": folder, "fit": "own"} for folder in folders],
        text=text | {"image_positions": positions, "text_mask": True},
    )
    pipeline = pipeline_of(diffusers.QwenImageEditPlusPipeline, **editing)
    if positions:
        model = editing["text_encoder"]

        def marking_the_images(_, arguments, options):
            kinds = (options["input_ids"] == model.config.image_token_id).int()
            return arguments, options | {"mm_token_type_ids": kinds}

        model.register_forward_pre_hook(marking_the_images, with_kwargs=True)
        assert "numbers an image's tokens" not in caplog.text
    module = sys.modules[type(pipeline).__module__]

    def resized(image):
        area = module.CONDITION_IMAGE_SIZE
        width, height = module.calculate_dimensions(area, image.width / image.height)
        return pipeline.image_processor.resize(image, height, width)

    expected = [
        edit_embeddings(pipeline, caption or "", list(map(resized, controls_of(n, folders))))
        for n, caption in enumerate(store.captions)
    ]
    expected.append(edit_embeddings(pipeline, "", None))
    assert_rows_equal(store, "text/qwen", expected)
    assert [mask.sum() for mask in stored_rows(store, "text_mask/qwen")] == list(map(len, expected))


def test_prompts_that_do_not_suit_their_images_are_explained(settings, editing, tmp_path):
    text = {"name": "qwen", "model": tmp_path, "style": "qwen-image-edit"}
    with pytest.raises(LatentAssetsError, match=r"images of 0\.jpg take .* do not fit in the max"):
        run(settings, text=text | {"max_length": 8})
    with pytest.raises(RecipeError, match="has places for 1 of the 2 `controls`"):
        run(settings, controls=[{"name": name, "folder": "controls"} for name in "ab"])
    with pytest.raises(LatentAssetsError, match=r"has no tokenizer/preprocessor_config\.json"):
        run(settings, text=text | {"tokenizer": "tokenizer"})
    (settings["source"] / "2.txt").write_text("an <|image_pad|>")
    with pytest.raises(LatentAssetsError, match=r"the caption of 2\.jpg has <\|image_pad\|>"):
        run(settings)


@pytest.mark.parametrize(
    ("style", "key"),
    [("sana", "text_mask"), ("sana", "padding_side"), ("qwen-image-edit-plus", "control_image")],
)
def test_a_null_that_overrides_a_style_survives_a_copy_of_the_recipe(style, key):
    keys = {"source": "in", "store": "out", "controls": {"folder": "before"}}
    text = {"name": "text", "model": "owner/name", "style": style, key: None}
    recipe = load_recipe(None, keys | {"text": text})
    recorded = la.Recipe.model_validate(recipe.recorded())
    for copy in (recorded, load_recipe(None, keys | {"text": recipe.text})):
        assert getattr(copy.text[0], key) is None


def test_a_key_for_padding_is_refused_unless_the_padding_is_kept_or_the_key_is_the_styles():
    text = {"name": "text", "model": "owner/name"}
    assert TextSettings(**text, style="sana", padded=False).mask_padding
    with pytest.raises(ValueError, match="has `mask_padding`, which is for `padded: true` only"):
        TextSettings(**text, style="z-image", mask_padding=True)


def test_a_size_for_the_controls_keeps_their_shape(settings, editing, tmp_path):
    text = {"name": "qwen", "model": tmp_path, "style": "qwen-image-edit"}
    with spy(PromptTokenizer, "_cut_into_patches") as cut:
        run(settings, text=text | {"control_image": {"size": 160}})
    # diffusers' `calculate_dimensions(160 * 160, 3)` is 288x96.
    assert {call.args[1].shape[:2] for call in cut.call_args_list} == {(96, 288), (160, 160)}


def test_the_manuals_tokens_are_those_that_the_pipelines_pack():
    latents = torch.arange(2 * 4 * 6 * 8.0).reshape(2, 4, 6, 8)
    page = (REPOSITORY / "docs/text-to-image.md").read_text()
    qwen, flux2 = re.findall(r"`([^`]*flatten[^`]*)`", page)
    names = {"F": torch.nn.functional, "latents": latents}
    expected = diffusers.QwenImagePipeline._pack_latents(latents, *latents.shape)
    assert torch.equal(eval(qwen, names), expected)
    assert torch.equal(eval(flux2, names), diffusers.Flux2KleinPipeline._pack_latents(latents))


def test_the_manuals_example_is_a_valid_recipe(tmp_path):
    page = (REPOSITORY / "docs/text-encoders.md").read_text()
    (example,) = re.findall(r"```yaml\n(.*?)```", page, re.S)
    (tmp_path / "recipe.yaml").write_text(f"source: in\nstore: out\n{example}")
    recipe = load_recipe(tmp_path / "recipe.yaml")
    assert [text.layer for text in recipe.text] == [(10, 20, 30), (10, 20)]
    assert la.Recipe.model_validate(recipe.recorded()) == recipe
    assert all(f"`{name}`" in page for name in (*STYLES, *FAMILIES, *TextSettings.model_fields))
