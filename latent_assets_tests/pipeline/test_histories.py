"""Whatever has happened to a source and its store, a run ends where a fresh build does."""

import shutil
from itertools import count

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from latent_assets.store import Ledger, collect_garbage, verify_store
from latent_assets_tests.crashing import crashing_at
from latent_assets_tests.datasets import Project, jpeg, write_files, write_tar
from latent_assets_tests.views import same, view

# Few contents, so that edits are undone and files come out equal. The first is a reject.
CONTENTS = st.sampled_from([b"", *map(jpeg, range(6))])
NAMES = st.builds("{}/{}.jpg".format, st.sampled_from(["ant", "cat", "dog"]), st.integers(0, 12))
POSITIONS = st.integers(0, 100)
RECIPE_CHANGES = st.sampled_from(
    [
        {"image": {"size": 32}},
        {"image": {"size": 32, "flip": True}},
        {"image": {"size": 32, "decode": "plain"}},
        {"image": {"size": 24, "crop": "bicubic"}},
        {"compression": "zstd"},
        {"shard_size": 2},
        {"batch_size": 1},
    ]
)


class History(RuleBasedStateMachine):
    def __init__(self, folder, vae_folder):
        super().__init__()
        self.project = Project(folder, vae_folder)
        self.project.settings["max_rejected"] = 1
        self.store = self.project.store
        self.project.run()
        self.published = view(self.store)
        self.members = {}

    def file(self, position):
        """Any but one, which keeps the source from being empty."""
        files = sorted(
            set(self.project.source.rglob("*.jpg")) - {self.project.source / "cat/0.jpg"}
        )
        return files[position % len(files)]

    def has_files(self):
        return len(list(self.project.source.rglob("*.jpg"))) > 1

    def fresh_build(self):
        fresh = self.project.folder / "fresh.zarr"
        shutil.rmtree(fresh, ignore_errors=True)
        self.project.run(store=str(fresh), shard_size=100)
        return view(fresh)

    @rule(name=NAMES.filter(lambda name: name != "cat/0.jpg"), content=CONTENTS)
    def add(self, name, content):
        write_files(self.project.source, {name: content})

    @precondition(has_files)
    @rule(position=POSITIONS, content=CONTENTS)
    def edit(self, position, content):
        self.file(position).write_bytes(content)

    @precondition(has_files)
    @rule(position=POSITIONS)
    def delete(self, position):
        self.file(position).unlink()

    @precondition(has_files)
    @rule(position=POSITIONS, name=NAMES.filter(lambda name: name != "cat/0.jpg"))
    def rename(self, position, name):
        (self.project.source / name).parent.mkdir(exist_ok=True)
        self.file(position).rename(self.project.source / name)

    @rule(number=st.integers(0, 2), content=CONTENTS, label=st.integers(0, 2))
    def pack(self, number, content, label):
        self.members |= {f"{number}.jpg": content, f"{number}.cls": b"%d" % label}
        write_tar(self.project.source / "packed.tar", self.members)

    @rule(change=RECIPE_CHANGES)
    def change_recipe(self, change):
        self.project.settings |= change

    @rule(operation=st.sampled_from(range(5, 150, 7)))
    def crash(self, operation):
        with crashing_at(operation):
            self.project.run()
        if not same(seen := view(self.store), self.published):
            assert same(seen, self.fresh_build())
            self.published = seen

    @rule(keep=st.integers(1, 2), unpublished=st.booleans())
    def gc(self, keep, unpublished):
        collect_garbage(Ledger(self.store), keep=keep, unpublished=unpublished)

    @rule()
    def run(self):
        self.project.run()
        self.published = view(self.store)
        assert same(self.published, self.fresh_build())

    @invariant()
    def readers_see_what_was_published(self):
        assert same(view(self.store), self.published)

    def teardown(self):
        self.run()
        assert verify_store(self.store, repair=False) == []
        assert self.project.run() == (0, 0)


@pytest.mark.slow
def test_every_history_ends_equal_to_a_fresh_build(tmp_path, vae_folder, networks_loaded_once):
    folders = (tmp_path / str(number) for number in count())
    run_state_machine_as_test(
        lambda: History(next(folders), vae_folder),
        settings=settings(
            max_examples=25,
            stateful_step_count=25,
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
