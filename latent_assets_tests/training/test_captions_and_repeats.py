"""A folder in kohya's layout, with several captions for some images, becomes a trainer's epochs."""

import pickle
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader

from latent_assets import LatentDataset, LatentLoader, ResumableSampler, StoreError, mix
from latent_assets_tests.datasets import Project, jpeg, write_files
from latent_assets_tests.language_models import save_language_model, tokenizer_of_bytes
from latent_assets_tests.seeded import save_clip

CAPTIONS = {
    "1_bird/a.jpg": ["a bird"],
    "1_bird/b.jpg": ["a robin", "red breast", "in the snow"],
    "3_cat/c.jpg": ["a cat"],
    "3_cat/d.jpg": ["a tabby", "striped and asleep"],
    "2_dog/e.jpg": ["a dog", "a terrier"],
}
REPEATS = {key: int(key[0]) for key in CAPTIONS}
TEXT_COLUMNS = "text/t5", "text_mask/t5", "text/clip", "text_pooled/clip"
LENGTH = 24


@pytest.fixture(scope="module")
def stores(tmp_path_factory, vae_folder):
    """Give the store, and a plain one in which each caption is the only one of a row."""
    project = Project(tmp_path_factory.mktemp("captions"), vae_folder)
    save_language_model(project.folder / "t5", "umt5", 1, tokenizer_of_bytes())
    text = [
        {"name": "t5", "model": "./t5", "padded": True, "text_mask": True, "max_length": LENGTH},
        save_clip(project.folder / "clip"),
    ]
    for n, (key, captions) in enumerate(CAPTIONS.items()):
        files = {key: jpeg(n), key.replace("jpg", "txt"): "\n".join(captions).encode()}
        write_files(project.folder / "kohya", files)
        for caption in captions:
            files = {f"{caption}.jpg": jpeg(n), f"{caption}.txt": caption.encode()}
            write_files(project.folder / "plain", files)
    project.settings |= {"text": text, "image": {"size": 32, "flip": True}, "precision": "float32"}
    project.run(source="plain", store="plain.zarr", shard_size=16)
    project.run(source="kohya", shard_size=2, repeats=True, captions={"several": "all"})
    return project.open(), LatentDataset(project.folder / "plain.zarr").store


@pytest.fixture
def dataset(stores):
    return LatentDataset(stores[0])


def assert_embeds(stores, column, found, caption):
    expected = stores[1].read(column, [stores[1].index(f"{caption}.jpg")])[0]
    np.testing.assert_allclose(found[: len(expected)], expected, atol=1e-5)
    assert not found[len(expected) :].any()


def draws(batches):
    """Return each sample's key, caption, flip and latents."""
    return [
        (key, caption, bool(flipped), latents.numpy().tobytes())
        for batch in batches
        for key, caption, flipped, latents in zip(
            *(batch[field] for field in ("key", "caption", "flipped", "latents")), strict=True
        )
    ]


def test_the_store_gives_every_caption_and_its_embeddings(stores):
    store = pickle.loads(pickle.dumps(stores[0]))
    assert dict(zip(store.keys, store.repeats, strict=True)) == REPEATS
    assert store.captions == [CAPTIONS[key][0] for key in store.keys]
    for key, captions in CAPTIONS.items():
        row = store.index(key)
        assert store.captions_of(row) == captions
        for column in TEXT_COLUMNS:
            for number, caption in enumerate(captions):
                assert_embeds(stores, column, store.read_text(column, row, number), caption)
        for outside in (-1, len(captions)):
            with pytest.raises(IndexError, match=f"captions 0 to {len(captions) - 1}, not"):
                store.read_text("text/t5", row, outside)
    assert stores[1].repeats.tolist() == [1] * 9
    with pytest.raises(StoreError, match="holds no text embeddings"):
        store.read_text("moments", 0)
    with pytest.raises(StoreError, match="has no clips"):
        store.clip(0)


def test_joined_text_columns_have_the_first_captions_and_share_their_positions(stores):
    joined = stores[0].to_xarray(pad=True)
    assert joined["text_mask/t5"].dims == joined["text/t5"].dims[:2]
    lengths = [len(caption) for caption in stores[0].captions]
    assert joined["text_mask/t5"].sum("position").values.tolist() == lengths
    assert stores[0].as_zarr(["text_mask/t5"])["text_mask/t5"][:].sum(1).tolist() == lengths


def test_all_text_fields_are_those_of_the_caption_that_was_drawn(stores):
    dataset, seen = LatentDataset(stores[0], caption_dropout=0.2), set()
    loader = LatentLoader(dataset, 5)
    for batch in (batch for _ in range(12) for batch in loader):
        assert batch["text_mask"]["t5"].dtype == torch.bool
        for n, caption in enumerate(batch["caption"]):
            seen.add((batch["key"][n], caption))
            # The tokenizer has one token for each byte.
            assert batch["text_mask"]["t5"][n].tolist() == [k < len(caption) for k in range(LENGTH)]
            if not caption:
                assert torch.equal(batch["text"]["t5"][n], dataset.empty_text("t5")["text"])
                continue
            for column in ("text/t5", "text/clip", "text_pooled/clip"):
                field, name = column.split("/")
                assert_embeds(stores, column, batch[field][name][n], caption)
    everything = {(key, caption) for key, captions in CAPTIONS.items() for caption in captions}
    assert {pair for pair in seen if pair[1]} == everything


