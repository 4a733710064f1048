import io
import math
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset
from torchvision.transforms import functional

from latent_assets import LatentDataset, ResumableSampler
from latent_assets.errors import RecipeError, UnreadableError
from latent_assets.media import Buckets
from latent_assets.models.runner import Runner
from latent_assets.pipeline.estimate import probing
from latent_assets.pipeline.stages import read
from latent_assets_tests import reference
from latent_assets_tests.cli.calling import as_json, invoke
from latent_assets_tests.datasets import Project, encoded, picture, spy, write_files

pytestmark = pytest.mark.usefixtures("networks_loaded_once")

# With size 64 and step 16: an image's width and height, its bucket's, and how many there are.
SHAPES = [
    ((201, 90), (80, 48), 2),
    ((100, 100), (64, 64), 11),
    ((61, 251), (32, 128), 7),
    ((150, 90), (80, 48), 8),
]
COUNTS = {"64x64": 11, "80x48": 10, "32x128": 7}
IMAGE = {"size": 64, "crop": "bucket", "step": 16, "flip": True}


def lay_out(project):
    sizes = [size for size, _, count in SHAPES for _ in range(count)]
    np.random.default_rng(0).shuffle(sizes)
    project.files = {
        f"{n:02d}.png": encoded(picture(n).resize(s), "PNG") for n, s in enumerate(sizes)
    }
    write_files(project.folder / "mixed", project.files)
    project.settings |= {"source": "mixed", "image": IMAGE, "shard_size": 100}
    return project


@pytest.fixture(scope="module")
def store(tmp_path_factory, vae_folder):
    project = lay_out(Project(tmp_path_factory.mktemp("buckets"), vae_folder))
    project.run(shard_size=10)
    return project.store


def cropped(data):
    """The crop, and the resized image's width and height."""
    image = Image.open(io.BytesIO(data))
    width, height = next(bucket for size, bucket, _ in SHAPES if size == image.size)
    factor = max(width / image.width, height / image.height)
    across, down = round(image.width * factor), round(image.height * factor)
    resized = functional.resize(image, [down, across], functional.InterpolationMode.LANCZOS)
    box = (down - height) // 2, (across - width) // 2, height, width
    return np.array(functional.crop(resized, *box)), resized.size


def check_values(project, vae_folder):
    store = project.open()
    assert store.keys == sorted(project.files)
    for row, key in enumerate(store.keys):
        crop, _ = cropped(project.files[key])
        expected = reference.moments(vae_folder, [crop, crop[:, ::-1].copy()])
        found = np.concatenate([store.read(name, [row]) for name in ("moments", "moments_flip")])
        assert reference.worst_error(found, expected) < 1e-4


def test_sdxls_usual_shapes_are_buckets():
    buckets = Buckets(1024, 64, 4, enlarges=True)
    for width, height in [(1024, 1024), (1152, 896), (1216, 832), (1344, 768), (704, 1472)]:
        assert buckets.bucket_of(3 * width, 3 * height) == (width, height)
    assert buckets.bucket_of(20000, 3) == (2048, 512)


def test_a_small_image_is_enlarged_or_gets_a_smaller_bucket():
    assert Buckets(1024, 64, 4, enlarges=True).bucket_of(600, 400) == (1216, 832)
    unenlarged = Buckets(1024, 64, 4, enlarges=False)
    for width, height in np.random.default_rng(0).integers(200, 1500, (200, 2)).tolist():
        across, down = unenlarged.bucket_of(width, height)
        assert across <= width
        assert down <= height
        assert across * down >= 0.4 * min(width * height, 4 * min(width, height) ** 2, 1024**2)
    with pytest.raises(
        UnreadableError, match=r"smaller than any bucket: it is 500x63 \(width x height\)"
    ):
        unenlarged.bucket_of(500, 63)


def test_batches_are_full_and_rows_stay_in_order_through_changes(project, vae_folder):
    lay_out(project)
    with spy(Runner, "start") as start:
        assert project.run() == (28, 0)
    assert start.call_count == 2 * sum(math.ceil(count / 3) for count in COUNTS.values())

    project.files["05.png"] = encoded(picture(50).resize((61, 251)), "PNG")
    write_files(project.folder / "mixed", {"05.png": project.files["05.png"]})
    (project.folder / "mixed/02.png").unlink()
    del project.files["02.png"]
    assert project.run() == (1, 0)
    check_values(project, vae_folder)
    assert project.run(image=IMAGE | {"step": 32}) == (27, 0)
    assert project.run() == (0, 0)
    assert LatentDataset(project.store)[4]["target_size"].tolist() == [128, 32]


def test_waiting_rows_are_bounded(project, vae_folder, monkeypatch):
    monkeypatch.setattr(read, "MAX_WAITING_BYTES", 5 * 64 * 64 * 3)
    with spy(Runner, "start") as start:
        lay_out(project).run(batch_size=100)
    assert 1 < max(len(call.args[1]) for call in start.call_args_list) <= 6
    check_values(project, vae_folder)


