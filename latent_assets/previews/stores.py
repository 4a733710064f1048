"""One picture of a published store."""

import logging
import math
from collections.abc import Sequence

from PIL import Image

from latent_assets.errors import SourceError
from latent_assets.pipeline.checks import spread
from latent_assets.pipeline.stored_source import StoredSource, recorded_recipe
from latent_assets.previews.charts import statistics_chart, suggested_scaling
from latent_assets.previews.examples import Example, PreviewBuilder, early_rows
from latent_assets.previews.sheets import GAP, LINE, PAPER, contact_sheet, write
from latent_assets.store import Ledger, Store

logger = logging.getLogger(__name__)

_SIDE = 192
_MIN_WIDTH = 480


def preview_store(
    store: Store, samples: int, source: Sequence[str] | None = None
) -> tuple[Image.Image, list[Example]]:
    """`source` is where the source is, if it has moved."""
    examples = _examples(store, samples, source)
    sheet = contact_sheet(examples, _SIDE)
    width = max(sheet.width, _MIN_WIDTH)
    scaling = suggested_scaling(store.stats("latents"), store.column("moments").conventions)
    caption = Image.new("RGB", (width, 2 * LINE), PAPER)
    write(caption, (GAP, LINE // 2), f"The latents suggest {scaling.describe()}", width)
    charts = [
        statistics_chart(name, store.stats(name), width) for name in store.snapshot.statistics
    ]

    parts, top = [sheet, caption, *charts], 0
    picture = Image.new("RGB", (width, sum(part.height for part in parts)), PAPER)
    for part in parts:
        picture.paste(part, (0, top))
        top += part.height
    return picture, examples


def _examples(store: Store, samples: int, moved: Sequence[str] | None) -> list[Example]:
    recipe = recorded_recipe(store, moved)
    try:
        source = StoredSource(store, recipe)
    except SourceError as error:
        logger.warning("No inputs are shown: %s If it has moved, name it with --source.", error)
        source = None
    examiner = PreviewBuilder(recipe, Ledger(store.path), store.column("moments"))
    filled = [shard for shard in store.snapshot.shards if shard.rows]
    shards = [filled[number] for number in spread(len(filled), samples)]
    examples: list[Example] = []
    for number, shard in enumerate(shards):
        count = math.ceil((samples - len(examples)) / (len(shards) - number))
        columns = [(column, store.receipt(column, shard)) for column in store.snapshot.columns]
        opened = (source.shard(shard.name), source.loader) if source else None
        examples += examiner.examine(
            store.table(shard), early_rows(shard.rows, count), columns, opened
        )
    return examples
