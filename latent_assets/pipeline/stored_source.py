"""This module recovers a store's recipe, its VAE and its source's pixels."""

from collections.abc import Generator, Sequence

import numpy as np
from numpy.typing import NDArray

from latent_assets.errors import ModelError, SourceError
from latent_assets.media import INPUT, Loader, modality_of
from latent_assets.media.loading import DecodeRequest
from latent_assets.models import find_vae, find_video_vae
from latent_assets.models.contract import Vae
from latent_assets.pipeline.preparation import list_recipe_source
from latent_assets.pipeline.sharding import present_shards
from latent_assets.pipeline.stages.decode import DecodePool
from latent_assets.pipeline.trials import open_planned_shard
from latent_assets.recipe import Recipe
from latent_assets.recipe.file_names import with_paths_as_system_names
from latent_assets.sources import ShardSource
from latent_assets.store import Column, Ledger, Store

SOURCE_FIX = "Run the recipe again first; or, if the source has moved, name it with --source."


def recorded_recipe(store: Store, source: Sequence[str] | None = None) -> Recipe:
    """Return the recipe of the store's snapshot. `source` names the source if it has moved."""
    recorded = with_paths_as_system_names(store.snapshot.recipe)
    # The preset would bring back each key that the recipe unset, since a record omits such keys.
    recipe = Recipe.model_validate(recorded | {"preset": None})
    places = {"store": str(store.path), "source": source or recipe.source}
    return recipe.model_copy(update=places | {"preset": recorded.get("preset")})


def stored_vae(recipe: Recipe, moments: Column) -> Vae:
    """Find the recipe's VAE, and raise ModelError unless it is the one that made these moments."""
    assert recipe.vae
    vae: Vae
    if recipe.video:
        vae = find_video_vae(recipe.vae, recipe.video)
    else:
        vae = find_vae(recipe.vae, modality_of(recipe).image_size, recipe.image.step)
    used = moments.settings.get("model")
    if used and used["weights"] != vae.description.settings["weights"]:
        raise ModelError(f"the weights of {moments.conventions['model']} have changed since.")
    return vae


class StoredSource:
    """A stored source is a store's source as it is now, divided into the store's shards."""

    def __init__(self, store: Store, recipe: Recipe) -> None:
        # Only the pixels are needed, so a table that has moved or changed must not matter.
        tables = [
            key for key in ("labels", "captions") if getattr(getattr(recipe, key), "table", None)
        ]
        if any(partner.column for partner in recipe.partners.values()):
            tables = []  # The table also says where the partners' pixels are.
        if tables:
            columns = recipe.columns.model_copy(update={"caption": None, "label": None})
            recipe = recipe.model_copy(update={**dict.fromkeys(tables, False), "columns": columns})
        self.listing = list_recipe_source(recipe, quiet=True)
        self._shards = present_shards(Ledger(store.path).planned_shards(), self.listing)

    def loader(self, store: Store) -> Loader:
        """Return the loader of the view that `store` shows."""
        vae = store.moments_column.conventions if store.has_moments else {}
        return modality_of(recorded_recipe(store)).loader(self.listing, vae)

    def shard(self, name: str) -> ShardSource:
        return open_planned_shard(self.listing.origin, self._shards[name])


def stored_crops(
    store: Store, source: Sequence[str] | None = None
) -> Generator[NDArray[np.uint8], None, None]:
    """Yield each row's crop as (size, size, 3). `source` names the source if it has moved."""
    recipe = recorded_recipe(store, source)
    try:
        found = StoredSource(store, recipe)
    except SourceError as error:
        problem = f"the images are cropped from the source, but {error}"
        raise SourceError(f"{problem} {SOURCE_FIX}") from None
    if recipe.cache_format and not found.listing.is_paired:
        raise SourceError(
            f"{store.path} was imported from moments alone, so it has no images to crop. "
            "The format edm2 has the same moments without them."
        )
    with DecodePool(found.loader(store), workers=None) as pool:
        for shard in (shard for shard in store.snapshot.shards if shard.rows):
            table = store.table(shard)
            stored, row = set(table.keys), 0
            samples = found.shard(shard.name).samples()
            for loaded in pool.load(DecodeRequest(s) for s in samples if s.key in stored):
                if (loaded.key, loaded.hash) != (table.keys[row], table.hashes[row]):
                    break
                yield loaded.arrays[INPUT]
                row += 1
            if row < shard.rows:
                raise has_changed(table.keys[row])


def has_changed(what: str) -> SourceError:
    """Return the error for a part of the source that is no longer what the store was made from."""
    return SourceError(f"{what} has changed or gone since it was encoded. {SOURCE_FIX}")
