"""This module turns a sample table into batches of captions, for the read stage.

An encoder that sees control images gets them here too. They are decoded a second time, because the
captions are known only once the whole shard has been read.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing

import numpy as np

from latent_assets.conventions import CAPTIONS_WITH_CONTROLS, is_control
from latent_assets.errors import SourceUnavailableError
from latent_assets.media import INPUT, Arrays
from latent_assets.media.loading import DecodeRequest, LoadedSample
from latent_assets.pipeline.columns.contract import Batch, ColumnProducer
from latent_assets.pipeline.stages.decode import DecodePool
from latent_assets.sources import Sample, ShardSource
from latent_assets.store import EarlierRows, SampleTable

# This is enough captions to batch by length.
_CAPTIONS_AT_ONCE = 128
_CAPTIONS_WITH_CONTROLS_AT_ONCE = 8
# About ten batches wait between a GPU and the writer. These limits hold for one batch's embeddings,
# if its captions have the usual length, and if they all have the greatest.
_USUAL_BYTES, _MOST_BYTES = 2**27, 2**29

_Earlier = dict[ColumnProducer, EarlierRows]


def caption_batches(
    table: SampleTable,
    columns: _Earlier,
    open_source: Callable[[], ShardSource],
    pool: DecodePool,
    counts_progress: bool = False,
) -> Iterator[Batch]:
    """Yield all of the text columns' rows, in the order of `SampleTable.text_rows`.

    The batches must count the shard's progress if no batches of samples have come before them.
    """
    if not table.keys:
        return
    by_input: dict[str, _Earlier] = defaultdict(dict)
    for producer, rows in columns.items():
        by_input[producer.column.input][producer] = rows
    for name, earlier in by_input.items():
        hashes, texts = table.hashes_of(name), table.text_rows
        shown: dict[int, int] = {}
        size, share = _captions_at_once(earlier), 1 / len(texts)
        if name == CAPTIONS_WITH_CONTROLS:
            size = min(size, _CAPTIONS_WITH_CONTROLS_AT_ONCE)
            for row, (sample, _) in enumerate(texts):
                if sample is not None and not all(hashes[row] in each for each in earlier.values()):
                    shown[row] = sample
        with closing(_controls_of(list(shown.values()), table, open_source, pool)) as controls:
            for start in range(0, len(texts), size):
                batch = Batch(
                    earlier, empty_caption_row=len(table.keys), repeats_samples=not counts_progress
                )
                for row, (sample, caption) in enumerate(texts[start : start + size], start):
                    key = "the empty caption" if sample is None else table.keys[sample]
                    arrays = next(controls) if row in shown else {}
                    text = LoadedSample(
                        key, share, hash=hashes[row], caption=caption, arrays=arrays
                    )
                    batch.add(row, text)
                yield batch
        counts_progress = False


def _captions_at_once(producers: Iterable[ColumnProducer]) -> int:
    usual = most = 0
    for producer in producers:
        column, shape = producer.column, producer.description.shape
        if column.kind == "text" and shape:
            token_bytes = math.prod(filter(None, shape)) * np.dtype(column.dtype).itemsize
            usual += token_bytes * (producer.usual_length() or 0)
            most += token_bytes * column.conventions["max_length"]
    fitting = min(_USUAL_BYTES // max(usual, 1), _MOST_BYTES // max(most, 1))
    return max(min(fitting, _CAPTIONS_AT_ONCE), 1)


def _controls_of(
    rows: list[int], table: SampleTable, open_source: Callable[[], ShardSource], pool: DecodePool
) -> Generator[Arrays, None, None]:
    """Yield each row's cropped controls, by the names of their inputs, in the recipe's order."""

    def requests() -> Iterator[DecodeRequest]:
        # The rows ascend for the first captions, and then again for the further ones.
        samples: Iterator[Sample] = iter(())
        sample, position = None, len(table.keys)
        for row in rows:
            if row < position:
                samples, sample = open_source().samples(), None
            while not sample or sample.key != table.keys[row]:
                if not (sample := next(samples, None)):
                    raise _changed(table.keys[row])
            position = row
            yield DecodeRequest(sample)

    names = list(filter(is_control, table.partner_hashes))
    with closing(pool.load(requests())) as loaded:
        for row, sample in zip(rows, loaded, strict=True):
            if any(sample.partner_hashes.get(n) != table.partner_hashes[n][row] for n in names):
                raise _changed(sample.key)
            views = sample.other_views
            yield {name: views[name].arrays[INPUT] for name in views if is_control(name)}


def _changed(key: str) -> SourceUnavailableError:
    return SourceUnavailableError(f"the files of {key} changed while they were read. Run again.")
