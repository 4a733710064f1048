"""A recipe, joined to its source, its models and its store."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, takewhile

from latent_assets.media import Loader
from latent_assets.pipeline.caches import as_reusing_repa, check_cache
from latent_assets.pipeline.columns import Output, resolve_outputs
from latent_assets.pipeline.intake import choose_loader, list_recipe_source
from latent_assets.pipeline.planning import commit_plan, existing_plan, preview_plan
from latent_assets.pipeline.selection import CutShard, Selection, open_shard
from latent_assets.pipeline.substitutes import with_stored_substitutes
from latent_assets.pipeline.timings import Timings
from latent_assets.recipe import Recipe
from latent_assets.sources import KINDS, Listing, ShardSource, SourceContext, Stamp, limits_in_use
from latent_assets.store import (
    EarlierRows,
    Lease,
    Ledger,
    PlannedShard,
    Receipt,
    RowIndex,
    SampleTable,
    Versioned,
    column_node,
)

_MAKING_AN_INDEX = threading.Lock()


@dataclass(frozen=True)
class PreparedRecipe:
    recipe: Recipe
    ledger: Ledger
    outputs: list[Output]
    origin: SourceContext
    loader: Loader
    shards: dict[str, PlannedShard]
    fresh_stamps: dict[str, Stamp] = field(default_factory=dict)
    """Taken with no work done since, so that publishing need not stat every file again."""
    is_trial: bool = False
    """This is true if the recipe's `limit` leaves `shards` with only the plan's start."""
    seconds_opening: float = 0.0
    """How long it took to list the source, find the weights and make the plan."""
    row_indexes: dict[Output, RowIndex] = field(default_factory=dict)
    """Each is made when its column first lacks a shard, and is dropped if it leads to damage."""

    @cached_property
    def timings(self) -> Timings:
        return Timings(any(KINDS[shard.kind].is_archive for shard in self.shards.values()))

    @cached_property
    def lease(self) -> Lease:
        """Hold it to keep `gc` away from what this job relies on."""
        return Lease(self.ledger.files, "writer", (column_node(o.column) for o in self.outputs))

    @property
    def decoders(self) -> str:
        """Changes whenever a sample that was rejected might now be accepted."""
        return f"{self.loader.decoders()}; {limits_in_use()}"

    def source(self, shard: str) -> ShardSource:
        return open_shard(self.origin, self.shards[shard])

    def why_withheld(self) -> str | None:
        """Say why this job must not publish, if it is a trial that would shrink the store."""
        limit = self.recipe.limit
        if not (self.is_trial and limit and (newest := self.ledger.snapshots.newest())):
            return None
        if sum(shard.rows + shard.rejected for shard in newest.record.shards) <= limit:
            return None
        return (
            f"The trial publishes nothing, because its limit of {limit:,} would shrink snapshot "
            f"{newest.version}, which has {newest.record.rows:,} samples. A run without `limit` "
            "keeps what the trial encodes. To read a trial's results, give it a store of its own."
        )

    def receipt(self, output: Output, shard: str, table: SampleTable) -> Versioned[Receipt] | None:
        """The one that holds this column for the rows of this table."""
        return self.ledger.find_receipt(output.column, shard, table.content_for(output.column))

    def earlier_rows(self, output: Output, shard: str) -> EarlierRows:
        """Return the rows of this column, anywhere in the store, that the shard can carry over."""
        with _MAKING_AN_INDEX:
            if not (index := self.row_indexes.get(output)):
                index = self.row_indexes[output] = RowIndex(self.ledger, output.column)
        return EarlierRows(self.ledger, output.column, shard, index)

    def listed_again(self) -> "PreparedRecipe":
        """Return this job for the source as it is now. Files without a shard are left out."""
        listing = list_recipe_source(self.recipe)
        shards, is_trial = existing_plan(self.ledger, listing, self.recipe)
        return _without_needless_cut(
            replace(self, origin=listing.origin, shards=shards, is_trial=is_trial, fresh_stamps={})
        )

    def current_table(self, shard: str, stamp: Stamp) -> Versioned[SampleTable] | None:
        """The newest sample table, if it is what reading the files with this stamp would give."""
        tables = self.ledger.tables(shard).usable()
        if not (newest := next(tables, None)) or newest.record.decode != self.loader.criteria:
            return None
        # Runs with their own copies of the source find the same, each under its own stamp.
        alike = takewhile(newest.record.says_the_same_as, (table.record for table in tables))
        compares_inodes = self.recipe.check_inodes and stamp.inodes
        is_of_these_files = any(
            table.stamp == stamp.digest and (table.inodes == stamp.inodes or not compares_inodes)
            for table in chain([newest.record], alike)
        )
        return newest if is_of_these_files else None

    def publishable_table(self, shard: str, stamp: Stamp) -> Versioned[SampleTable] | None:
        """Return the current table, which may have been read through a mount with other inodes.

        That is not believed if these very files were found to hold something else. A slow run
        commits such a table when it has read the shard before two folders swapped their names.
        """
        newest = self.current_table(shard, stamp.without_inodes())
        if newest and self.recipe.check_inodes and stamp.inodes not in ("", newest.record.inodes):
            for _, table in self.ledger.tables(shard).usable():
                if (table.stamp, table.inodes) == (stamp.digest, stamp.inodes):
                    return newest if table.has_the_rows_of(newest.record) else None
        return newest


def prepare_run(recipe: Recipe, listing: Listing | None = None) -> PreparedRecipe:
    """Check the store, source and models; only then create the store and extend its plan."""
    return _job(recipe, listing, commit_plan)


def prepare_planned_run(recipe: Recipe) -> PreparedRecipe:
    """Of the files that have a shard already."""
    return _job(recipe, None, existing_plan)


def prepare_dry_run(recipe: Recipe, listing: Listing | None = None) -> PreparedRecipe:
    """The job that `prepare_run` would give. Nothing is written."""
    return _job(recipe, listing, preview_plan)


def _job(
    recipe: Recipe,
    listing: Listing | None,
    plan: Callable[[Ledger, Listing, Recipe], Selection],
) -> PreparedRecipe:
    started, ledger = time.perf_counter(), Ledger(recipe.store)
    listing = listing or list_recipe_source(recipe)
    if listing.is_paired and not recipe.cache_format:
        recipe = as_reusing_repa(recipe, listing.origin.root)
    outputs = with_stored_substitutes(resolve_outputs(recipe), ledger)
    if recipe.precision == "tf32" and all(o.precision == "float32" for o in outputs if o.model):
        # The snapshot records the recipe, and a store that is up to date must not get a new one.
        recipe = recipe.model_copy(update={"precision": "float32"})
    vae = outputs[0].column.conventions
    if recipe.cache_format:
        check_cache(recipe, listing, vae)
    shards, is_trial = plan(ledger, listing, recipe)
    loader, seconds = choose_loader(recipe, listing, vae), time.perf_counter() - started
    return _without_needless_cut(
        PreparedRecipe(
            recipe, ledger, outputs, listing.origin, loader, shards, {}, is_trial, seconds
        )
    )


def _without_needless_cut(prepared: PreparedRecipe) -> PreparedRecipe:
    """Leave a finished shard whole for a trial that publishes nothing, as no one needs a copy."""
    for name, shard in prepared.shards.items():
        if isinstance(shard, CutShard) and prepared.why_withheld():
            uncut = replace(prepared, shards=prepared.shards | {name: shard.whole})
            table = uncut.current_table(name, uncut.source(name).stamp())
            if table and all(
                prepared.receipt(output, name, table.record) for output in prepared.outputs
            ):
                return uncut
    return prepared
