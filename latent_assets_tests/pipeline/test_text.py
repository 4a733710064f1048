import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from torch.utils.data import DataLoader

from latent_assets import LatentDataset
from latent_assets.errors import LatentAssetsError
from latent_assets.models import TextEncoder
from latent_assets.models.text import encoder
from latent_assets.models.text.runner import TextRunner
from latent_assets.pipeline.stages import captions
from latent_assets.recipe import load_recipe
from latent_assets.store import Ledger, collect_garbage, verify_store
from latent_assets_tests import reference, seeded
from latent_assets_tests.cli.calling import as_json, invoke
from latent_assets_tests.datasets import spy, write_files
from latent_assets_tests.language_models import save_language_model
from latent_assets_tests.models.running import embed

pytestmark = pytest.mark.usefixtures("networks_loaded_once")

T5 = "google-t5/t5-small"
CAPTIONS = [
    "a cat",
    "a tabby cat on a mat, in the sun",
    None,
    "a cat",
    "Ein Kätzchen!",
    "word " * 40,
]
CAPTIONS += [f"a dog{' and a dog' * n}" for n in range(3)] + [None]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return seeded.save_clip(tmp_path_factory.mktemp("clip"))


@pytest.fixture
def captioned(project):
    texts = zip(project.files, CAPTIONS, strict=True)
    write_files(
        project.source, {k.replace("jpg", "txt"): text.encode() for k, text in texts if text}
    )
    return project


def all_rows(store, column):
    return [*(store.read(column, [row])[0] for row in range(len(store))), store.read_empty(column)]


@torch.no_grad()
def test_t5_matches_transformers(captioned, caplog):
    assert captioned.run(text=[{"name": "t5", "model": T5, "max_length": 16}]) == (10, 0, 10)
    store, tokenizer = captioned.open(), transformers.AutoTokenizer.from_pretrained(T5)
    model, found = transformers.T5EncoderModel.from_pretrained(T5), all_rows(store, "text/t5")
    assert (store.captions[5], store.columns) == (CAPTIONS[5].strip(), ["moments", "text/t5"])
    for rows, text in zip(found, [*CAPTIONS, None], strict=True):
        tokens = tokenizer(
            (text or "").strip(), truncation=True, max_length=16, return_tensors="pt"
        )
        assert reference.worst_error(rows[None], model(**tokens).last_hidden_state.numpy()) < 1e-4
    np.testing.assert_allclose(
        store.stats("text/t5").std, np.concatenate(found[:-1], dtype=float).std(0)
    )
    assert "2 of 10 samples have no caption" in caplog.text
    assert "1 captions are cut to the max_length of text/t5" in caplog.text


@pytest.fixture(scope="module")
def loud_t5(tmp_path_factory):
    """Its activations pass float16's range, as T5 1.1's do. It has only sentencepiece's file."""
    folder = tmp_path_factory.mktemp("t5")
    shutil.copy(hf_hub_download(T5, "spiece.model"), folder)
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    model = transformers.T5EncoderModel(transformers.T5Config(**sizes)).eval()
    model.encoder.block[0].layer[1].DenseReluDense.wo.weight.data *= 1e5
    model.encoder.block[0].layer[1].layer_norm.weight.data *= 10
    model.save_pretrained(folder)
    return model, {"name": "t5", "model": str(folder)}


@torch.no_grad()
def test_t5_is_not_clamped_in_float16(captioned, loud_t5):
    model, text = loud_t5
    captioned.run(text=text, precision="float16")
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5)
    for rows, caption in zip(all_rows(captioned.open(), "text/t5"), [*CAPTIONS, None], strict=True):
        expected = model(**tokenizer((caption or "").strip(), return_tensors="pt"))[0]
        assert 0 < reference.worst_error(rows[None], expected.numpy()) < 1e-2


def test_a_token_added_to_the_tokenizer_encodes_the_texts_again(captioned, clip, tmp_path):
    folder = shutil.copytree(clip["model"], tmp_path / "clip") / "tokenizer_2"
    tokenizer = transformers.CLIPTokenizer.from_pretrained(folder)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    captioned.run(text=clip | {"model": "clip"})
    tokenizer.add_tokens(["zebra"])
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    assert captioned.run(text=clip | {"model": "clip"}) == (0, 0, 10)


def test_a_store_that_was_pooled_at_an_added_token_gets_only_that_column_anew(
    captioned, monkeypatch
):
    clip = seeded.save_clip(captioned.folder / "clip", eos_token_id=2, vocab_size=191)
    write_files(captioned.folder, {"clip/tokenizer_2/added_tokens.json": b'{"tabby": 190}'})
    with monkeypatch.context() as as_released:
        as_released.setattr(encoder, "transformers_pools_at_the_end", lambda *_: True)
        captioned.run(text=clip)
    before = {column.name: column for column in captioned.open().snapshot.columns}
    assert captioned.run(text=clip) == (0, 0, 10)
    after = captioned.open().snapshot.columns
    assert [column.name for column in after if column != before[column.name]] == [
        "text_pooled/clip"
    ]
    assert captioned.run(text=clip) == (0, 0, 0)


