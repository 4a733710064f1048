"""Encodes a shard's captions once they are known, and appends their embeddings to its columns.

A sample without a caption gets the empty one's embedding, which is also each column's extra row.
"""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, NamedTuple

from latent_assets.errors import ModelError
from latent_assets.pipeline.columns import Output
from latent_assets.pipeline.inference import ModelPool, StartedBatch
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.reading import ShardEnd
from latent_assets.pipeline.tasks import Task
from latent_assets.store import ColumnWriter, EarlierRows, SampleTable, caption_hash

if TYPE_CHECKING:
    from latent_assets.models.text.runner import Embedding, EncodedTexts

# This many can be batched by length, and T5-XXL's embeddings of them take half a gigabyte at most.
_CAPTIONS_AT_ONCE = 128


class StartedTexts(NamedTuple):
    """Consecutive captions of a shard are on their way through one text encoder."""

    task: Task
    earlier: dict[Output, EarlierRows]
    """The keys are that encoder's columns."""
    texts: list[str]
    ends_with_extra_row: bool
    wait: "Callable[[], EncodedTexts] | ModelError | None"
    """This is None if every embedding can be carried over."""


def with_texts(
    prepared: PreparedRecipe,
    engine: ModelPool,
    events: Generator[StartedBatch | ShardEnd, None, None],
) -> Generator[StartedBatch | StartedTexts | ShardEnd, None, None]:
    """Start each shard's captions before its end is passed on, so that writing overlaps them."""
    with closing(events):
        for event in events:
            if isinstance(event, ShardEnd) and isinstance(event.outcome, SampleTable):
                yield from _start_captions(prepared, engine, event.task, event.outcome)
            yield event


def append_texts(
    started: StartedTexts, output: Output, new: Mapping[str, "Embedding"], writer: ColumnWriter
) -> int:
    """Append these captions' rows to one column, and return how many were not carried over."""
    earlier, computed = started.earlier[output], 0
    for number, text in enumerate(started.texts, 1):
        if embedding := new.get(text):
            is_pooled = output.column.sequence_axis is None
            values = embedding.pooled if is_pooled else embedding.states
            is_truncated, has_unknown = embedding.is_truncated, embedding.has_unknown_tokens
        else:
            content = caption_hash(text)
            values, is_truncated = earlier.read(content), earlier.is_truncated(content)
            has_unknown = earlier.has_unknown_tokens(content)
        assert values is not None
        if started.ends_with_extra_row and number == len(started.texts):
            writer.append_extra(values)
        else:
            stats = output.description.statistics_of(values[None])
            writer.append(
                values[None], stats, is_truncated=is_truncated, has_unknown_tokens=has_unknown
            )
            computed += embedding is not None
    return computed


def _start_captions(
    prepared: PreparedRecipe, engine: ModelPool, task: Task, table: SampleTable
) -> Iterator[StartedTexts]:
    texts = [caption or "" for caption in table.all_captions] + [""] * bool(table.keys)
    keys = [*table.keys, "the empty caption"]
    by_model: dict[object, dict[Output, EarlierRows]] = defaultdict(dict)
    for output in task.outputs:
        if output.column.is_of_captions:
            by_model[output.model][output] = prepared.earlier_rows(output, task.shard)
    for earlier in by_model.values():
        for start in range(0, len(texts), _CAPTIONS_AT_ONCE):
            if task.failed.is_set():
                return
            part = slice(start, start + _CAPTIONS_AT_ONCE)
            wait = _start_lacking(engine, earlier, dict(zip(texts[part], keys[part], strict=True)))
            yield StartedTexts(task, earlier, texts[part], part.stop >= len(texts), wait)


def _start_lacking(
    engine: ModelPool, earlier: Mapping[Output, EarlierRows], keys_by_text: Mapping[str, str]
) -> "Callable[[], EncodedTexts] | ModelError | None":
    lacking = {
        text: key
        for text, key in keys_by_text.items()
        if not all(caption_hash(text) in rows for rows in earlier.values())
    }
    try:
        return engine.text_runner(next(iter(earlier))).start(lacking) if lacking else None
    except ModelError as error:
        return error
