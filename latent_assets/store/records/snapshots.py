"""A snapshot names the tables and the receipts that readers see."""

from typing import Annotated, Any

from latent_assets.conventions import (
    MAIN_VIEW,
    split_view,
)
from latent_assets.hashing import digest_json
from latent_assets.store.records.base import OMITTED_IF_EMPTY, Record
from latent_assets.store.records.columns import Column
from latent_assets.store.records.receipts import Receipt, Sums
from latent_assets.store.records.tables import SampleTable


class PublishedShard(Record):
    """A snapshot's entry for a shard names the versions of its table and of its receipts."""

    name: str
    rows: int
    rejected: int
    content: str
    table: int
    receipts: dict[str, int]
    stamp: str | None = None
    """The table's stamp covers the keys and the labels, which the content does not."""
    caption_content: str | None = None
    other_contents: Annotated[list[str], OMITTED_IF_EMPTY] = []
    """The columns that are computed from partners have these contents."""

    def describes(self, record: SampleTable | Receipt) -> bool:
        """Tell whether this record was published. A lost record's version can be reused."""
        if isinstance(record, Receipt):
            return record.content in (self.content, self.caption_content, *self.other_contents)
        return self.stamp in (None, record.stamp) and record.content == self.content


class Snapshot(Record):
    """A snapshot names the complete set of tables and receipts that readers see."""

    recipe: dict[str, Any]
    classes: list[str]
    columns: list[Column]
    shards: list[PublishedShard]
    statistics: dict[str, Sums]

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)

    @property
    def digest(self) -> str:
        """Identify the snapshot. Its version cannot, since a rebuilt store starts at 1 again."""
        return digest_json(self.model_dump())

    def of_view(self, view: str) -> "Snapshot":
        """Return the snapshot that a recipe with this view as its `image` would have published."""
        recipe = dict(self.recipe)
        views = recipe.pop("views", {})
        if view != MAIN_VIEW:
            recipe["image"] = views[view]
        kept = [column for column in self.columns if column.view == view or column.is_of_captions]
        # A view's columns follow the texts in the whole snapshot, but come first in their own.
        kept.sort(key=lambda column: column.is_of_captions)
        names = {name: split_view(name)[1] for c in kept for name in (c.name, c.statistics)}
        columns = [
            column.model_copy(
                update={"name": names[column.name], "statistics": names[column.statistics]}
            )
            for column in kept
        ]
        shards = [
            shard.model_copy(
                update={"receipts": {names[c.name]: shard.receipts[c.name] for c in kept}}
            )
            for shard in self.shards
        ]
        statistics = {
            new: self.statistics[old] for old, new in names.items() if old in self.statistics
        }
        return Snapshot(
            recipe=recipe,
            classes=self.classes,
            columns=columns,
            shards=shards,
            statistics=statistics,
        )