def test_captions_are_equally_likely_whatever_the_flip(stores):
    dataset, counts = LatentDataset(stores[0], columns=[]), Counter()
    for epoch in range(1200):
        dataset.set_epoch(epoch)
        item = dataset["1_bird/b.jpg"]
        counts[item["caption"], item["flipped"]] += 1
    assert len(counts) == 6
    assert all(160 < count < 240 for count in counts.values())


def test_the_first_caption_and_one_item_for_each_row_can_be_asked_for(stores):
    dataset = LatentDataset(stores[0], captions="first", repeats=False)
    loader = LatentLoader(dataset, 5, shuffle=False)
    assert all(batch["caption"] == stores[0].captions for _ in range(8) for batch in loader)
    with pytest.raises(ValueError, match="captions is 'all'"):
        LatentDataset(stores[0], captions="all")


def test_the_rows_come_first_and_their_further_repeats_follow(dataset):
    assert (len(dataset), len(dataset.store)) == (10, 5)
    assert "samples=5, items=10" in repr(dataset)
    assert dataset.keys[:5] == dataset.store.keys
    assert [dataset[n]["key"] for n in range(-10, 10)] == dataset.keys * 2
    assert [dataset[n]["label"] for n in range(10)] == dataset.labels.tolist()
    with pytest.raises(IndexError, match="10 is outside this dataset of 10 items"):
        dataset[10]


@pytest.mark.parametrize(
    "batches",
    [
        lambda dataset: LatentLoader(dataset, 4),
        lambda dataset: [b for r in (0, 1) for b in LatentLoader(dataset, 2, rank=r, world_size=2)],
        lambda dataset: DataLoader(dataset, batch_sampler=ResumableSampler(dataset, 5)),
        lambda dataset: DataLoader(dataset, 3, shuffle=True),
        lambda dataset: LatentLoader(ConcatDataset([dataset[:7], dataset[7:]]), 4),
    ],
    ids=["loader", "two ranks", "sampler", "plain", "joined"],
)
def test_an_epoch_has_each_row_as_often_as_its_folder_says_with_noise_of_its_own(dataset, batches):
    epoch = draws(batches(dataset))
    assert Counter(key for key, *_ in epoch) == REPEATS
    assert len({latents for *_, latents in epoch}) == 10


def test_repeats_draw_their_own_flips_and_captions(dataset):
    repeats, flips, captions = dataset.select(keys="3_cat/d.jpg"), [], []
    for epoch in range(10):
        repeats.set_epoch(epoch)
        items = [repeats[n] for n in range(3)]
        flips.append(len({item["flipped"] for item in items}))
        captions.append(len({item["caption"] for item in items}))
    assert flips.count(2) > 4
    assert captions.count(2) > 4


def test_workers_ranks_and_a_resume_change_no_draw(dataset):
    whole = LatentLoader(dataset, 2, seed=5)
    expected = [draws(whole), draws(whole)]
    first = LatentLoader(dataset, 2, seed=5, num_workers=2)
    assert draws(first) == expected[0]
    assert draws(islice(first, 3)) == expected[1][:6]
    rest = []
    for rank in (0, 1):
        resumed = LatentLoader(LatentDataset(dataset.store), 2, seed=5, rank=rank, world_size=2)
        resumed.load_state_dict(first.state_dict())
        rest += draws(resumed)
    assert rest == expected[1][6:]
    once = LatentLoader(LatentDataset(dataset.store, repeats=False), 2, seed=5)
    with pytest.raises(ValueError, match="state is for samples = 10"):
        once.load_state_dict(first.state_dict())


def test_subsets_keep_the_repeats_of_a_row_together(dataset):
    once = LatentDataset(dataset.store, repeats=False)
    for seed in range(4):
        for side, plain in zip(*(d.split(0.5, seed=seed) for d in (dataset, once)), strict=True):
            assert Counter(side.keys) == {key: REPEATS[key] for key in plain.keys}
    chosen = dataset.select(keys=["3_cat/d.jpg", "1_bird/a.jpg", "2_dog/e.jpg"])
    assert Counter(chosen.keys) == {"3_cat/d.jpg": 3, "1_bird/a.jpg": 1, "2_dog/e.jpg": 2}
    assert chosen["2_dog/e.jpg"]["key"] == "2_dog/e.jpg"
    assert dataset[5:].select(keys="3_cat/c.jpg").keys == ["3_cat/c.jpg"] * 2
    assert len(dataset.select(classes=dataset[-1]["label"])) == 6


def test_each_part_of_a_mixture_keeps_its_own_repeats_and_captions(stores, dataset):
    plain = LatentDataset(stores[1])
    loader = LatentLoader(mix([plain, dataset], labels="as_stored"), 6)
    epochs = [draws(loader) for _ in range(10)]
    assert Counter(key for key, *_ in epochs[0]) == dict.fromkeys(plain.keys, 1) | REPEATS
    assert len({(key, caption) for epoch in epochs for key, caption, *_ in epoch}) == 9 + 9
