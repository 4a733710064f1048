"""This module estimates what shards hold, from a few samples of a few of them.

Only reading a whole shard tells an archive's rows, the clips' lengths or the images' buckets.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from latent_assets.errors import SourceError
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.shard_state import WriteTask
from latent_assets.pipeline.stages.decode import DecodePool, DecodeRequest

_SHARDS_PROBED = 8
_SAMPLES_COUNTED = 256
_SEQUENCES_DECODED = 4
_IMAGES_DECODED_IN_ALL = 512


class Contents(NamedTuple):
    rows: float
    steps: float
    """The rows' moments have this length in all, if they are sequences."""
    buckets: Mapping[str, float]
    is_exact: bool = True

    def scaled(self, factor: float) -> "Contents":
        buckets = {name: count * factor for name, count in self.buckets.items()}
        return Contents(self.rows * factor, self.steps * factor, buckets, is_exact=False)


def total_of(parts: Collection[Contents]) -> Contents:
    buckets: Counter[str] = Counter()
    for part in parts:
        buckets.update(part.buckets)
    rows, steps = sum(part.rows for part in parts), sum(part.steps for part in parts)
    return Contents(rows, steps, buckets, all(part.is_exact for part in parts))


def estimate_contents(
    prepared: PreparedRecipe,
    tasks: Sequence[WriteTask],
    pool: DecodePool,
    bucketed: Collection[str],
) -> tuple[dict[WriteTask, Contents], dict[str, SourceError]]:
    """Return each task's contents, and the error of each shard that could not be probed.

    Buckets are counted only in the shards that `bucketed` names.
    """
    is_sequence = prepared.modality.image_size is None
    unknown = [
        t for t in tasks if t.rows is None or (is_sequence and t.rows) or t.shard in bucketed
    ]
    chosen = unknown[:: math.ceil(len(unknown) / _SHARDS_PROBED) or 1]
    probed, broken = {}, {}
    for task in chosen:
        try:
            if bucketed:
                probed[task] = _probe(prepared, task, _IMAGES_DECODED_IN_ALL // len(chosen), pool)
            elif is_sequence:
                probed[task] = _probe(prepared, task, _SEQUENCES_DECODED, pool)
            else:
                probed[task] = _probe(prepared, task, _SAMPLES_COUNTED, None)
        except SourceError as error:
            broken[task.shard] = error
    seen = total_of(probed.values())
    bytes_seen = sum(task.stamp.source_bytes for task in probed) or 1
    contents = {task: Contents(task.rows or 0, 0, Counter()) for task in tasks}
    for task in unknown:
        found = probed.get(task) or seen.scaled(task.stamp.source_bytes / bytes_seen)
        contents[task] = found._replace(rows=task.rows or found.rows)
    return contents, broken


def _probe(
    prepared: PreparedRecipe, task: WriteTask, count: int, pool: DecodePool | None
) -> Contents:
    """Judge a shard by `count` samples and their share of its bytes. A `pool` decodes them."""
    samples = prepared.source(task.shard).samples()
    # Neighbouring files are often alike, so loose ones are taken from all over the shard.
    stride = math.ceil(len(prepared.shards[task.shard].files) / count) or 1
    some = islice(samples, 0, count * stride, stride)
    shares, steps, buckets = [], 0, Counter[str]()
    if pool is None:
        shares = [sample.share for sample in some]
    else:
        for loaded in pool.load(map(DecodeRequest, some)):
            shares.append(loaded.share)
            if loaded.arrays:
                steps += prepared.modality.latent_steps(loaded.arrays, prepared.moments.conventions)
            if box := loaded.crop_box:
                buckets[f"{box.width}x{box.height}"] += 1
    found = Contents(len(shares), steps, buckets)
    is_whole = stride == 1 and next(samples, None) is None
    return found if is_whole else found.scaled(1 / (sum(shares) or 1))
