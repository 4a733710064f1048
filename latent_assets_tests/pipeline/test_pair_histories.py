"""After any edits to targets, partners, captions and repeats, a run equals a fresh build."""

import shutil
from itertools import count

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from latent_assets import open_store
from latent_assets.store import Ledger, collect_garbage, verify_store
from latent_assets_tests.crashing import crashing_at
from latent_assets_tests.datasets import Project, encoded, picture, write_files
from latent_assets_tests.language_models import save_language_model, save_processor

FOLDERS = ("images", "before", "style", "masks")
WIDE, TALL = (96, 64), (64, 96)
# The sample 0 is never harmed, so that there is always something to publish.
STEMS = st.sampled_from("1234")
SEEDS = st.integers(0, 2)
SIZES = st.sampled_from([WIDE, WIDE, TALL])
BEFORE = {"name": "before", "folder": "before"}
STYLE = {"name": "style", "folder": "style", "fit": "own", "image": {"size": 64}}
RECIPE_CHANGES = st.sampled_from(
    [
        {"controls": [BEFORE]},
        {"controls": [BEFORE, STYLE]},
        {"controls": [STYLE, BEFORE]},
        {"controls": [BEFORE | {"fit": "target"}]},
        {"controls": [BEFORE | {"folder": "style"}, STYLE | {"folder": "before"}]},
        *({"mask": mask} for mask in ("masks", "before", "alpha", None)),
        *({"captions": {"several": choice}} for choice in ("all", "first_line", None)),
        *({"repeats": repeats} for repeats in (True, False)),
        *({"image": {"size": 64, "crop": crop}} for crop in ("adm", "bucket", "musubi")),
        {"image": {"size": 64, "crop": "kohya", "step": 16, "min_side": 32, "decode": "plain"}},
    ]
)


def png(seed, size):
    image = picture(seed).resize(size)
    if seed == 2:
        image = image.convert("L").convert("RGBA")
        image.putalpha(image.getchannel("R"))
    return encoded(image, "PNG", compress_level=1)


def facts_and_arrays(path):
    """Return all that a reader sees of a store, by key."""
    store = open_store(path)
    facts, arrays = {"rejects": store.rejects, "classes": store.classes}, {}
    for row, key in enumerate(store.keys):
        captions = store.captions_of(row)
        facts[key] = store.labels[row], store.repeats[row], captions
        for column in store.columns:
            arrays[key, column, 0] = store.read(column, [row])[0]
            for number in range(1, len(captions)) if column.startswith("text") else ():
                arrays[key, column, number] = store.read_text(column, row, number)
    for name in store.snapshot.statistics:
        arrays[name] = np.stack([store.stats(name).mean, store.stats(name).std])
    return facts, arrays


class PairHistory(RuleBasedStateMachine):
    def __init__(self, folder, vae_folder, text):
        super().__init__()
        self.project = Project(folder, vae_folder)
        shutil.rmtree(self.project.source)
        self.subfolder = "2_cat"
        for stem in "0123":
            self.replace_sample(stem, int(stem) % 3, WIDE)
        self.caption("1", ["a", "b"])
        self.project.settings |= {
            "image": {"size": 64, "crop": "bucket"},
            "controls": [BEFORE],
            "mask": "masks",
            "captions": {"several": "all"},
            "repeats": True,
            "text": text,
            "shard_size": 2,
            "max_rejected": 1,
        }
        self.project.run()

    def path(self, folder, stem):
        subfolder = self.subfolder if folder == "images" else ""
        return self.project.folder / folder / subfolder / f"{stem}.png"

    @rule(stem=STEMS, seed=SEEDS, size=SIZES)
    def replace_sample(self, stem, seed, size):
        for shift, folder in enumerate(FOLDERS):
            self.write(folder, stem, (seed + shift) % 3, size)

    @rule(folder=st.sampled_from(FOLDERS), stem=STEMS, seed=SEEDS, size=SIZES)
    def write(self, folder, stem, seed, size):
        path = self.path(folder, stem)
        image = png(seed, size)
        write_files(path.parent, {path.name: image})

    @rule(folder=st.sampled_from(FOLDERS), stem=STEMS)
    def delete(self, folder, stem):
        self.path(folder, stem).unlink(missing_ok=True)

    @rule(folder=st.sampled_from(FOLDERS), stem=STEMS, other=STEMS)
    def rename(self, folder, stem, other):
        if self.path(folder, stem).exists():
            self.path(folder, stem).rename(self.path(folder, other))

    @rule(stem=STEMS, lines=st.lists(st.sampled_from("abc"), max_size=3))
    def caption(self, stem, lines):
        self.path("images", stem).with_suffix(".txt").write_text("\n".join(lines))

    @rule(name=st.sampled_from(["2_cat", "5_cat", "5_dog"]))
    def rename_the_folder(self, name):
        (self.project.source / self.subfolder).rename(self.project.source / name)
        self.subfolder = name

    @rule(change=RECIPE_CHANGES)
    def change_recipe(self, change):
        self.project.settings |= change

    @rule(operation=st.sampled_from(range(5, 200, 13)))
    def crash(self, operation):
        with crashing_at(operation):
            self.project.run()

    @rule()
    def gc(self):
        collect_garbage(Ledger(self.project.store), keep=1)

    @rule()
    def run(self):
        fresh = self.project.folder / "fresh.zarr"
        shutil.rmtree(fresh, ignore_errors=True)
        self.project.run(store=str(fresh), shard_size=100)
        self.project.run()
        facts, arrays = facts_and_arrays(self.project.store)
        expected_facts, expected = facts_and_arrays(fresh)
        assert (facts, arrays.keys()) == (expected_facts, expected.keys())
        for name, array in arrays.items():
            np.testing.assert_allclose(array, expected[name], atol=1e-3, err_msg=str(name))

    def teardown(self):
        self.run()
        assert verify_store(self.project.store, repair=False) == []
        assert not any(self.project.run())


@pytest.mark.slow
def test_every_history_ends_equal_to_a_fresh_build(tmp_path, vae_folder, networks_loaded_once):
    save_language_model(tmp_path, "qwen2_5_vl", layers=1)
    save_processor(tmp_path)
    text = {"name": "qwen", "model": str(tmp_path), "style": "qwen-image-edit-plus"}
    text["control_image"] = {"size": 64, "crop": "whole", "step": 16}
    folders = (tmp_path / str(number) for number in count())
    run_state_machine_as_test(
        lambda: PairHistory(next(folders), vae_folder, text),
        settings=settings(
            max_examples=15,
            stateful_step_count=25,
            derandomize=True,
            database=None,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