def test_an_item_says_where_its_crop_lies(store):
    dataset, lefts = LatentDataset(store), set()
    for epoch in range(4):
        dataset.set_epoch(epoch)
        for item in dataset:
            data = (store.parent / "mixed" / item["key"]).read_bytes()
            (height, width, _), (across, down) = cropped(data)[0].shape, cropped(data)[1]
            left = (across - width + item["flipped"]) // 2
            lefts.add(left)
            assert item["original_size"].tolist()[::-1] == list(Image.open(io.BytesIO(data)).size)
            assert item["target_size"].tolist() == [height, width]
            assert item["crop_top_left"].tolist() == [(down - height) // 2, left]
            assert item["latents"].shape == (4, height // 8, width // 8)
    assert lefts == {0, 13, 14}


def test_every_bucket_size_says_which_side_is_which(project):
    recipe = lay_out(project).recipe_file()
    as_json("run", recipe)
    status = invoke("status", project.store).stdout
    for shown in invoke("plan", recipe).stdout, status:
        assert "32x128" in shown
        assert "A bucket is width x height, in pixels." in shown
    assert "its height comes before its width" in status
    dataset = LatentDataset(project.store)
    items = {tuple(dataset[row]["target_size"].tolist()): dataset[row] for row in range(28)}
    with pytest.raises(ValueError, match=r"80x48, 32x128 \(width x height\)"):
        torch.utils.data.default_collate([items[48, 80], items[128, 32]])


def test_plan_and_status_count_the_buckets(project):
    recipe = lay_out(project).recipe_file(shard_size=10)
    before = as_json("plan", recipe)
    assert (before["buckets"], before["buckets_are_estimate"]) == (COUNTS, False)
    assert "64x64   11       █" in invoke("plan", recipe).stdout
    as_json("run", recipe)
    assert (
        as_json("plan", recipe)["buckets"] == as_json("status", project.store)["buckets"] == COUNTS
    )
    assert len(as_json("preview", project.store, "--out", project.folder / "p.png")["psnr"]) == 6
    refusal = invoke("export", project.store, "--format", "npz", "--out", project.folder / "x")
    assert "has buckets" in refusal.stderr


def test_plan_finds_the_buckets_of_folders_that_sort_last(project, monkeypatch):
    monkeypatch.setattr(probing, "_IMAGES_DECODED_IN_ALL", 4)
    shapes = {"tall": (61, 251), "wide": (150, 90)}
    files = {
        f"{k}/{n}.png": encoded(picture(0).resize(s)) for k, s in shapes.items() for n in range(8)
    }
    write_files(project.folder / "sorted", files)
    plan = as_json("plan", project.recipe_file(source="sorted", image=IMAGE, shard_size=16))
    assert (plan["buckets"], plan["buckets_are_estimate"]) == ({"32x128": 8, "80x48": 8}, True)


def test_a_state_that_counts_batches_is_refused_for_squares(project, store):
    lay_out(project).run(image={"size": 32})
    state = ResumableSampler(LatentDataset(store), 3).state_dict()
    with pytest.raises(ValueError, match="the state is for batches"):
        ResumableSampler(LatentDataset(project.store), 3).load_state_dict(state)


def test_a_step_must_suit_the_vae(project):
    with pytest.raises(RecipeError, match="step is 4, but this VAE needs a multiple of 8"):
        project.prepared(image=IMAGE | {"step": 4})
    assert project.prepared(image={"size": 1024, "crop": "bucket"}).loader.settings.step == 64


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@pytest.mark.parametrize("tail", ["drop", "keep"])
def test_every_rank_gets_as_many_batches_each_of_one_shape(store, ranks, tail):
    dataset = LatentDataset(store)
    samplers = [ResumableSampler(dataset, 3, rank, ranks, tail=tail) for rank in range(ranks)]
    batches = [list(DataLoader(dataset, batch_sampler=sampler)) for sampler in samplers]
    assert {*map(len, batches), *map(len, samplers)} == {
        8 // ranks if tail == "drop" else -(-11 // ranks)
    }
    keys = Counter(key for own in batches for batch in own for key in batch["key"])
    assert set(keys.values()) == {1}
    assert len(keys) == (28 if tail == "keep" else 8 // ranks * ranks * 3)
    assert all(len(batch["target_size"].unique(dim=0)) == 1 for own in batches for batch in own)


def test_resuming_is_exact_on_any_number_of_ranks_and_epochs_differ(store):
    def sampler(rank=0, ranks=1, batch_size=3):
        return ResumableSampler(LatentDataset(store), batch_size, rank, ranks)

    first = sampler()
    epoch_0 = list(first)
    first.set_epoch(1)
    whole = list(first)
    assert {frozenset(batch) for batch in whole} != {frozenset(batch) for batch in epoch_0}
    for rank in range(2):
        (resumed := sampler(rank, 2)).load_state_dict(first.state_dict(consumed=2))
        assert list(resumed) == whole[2 + rank :: 2]
    with pytest.raises(ValueError, match="batches = '8 of 3"):
        sampler(batch_size=2).load_state_dict(first.state_dict())


def test_wrapped_datasets_and_loaders_without_the_sampler(store, caplog):
    dataset = LatentDataset(store)
    wrapped = ConcatDataset([Subset(dataset, range(27, 0, -2)), dataset])
    loader = DataLoader(wrapped, batch_sampler=ResumableSampler(wrapped, 4, tail="keep"))
    assert len(torch.cat([batch["label"] for batch in loader])) == 42
    with pytest.raises(ValueError, match="several buckets"):
        next(iter(DataLoader(dataset, batch_size=28)))
    ResumableSampler(dataset, 8)
    assert "7 samples are in 1 buckets that cannot fill a batch of 8" in caplog.text


def test_a_square_store_can_be_joined_to_one_with_buckets(store, project):
    project.run(image={"size": 64})
    both = ConcatDataset([LatentDataset(store), LatentDataset(project.store)])
    loader = DataLoader(both, batch_sampler=ResumableSampler(both, 4, tail="keep"))
    assert sum(len(batch["key"]) for batch in loader) == 38
