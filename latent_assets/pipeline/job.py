"""A recipe, joined to its source, its models and its store."""

from dataclasses import dataclass
from pathlib import Path

from latent_assets.media import Loader
from latent_assets.pipeline.caches import as_reusing_repa, check_cache
from latent_assets.pipeline.columns import Output, resolve_outputs
from latent_assets.pipeline.intake import choose_loader, list_recipe_source
from latent_assets.pipeline.planning import commit_plan
from latent_assets.recipe import Recipe
from latent_assets.sources import KINDS, Listing, Origin, ShardSource, Stamp
from latent_assets.store import Ledger, PlannedShard, SampleTable, Versioned


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    ledger: Ledger
    outputs: list[Output]
    origin: Origin
    loader: Loader
    shards: dict[str, PlannedShard]

    def source(self, shard: str) -> ShardSource:
        planned = self.shards[shard]
        return KINDS[planned.kind].open(self.origin, planned.files)

    def current_table(self, shard: str, stamp: Stamp) -> Versioned[SampleTable] | None:
        """The newest sample table, if it was made from the files that have this stamp."""
        newest = self.ledger.tables(shard).newest()
        return newest if newest and newest.record.stamp == stamp.digest else None


def open_job(recipe: Recipe, listing: Listing | None = None) -> Job:
    """Check the store, source and models; only then create the store and extend its plan."""
    ledger = Ledger(Path(recipe.store))
    listing = listing or list_recipe_source(recipe)
    if listing.is_paired and not recipe.cache_format:
        recipe = as_reusing_repa(recipe, listing.origin.root)
    outputs = resolve_outputs(recipe)
    vae = outputs[0].column.conventions
    if recipe.cache_format:
        check_cache(recipe, listing, vae)
    ledger.create()
    shards = commit_plan(ledger, listing, recipe.shard_size)
    return Job(recipe, ledger, outputs, listing.origin, choose_loader(recipe, listing, vae), shards)
