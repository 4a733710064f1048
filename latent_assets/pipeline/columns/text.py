"""This producer fills a column with a text encoder's embeddings of the captions.

A sample without a caption gets the empty caption's embedding, which is also the column's extra row.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Final

from latent_assets.media import Modality
from latent_assets.models import TextEncoder
from latent_assets.pipeline.columns.contract import (
    Batch,
    ColumnProducer,
    ComputedRows,
    PendingRows,
    describe_column,
)
from latent_assets.pipeline.columns.model_pool import ModelPool
from latent_assets.recipe import Recipe
from latent_assets.store import ColumnWriter, caption_hash

if TYPE_CHECKING:
    from latent_assets.models.text.runner import Embedding, TextRunner

_STAGE: Final = "text_embeddings"
_USUAL_TOKENS = 40


@dataclass(frozen=True, eq=False)
class TextProducer(ColumnProducer):
    """An encoder with a pooled output has two producers, which share each call of the model."""

    reads_captions = True
    model: TextEncoder

    @property
    def model_call(self) -> Hashable:
        return self.model

    def load(self, models: ModelPool) -> None:
        self._runner(models)

    def usual_length(self) -> int:
        longest = self.column.conventions["max_length"]
        return longest if self.column.conventions["padded"] else min(longest, _USUAL_TOKENS)

    def start(self, batch: Batch, models: ModelPool) -> PendingRows:
        partners = [other for other in batch.earlier if other.model_call is self.model]
        keys_by_text = {sample.caption: sample.key for sample in batch.lacking_in(*partners)}
        if not keys_by_text:
            return lambda: ComputedRows(partial(self._append, batch, {}))
        if self.model not in batch.shared:
            batch.shared[self.model] = cache(self._runner(models).start(keys_by_text))
        encoded = batch.shared[self.model]

        def wait() -> ComputedRows:
            embeddings, usage, seconds = encoded()
            new = {caption_hash(text): embedding for text, embedding in embeddings.items()}
            return ComputedRows(partial(self._append, batch, new), usage, seconds / len(partners))

        return wait

    def _runner(self, models: ModelPool) -> "TextRunner":
        from latent_assets.models.text.runner import TextRunner

        return models.runner(TextRunner, self.model, self)

    def _append(self, batch: Batch, new: Mapping[str, "Embedding"], writer: ColumnWriter) -> int:
        earlier, computed = batch.earlier[self], 0
        for row, content in zip(batch.rows, batch.hashes, strict=True):
            if embedding := new.get(content):
                values = embedding.states if self.column.kind == "text" else embedding.pooled
                is_truncated, has_unknown = embedding.is_truncated, embedding.has_unknown_tokens
            else:
                values, is_truncated = earlier.read(content), earlier.is_truncated(content)
                has_unknown = earlier.has_unknown_tokens(content)
            assert values is not None
            assert batch.empty_caption_row is not None
            if row == batch.empty_caption_row:
                writer.append_extra(values)
                continue
            stats = self.description.statistics_of(values[None])
            flags = {"is_truncated": is_truncated, "has_unknown_tokens": has_unknown}
            if row < batch.empty_caption_row:
                writer.append(values[None], stats, at=None, **flags)
            else:
                writer.append_extra(values, stats, **flags)
            computed += content in new
        return computed


def text_producers(
    recipe: Recipe, modality: Modality, earlier: list[ColumnProducer]
) -> list[ColumnProducer]:
    """Return a producer for each text encoder's hidden states, and one for its pooled output."""
    producers: list[ColumnProducer] = []
    storage, precision = recipe.storage, recipe.precision
    for text in recipe.text:
        model = TextEncoder(text, recipe.strict)
        outputs = {"text": model.description, "text_pooled": model.pooled_description}
        for kind, described in outputs.items():
            if described:
                name = f"{kind}/{text.name}"
                settings = {"storage": storage, "model": described.settings, "precision": precision}
                column = describe_column(name, name, settings, described, view=None)
                producers.append(TextProducer(column, _STAGE, described, precision, model))
    return producers
