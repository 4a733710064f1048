"""A schedule asks this module which shards need work, and whether anything has changed."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from latent_assets.hashing import digest_json
from latent_assets.pipeline.preparation import list_recipe_source, prepare_run
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.publishing import published_coverage
from latent_assets.pipeline.shard_state import Task, assess_all
from latent_assets.recipe import Recipe
from latent_assets.recipe.file_names import text_of
from latent_assets.sources import Stamp, partners_still_arriving, still_arriving
from latent_assets.store import Ledger, live_leases


@dataclass
class PendingWork:
    prepared: PreparedRecipe
    shards: list[str]
    """These shards are missing, stale or marked as damaged, and no file of theirs is changing."""
    arriving: set[str]
    """These files are still being copied, so they are left for later."""
    awaits_publishing: bool
    stamps: dict[str, Stamp]
    unfinished: Collection[str] = ()
    """These shards need work, whether or not they can be worked on now."""

    def has_writers(self) -> bool:
        return bool(live_leases(self.prepared.ledger.files, "writer", remove_dead=False))

    def state_of(self, shards: Sequence[str]) -> str:
        """Hash the recipe with the files and receipts of `shards`, or of all if it is empty."""
        recipe, ledger = self.prepared.recipe, self.prepared.ledger
        columns = [producer.column for producer in self.prepared.producers]

        def state(shard: str) -> list[object]:
            stamp = self.stamps.get(shard)
            receipts = (ledger.receipts(column, shard).next_version() for column in columns)
            return [stamp and stamp.digest + stamp.inodes, *receipts]

        settings = recipe.model_dump(mode="json", exclude={"schedule"})
        states = ledger.files.map(state, sorted(shards or self.prepared.shards))
        return digest_json([settings, [column.fingerprint for column in columns], list(states)])


def prepare_pending_work(recipe: Recipe) -> PendingWork:
    """Extend the store's plan by the new files that have arrived, and find what is left to do.

    The call sleeps for a moment, to see which files are still being copied.
    """
    listing = list_recipe_source(recipe, quiet=True)
    planned = Ledger(recipe.store).planned_shards()
    root, placed = listing.origin.root, {file for s in planned.values() for file in s.files}
    new = {file for files in listing.files.values() for file in files} - placed
    arriving = still_arriving(root, new)
    arrived = {kind: [f for f in fs if f not in arriving] for kind, fs in listing.files.items()}
    prepared = prepare_run(recipe, replace(listing, files=arrived))

    stamps, inputs, captions = {}, dict[str, set[str]](), prepared.origin.captions
    for step in assess_all(prepared, prepared.shards, prepared.producers):
        assert step.stamp
        stamps[step.shard] = step.stamp
        if isinstance(step, Task):
            files = prepared.shards[step.shard].files
            inputs[step.shard] = set(files).union(*(captions.sidecars.get(f, ()) for f in files))
    if not inputs:
        may_publish = bool(prepared.shards) and not prepared.why_withheld()
        awaits_publishing = may_publish and not published_coverage(prepared, stamps)
        return PendingWork(prepared, [], arriving, awaits_publishing, stamps)

    needed = set[str]().union(*inputs.values())
    arriving |= still_arriving(root, needed - new)
    partners = partners_still_arriving(prepared.origin, needed)
    # A caption or label file may cover any shard, so all shards wait while one is being copied.
    tables = still_arriving(root, captions.tables)
    if recipe.label_map:
        label_map = Path(recipe.label_map)
        tables |= still_arriving(label_map.parent, [text_of(label_map.name)])
    waiting = arriving | partners.keys()
    shards = [shard for shard, files in inputs.items() if not tables and waiting.isdisjoint(files)]
    arriving |= {*tables, *partners.values()}
    return PendingWork(prepared, shards, arriving, False, stamps, set(inputs))
