"""This module makes the one picture of a published store that the command `preview` writes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image

from latent_assets.conventions import Conventions, in_view
from latent_assets.errors import RecipeError, SourceError, get_logger
from latent_assets.media import Loader
from latent_assets.media.images.partners import PartnersLoader
from latent_assets.pipeline.checks import spread
from latent_assets.pipeline.stored_source import StoredSource, recorded_recipe
from latent_assets.previews.charts import statistics_chart
from latent_assets.previews.drawing import contact_sheet
from latent_assets.previews.examples import Example, PreviewBuilder
from latent_assets.previews.rows import rows_to_show
from latent_assets.previews.text import lacks_a_font, paragraph, stack
from latent_assets.statistics import ChannelStats
from latent_assets.store import Ledger, Store

logger = get_logger(__name__)

_SIDE, _MIN_CHART_WIDTH, _MAX_CHART_WIDTH = 192, 480, 1200


class Scaling(NamedTuple):
    """A scaling holds the suggested values, and the model's own, for `(latents - shift) * scale`.

    The model's numbers are None if they differ by channel. All four are None for integer codes.
    """

    suggested_scale: float | None
    suggested_shift: float | None
    model_scale: float | None
    model_shift: float | None

    def describe(self) -> str:
        scale, shift, own_scale, own_shift = ("none" if n is None else f"{n:.5g}" for n in self)
        return f"scale {scale} (model: {own_scale}), shift {shift} (model: {own_shift})"


def suggested_scaling(latents: ChannelStats, conventions: Conventions) -> Scaling:
    """Return the scale and shift that give all channels together a mean of 0 and a std of 1."""
    if conventions.get("discrete"):
        return Scaling(None, None, None, None)
    mean, std = latents.pooled
    scale, shift = conventions["scaling_factor"], float(conventions["shift_factor"] or 0)
    own = (None, None) if conventions["latents_mean"] else (scale, shift)
    return Scaling(1 / std if std else None, mean, *own)


def preview_store(
    store: Store, samples: int, source: Sequence[str] | None = None
) -> tuple[Image.Image, list[Example]]:
    """Draw `samples` examples above the statistics, for each of the store's views in turn.

    The examples returned are those of the first view. `source` names the source if it has moved.
    """
    try:
        found = StoredSource(store, recorded_recipe(store, source))
    except SourceError as error:
        logger.warning("No inputs are shown: %s If it has moved, name it with --source.", error)
        found = None
    except RecipeError as error:  # A folder of partners has gone, which --source cannot name.
        logger.warning("No inputs are shown: %s", error)
        found = None
    views = [store.view(name) for name in (None, *store.views)] if store.views else [store]
    examples = [_examples(view, samples, found) for view in views]
    if escaped := [example.key for example in examples[0] if lacks_a_font(example.key)]:
        logger.warning(
            "No font on this machine has all the characters of %s, so the picture shows escapes "
            "for those. Install a font for that script, such as one of the Noto fonts.",
            escaped[0],
        )
    return stack(list(map(_picture, views, examples))), examples[0]


def _picture(store: Store, examples: Sequence[Example]) -> Image.Image:
    """Draw one view. The statistics of the texts are drawn only with the main view."""
    parts, view = [contact_sheet(examples, _SIDE)], store.view_name
    width = min(max(parts[0].width, _MIN_CHART_WIDTH), _MAX_CHART_WIDTH)
    if view:
        image = store.snapshot.recipe["image"]
        heading = f"The view {view} has {image['size']} px and the {image['crop']} crop."
        parts.insert(0, paragraph(heading, width))
    if store.has_moments and not store.moments_column.is_discrete:
        scaling = suggested_scaling(store.stats("latents"), store.moments_column.conventions)
        parts.append(paragraph(f"The latents suggest {scaling.describe()}.", width))
    columns = [column for column in store.snapshot.columns if not (view and column.is_of_captions)]
    for name in dict.fromkeys(column.statistics for column in columns):
        if name in store.snapshot.statistics:  # Masks have none.
            parts.append(statistics_chart(in_view(view, name), store.stats(name), width))
    return stack(parts)


def _examples(store: Store, samples: int, source: StoredSource | None) -> list[Example]:
    """Take the examples from shards that are spread evenly over the store."""
    moments = store.moments_column if store.has_moments else None
    builder = PreviewBuilder(recorded_recipe(store), Ledger(store.path), moments)
    filled = [shard for shard in store.snapshot.shards if shard.rows]
    shards = [filled[number] for number in spread(len(filled), samples)]
    examples: list[Example] = []
    for number, shard in enumerate(shards):
        table, count = store.table(shard), (samples - len(examples)) / (len(shards) - number)
        rows = rows_to_show(table, math.ceil(count), only_early=True)
        columns = [(column, store.receipt(column, shard)) for column in store.snapshot.columns]
        opened = (source.shard(shard.name), _loader(store, source)) if source else None
        examples += builder.examine(table, rows, columns, opened)
    return examples


def _loader(store: Store, source: StoredSource) -> Loader:
    """Return the loader of the view that `store` shows, which reads its partners too."""
    recipe = recorded_recipe(store)
    if not recipe.partners:
        return source.loader(store)
    return PartnersLoader.of(recipe, store.moments_column.conventions if store.has_moments else {})