def test_a_variant_is_recorded_only_if_it_is_set(project):
    """A snapshot from before that key must equal a new one, or every store would publish again."""
    for variant in ({}, {"variant": "fp16"}):
        recipe = load_recipe(project.recipe_file(text={"name": "t5", "model": T5} | variant))
        recorded = recipe.recorded()["text"][0]
        assert {key: value for key, value in recorded.items() if key == "variant"} == variant


def test_an_export_says_that_it_leaves_the_captions_out(captioned):
    captioned.run()
    result = invoke("export", captioned.store, "--format", "edm2", "--out", captioned.folder / "x")
    assert (result.exit_code, "has no place for captions" in result.stderr) == (0, True)


@pytest.mark.parametrize(
    "options", [{}, {"layer": -2, "padded": True}, {"projection": False, "max_length": 12}]
)
@torch.no_grad()
def test_clip_matches_transformers(captioned, clip, options):
    captioned.run(text=clip | options)
    store, projects = captioned.open(), options.get("projection", True)
    kind = transformers.CLIPTextModelWithProjection if projects else transformers.CLIPTextModel
    model = kind.from_pretrained(clip["model"], subfolder="text_encoder_2")
    tokenizer = transformers.CLIPTokenizer.from_pretrained(clip["model"], subfolder="tokenizer_2")
    found = zip(all_rows(store, "text/clip"), all_rows(store, "text_pooled/clip"), strict=True)
    for (states, pooled), text in zip(found, [*CAPTIONS, None], strict=True):
        padding = "max_length" if options.get("padded") else False
        ids = tokenizer(
            [text or ""], truncation=True, padding=padding, max_length=options.get("max_length", 77)
        )
        output = model(torch.tensor(ids.input_ids), output_hidden_states=True)
        expected = output.hidden_states[-2] if "layer" in options else output.last_hidden_state
        np.testing.assert_allclose(states, expected[0], atol=1e-4)
        np.testing.assert_allclose(
            pooled, output["text_embeds" if projects else "pooler_output"][0], atol=1e-4
        )


def test_editing_one_caption_encodes_one_text_and_no_image(captioned, clip):
    assert captioned.run() == (10, 0)
    captioned.settings["text"] = clip
    assert captioned.run() == (0, 0, 10)
    write_files(captioned.source, {"cat/4.txt": b"edited"})
    plan = as_json("plan", captioned.recipe_file())
    assert (plan["changes"], plan["to_encode"]["text_embeddings"]) == (["1 file recaptioned"], 1)
    with spy(TextRunner, "start") as encode:
        result = as_json("run", captioned.recipe_file())
    assert [list(call.args[1]) for call in encode.call_args_list] == [["edited"]]
    assert result["encoded"] == {"vae_moments": 0, "encoder_features": 0, "text_embeddings": 1}
    assert (result["captioned"], result["truncated"]) == (8, {"text/clip": 1})
    assert "Captions: 8, and 2 missing" in invoke("status", captioned.store).stdout

    (captioned.source / "cat/0.jpg").unlink()
    (captioned.source / "dog/6.txt").unlink()
    assert captioned.run() == (0, 0, 0)
    collect_garbage(Ledger(captioned.store), keep=1)
    assert verify_store(captioned.store, repair=False) == []
    updated = captioned.open()
    captioned.run(store="fresh.zarr")
    fresh = LatentDataset(captioned.folder / "fresh.zarr").store
    assert updated.captions == fresh.captions
    for column in ("text/clip", "text_pooled/clip"):
        for ours, expected in zip(all_rows(updated, column), all_rows(fresh, column), strict=True):
            np.testing.assert_allclose(ours, expected, atol=1e-4)


def test_editing_one_of_several_captions_encodes_one_caption(captioned, clip):
    write_files(captioned.source, {"cat/1.txt": b"first\nsecond\nthird", "dog/7.txt": b"x\ny"})
    captioned.settings |= {"text": clip | {"text_mask": True}, "captions": {"several": "all"}}
    assert captioned.run() == (10, 0, 13)
    write_files(captioned.source, {"cat/1.txt": b"first\nedited\nthird"})
    assert as_json("plan", captioned.recipe_file())["to_encode"]["text_embeddings"] == 1
    with spy(TextRunner, "start") as encode:
        assert captioned.run() == (0, 0, 1)
    assert [list(call.args[1]) for call in encode.call_args_list] == [["edited"]]
    expected, drawn = embed(["first", "edited", "third"], **clip), set()
    dataset = LatentDataset(captioned.store)
    for epoch in range(30):
        dataset.set_epoch(epoch)
        item = dataset[1]
        drawn.add(item["caption"])
        np.testing.assert_allclose(
            item["text"]["clip"], expected[item["caption"]].states, atol=1e-4
        )
    assert drawn == set(expected)


