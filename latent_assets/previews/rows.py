"""This module chooses which rows of a shard a preview shows, so that drawing them is quick."""

from collections.abc import Sequence

from latent_assets.conventions import MAIN_VIEW
from latent_assets.errors import DamagedStoreError, get_logger
from latent_assets.media import modality_of
from latent_assets.pipeline import PreparedRecipe, ShardReport
from latent_assets.pipeline.checks import spread
from latent_assets.pipeline.columns.contract import moments_of
from latent_assets.previews.examples import Example, PreviewBuilder
from latent_assets.recipe import Recipe
from latent_assets.sources import KINDS
from latent_assets.store import SampleTable

logger = get_logger(__name__)

_ROWS_CHOSEN_FROM = 32
_PIXELS_PREVIEWED = 4 * 256**2
_MAX_IMAGES_PREVIEWED, _SOUNDS_PREVIEWED, _VIDEOS_PREVIEWED = 4, 2, 1


class ShardPreviewer:
    """A previewer makes examples of the shards of a prepared recipe, in one of its views.

    Attributes:
        rows_at_once: How many rows one preview shows. Large images get fewer, to bound its time.
    """

    def __init__(self, prepared: PreparedRecipe, view: str = MAIN_VIEW) -> None:
        recipe, self._prepared = prepared.recipe, prepared
        moments = moments_of(prepared.producers, view)
        self._builder = PreviewBuilder(recipe, prepared.ledger, moments, view)
        self.rows_at_once = _rows_at_once(recipe.by_view()[view])

    def cheap_rows(self, report: ShardReport, count: int) -> list[int]:
        """Pick up to `count` rows, spread over those whose inputs are quick to read."""
        kind = KINDS[self._prepared.shards[report.shard].kind]
        return rows_to_show(report.table, count, only_early=kind.is_read_in_order)

    def examine(self, report: ShardReport, rows: Sequence[int]) -> list[Example]:
        """Return an example for each row, or warn and return none if that is not possible."""
        columns = [(column.producer.column, column.receipt) for column in report.columns]
        try:
            source = self._prepared.source(report.shard), self._prepared.loader
            return self._builder.examine(report.table, rows, columns, source)
        except (DamagedStoreError, OSError, RuntimeError, MemoryError) as error:
            logger.warning("Shard %s has no preview: %s", report.shard, error)
            return []


def early_rows(rows: int, count: int) -> list[int]:
    """Pick rows near a shard's start, since a later one would mean reading most of an archive."""
    return spread(min(rows, _ROWS_CHOSEN_FROM), count)


def rows_to_show(table: SampleTable, count: int, only_early: bool) -> list[int]:
    """Pick up to `count` rows in rising order. Among clips, those of videos go before images.

    Only a video's first clip is picked, since a later one would mean decoding all before it.
    """
    pick = early_rows if only_early else spread
    if not table.clip_frames:
        return pick(len(table.keys), count)
    files = table.files
    firsts = [row for row, file in enumerate(files) if not row or file != files[row - 1]]
    firsts = firsts[:_ROWS_CHOSEN_FROM] if only_early else firsts
    videos = [row for row in firsts if table.clip_frames[row] > 1]
    images = [row for row in firsts if table.clip_frames[row] == 1]
    rows = [videos[number] for number in spread(len(videos), count)]
    return sorted(rows + [images[number] for number in spread(len(images), count - len(rows))])


def _rows_at_once(recipe: Recipe) -> int:
    if recipe.video:
        return _VIDEOS_PREVIEWED
    modality = modality_of(recipe)
    if not modality.image_size:
        return _SOUNDS_PREVIEWED
    of_controls = sum(recipe.image_of(control).size ** 2 for control in recipe.controls)
    fitting = _PIXELS_PREVIEWED // (modality.pixels_per_sample + of_controls)
    return min(max(fitting, 1), _MAX_IMAGES_PREVIEWED)
