"""Writes a shard's columns of text embeddings, once its captions are known."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from latent_assets.pipeline.columns import Output
from latent_assets.pipeline.inference import Engine
from latent_assets.pipeline.job import Job
from latent_assets.store import ColumnWriter, EarlierRows, SampleTable, caption_hash

if TYPE_CHECKING:
    from latent_assets.models.text.runner import Embedding

# Enough to batch those of similar length, and few enough for T5-XXL's to stay under a gigabyte.
_CAPTIONS_AT_ONCE = 256


class TextRows:
    """A sample without a caption gets the empty one's, which is also each column's extra row."""

    def __init__(
        self, job: Job, engine: Engine, shard: str, writers: Mapping[Output, ColumnWriter]
    ) -> None:
        self._job = job
        self._engine = engine
        self._writers = writers
        self.earlier = {o: EarlierRows(job.ledger, o.column, shard) for o in writers}
        self.computed: Counter[Output] = Counter()
        self.precisions: dict[Output, set[str]] = defaultdict(set)

    def write(self, table: SampleTable) -> None:
        texts = [caption or "" for caption in table.all_captions] + [""] * bool(table.keys)
        keys = [*table.keys, "the empty caption"]
        by_model = defaultdict(list)
        for output in self._writers:
            by_model[output.model].append(output)
        for outputs in by_model.values():
            for start in range(0, len(texts), _CAPTIONS_AT_ONCE):
                rows = range(len(texts))[start : start + _CAPTIONS_AT_ONCE]
                new = self._encode(outputs, {texts[row]: keys[row] for row in rows})
                with self._job.timings.timing("write"):
                    for output, row in ((output, row) for output in outputs for row in rows):
                        self._append(output, texts[row], new, is_extra=row == len(table.keys))

    def _encode(self, outputs: Sequence[Output], keys: dict[str, str]) -> dict[str, "Embedding"]:
        lacking = {
            text: key
            for text, key in keys.items()
            if not all(caption_hash(text) in self.earlier[output] for output in outputs)
        }
        new = self._engine.text_runner(outputs[0]).encode(lacking) if lacking else {}
        self._job.timings.add("model", sum(embedding.seconds for embedding in new.values()))
        return new

    def _append(
        self, output: Output, text: str, new: Mapping[str, "Embedding"], is_extra: bool
    ) -> None:
        if embedding := new.get(text):
            is_pooled = output.column.sequence_axis is None
            values = embedding.pooled if is_pooled else embedding.states
            is_truncated = embedding.is_truncated
            self.computed[output] += not is_extra
            self.precisions[output].add(embedding.precision)
        else:
            earlier, content = self.earlier[output], caption_hash(text)
            values, is_truncated = earlier.read(content), earlier.is_truncated(content)
        assert values is not None
        if is_extra:
            self._writers[output].append_extra(values)
        else:
            stats = output.description.statistics_of(values[None])
            self._writers[output].append(values[None], stats, is_truncated=is_truncated)