@pytest.mark.parametrize("is_masked", [False, True])
@torch.no_grad()
def test_a_padded_t5_can_have_the_mask_of_its_real_tokens(captioned, loud_t5, is_masked):
    model, text = loud_t5
    text = text | {"padded": True, "max_length": 16, "mask_padding": is_masked}
    captioned.run(text=text)
    with spy(TextEncoder, "load") as load:
        assert captioned.run(text=text | {"text_mask": True}) == (0, 0, 0)
    assert not load.called
    tokens = transformers.AutoTokenizer.from_pretrained(T5)(
        [(caption or "").strip() for caption in [*CAPTIONS, None]],
        truncation=True,
        padding="max_length",
        max_length=16,
        return_tensors="pt",
    )
    store, mask = captioned.open(), tokens.attention_mask
    np.testing.assert_array_equal(all_rows(store, "text_mask/t5"), mask)
    expected = model(tokens.input_ids, mask if is_masked else None)[0].numpy()
    assert reference.worst_error(np.stack(all_rows(store, "text/t5")), expected) < 1e-4
    assert verify_store(captioned.store, repair=False) == []
    assert invoke("status", captioned.store).exit_code == 0


def test_large_embeddings_come_in_small_batches_and_plan_counts_their_bytes(captioned, tmp_path):
    """A row of this encoder has as many bytes as one of FLUX.2's."""
    save_language_model(tmp_path, "llama", layers=1)
    text = {"name": "wide", "model": str(tmp_path), "layer": [1] * 960, "padded": True}
    captioned.settings |= {"text": text, "storage": "float16", "vae": "none"}
    (producer,) = captioned.prepared().producers
    table = SimpleNamespace(
        keys=["key"] * 128,
        text_rows=[(row, str(row)) for row in range(128)],
        hashes_of=lambda _: list(map(str, range(128))),
    )
    batches = list(captions.caption_batches(table, {producer: ()}, None, None))
    assert [len(batch.lacking) for batch in batches] == [8] * 16
    planned = as_json("plan", captioned.recipe_file())["bytes"]
    # Each of the three shards also stores the empty caption.
    assert planned == pytest.approx((10 + 3) * 512 * 15360 * 2, rel=0.001)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_is_padded_and_masked(captioned, clip, workers):
    captioned.run(text=clip)
    dataset = LatentDataset(captioned.store)
    batch = next(iter(DataLoader(dataset, batch_size=5, num_workers=workers)))
    assert batch["caption"] == [text or "" for text in CAPTIONS[:5]]
    assert batch["has_caption"].tolist() == [True, True, False, True, True]
    states, mask = batch["text"]["clip"], batch["text_mask"]["clip"]
    for row in range(5):
        np.testing.assert_array_equal(
            states[row][mask[row]], dataset.store.read("text/clip", [row])[0]
        )
    assert mask[1].all()
    assert not states[~mask].any()
    np.testing.assert_array_equal(
        batch["text_pooled"]["clip"], dataset.store.read("text_pooled/clip", range(5))
    )
    assert "text" not in LatentDataset(captioned.store, columns=["moments"])[0]


def test_dropout_gives_the_empty_caption_anew_in_each_epoch(captioned, clip):
    captioned.run(text=clip)
    dataset, kept = LatentDataset(captioned.store, caption_dropout=0.25), []
    empty = dataset.empty_text("clip")
    for epoch in range(200):
        dataset.set_epoch(epoch)
        item = dataset[0]
        kept.append(item["has_caption"])
        assert item["caption"] == "a cat" * kept[-1]
        assert all(torch.equal(item[field]["clip"], empty[field]) != kept[-1] for field in empty)
    assert 130 < sum(kept) < 170


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_length": 78}, "has only 77 positions"),
        ({"model": __file__}, "is a file, but a text encoder needs"),
        ({"layer": -5}, "it has 3 layers"),
        ({"layer": []}, r"text.0.layer is \[\]. Give a whole number, or a list"),
        ({"layer": True}, "Give a whole number"),
        ({"drop": 1}, "is 77 after 1 dropped tokens"),
        ({"low_memory": True}, "low_memory is for T5"),
        ({"style": "qwen"}, "there is no such style"),
        ({"template": "a {caption}"}, "Write {} once"),
        ({"chat": {"sytem": "x"}}, "Did you mean 'system'"),
        ({"mask_padding": True}, "for `padded: true` only"),
        ({"image_positions": "grid"}, "for `sees_controls: true` only"),
        ({"style": "qwen-image-edit"}, "has no `controls`"),
        ({"tokenizer": "tokenizer"}, "has no tokenizer/vocab.json"),
        ({"model": "facebook/dinov2-small", "subfolder": None}, "is a dinov2 model"),
    ],
)
def test_mistakes_are_explained_before_the_store_is_made(project, clip, options, message):
    with pytest.raises(LatentAssetsError, match=message):
        project.prepared(text=clip | options)
    assert not project.store.exists()
