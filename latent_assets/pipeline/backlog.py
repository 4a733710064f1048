"""What a schedule needs to know: which shards lack work, and whether anything has changed."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from latent_assets.hashing import digest_json
from latent_assets.pipeline.preparation import list_recipe_source, prepare_run
from latent_assets.pipeline.publishing import published_coverage
from latent_assets.pipeline.shard_state import Task, assess_all
from latent_assets.recipe import Recipe
from latent_assets.recipe.file_names import text_of
from latent_assets.sources import Stamp, still_arriving
from latent_assets.store import Ledger, live_leases


class Backlog:
    """Making one extends the plan, by the new files that are no longer being copied."""

    def __init__(self, recipe: Recipe) -> None:
        listing, planned = list_recipe_source(recipe), Ledger(recipe.store).planned_shards()
        root, placed = listing.origin.root, {file for s in planned.values() for file in s.files}
        new = {file for files in listing.files.values() for file in files} - placed
        self.arriving = still_arriving(root, new)
        """The files that are left for later."""
        arrived = {k: [f for f in fs if f not in self.arriving] for k, fs in listing.files.items()}
        self.prepared = prepared = prepare_run(recipe, replace(listing, files=arrived))

        lacking, self._stamps = [], dict[str, Stamp]()
        for step in assess_all(prepared, prepared.shards, prepared.producers):
            assert step.stamp
            self._stamps[step.shard] = step.stamp
            if isinstance(step, Task):
                lacking.append(step.shard)
        inputs = {shard: self._inputs_of(shard) for shard in lacking}
        self.arriving |= still_arriving(root, set().union(*inputs.values()) - new)
        if tables := self._arriving_tables() if lacking else None:
            self.arriving, inputs = self.arriving | tables, {}
        self.shards = [shard for shard, files in inputs.items() if self.arriving.isdisjoint(files)]
        """Those that are missing, stale or marked as damaged, and whose files are at rest."""
        may_publish = bool(prepared.shards) and not lacking and not prepared.why_withheld()
        self.awaits_publishing = may_publish and not published_coverage(prepared, self._stamps)

    def _inputs_of(self, shard: str) -> set[str]:
        """Its files, and those beside them that hold their captions."""
        files, captions = self.prepared.shards[shard].files, self.prepared.origin.captions
        sidecars = (sidecar for file in files for sidecar in captions.sidecars.get(file, ()))
        return {*files, *sidecars}

    def _arriving_tables(self) -> set[str]:
        """Of captions or labels. Any shard may have rows in what is yet to come."""
        origin, label_map = self.prepared.origin, self.prepared.recipe.label_map
        found = still_arriving(origin.root, origin.captions.tables)
        if label_map:
            found |= still_arriving(Path(label_map).parent, [text_of(Path(label_map).name)])
        return found

    def has_writers(self) -> bool:
        return bool(live_leases(self.prepared.ledger.files, "writer", remove_dead=False))

    def state_of(self, shards: Sequence[str]) -> str:
        """Changes if these shards' files, their results or the recipe do. No shard means all."""
        prepared = self.prepared

        def state(shard: str) -> list[object]:
            series = (
                prepared.ledger.receipts(producer.column, shard) for producer in prepared.producers
            )
            stamp = self._stamps.get(shard)
            return [
                stamp and stamp.digest + stamp.inodes,
                *(receipts.next_version() for receipts in series),
            ]

        return digest_json(
            [
                prepared.recipe.model_dump(mode="json", exclude={"schedule"}),
                [producer.column.fingerprint for producer in prepared.producers],
                list(prepared.ledger.files.map(state, sorted(shards or prepared.shards))),
            ]
        )
