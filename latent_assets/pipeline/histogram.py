"""Which buckets the shards that have not been read would fill."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from latent_assets.errors import SourceError
from latent_assets.pipeline.decoders import DecodePool
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.worker import Request

_SHARDS_PROBED = 8
_IMAGES_PROBED = 512


def probe_buckets(
    prepared: PreparedRecipe, shards: Sequence[str], decoders: DecodePool
) -> tuple[Counter[str], bool]:
    """From some samples of a few shards. Also says whether those were all there are."""
    chosen = shards[:: math.ceil(len(shards) / _SHARDS_PROBED) or 1]
    sizes = {shard: prepared.fresh_stamps[shard].source_bytes for shard in shards}
    found: Counter[str] = Counter()
    bytes_seen, is_exact = 0.0, len(chosen) == len(shards)
    count = _IMAGES_PROBED // (len(chosen) or 1)
    for shard in chosen:
        with suppress(SourceError):  # sizing reports it
            samples, share = prepared.source(shard).samples(), 0.0
            # A folder's files are often of one shape. An archive is one file, so it has no stride.
            stride = math.ceil(len(prepared.shards[shard].files) / count) or 1
            some = islice(samples, 0, count * stride, stride)
            for loaded in decoders.load(Request(sample, None) for sample in some):
                share += loaded.share
                if loaded.frame:
                    found[f"{loaded.frame.width}x{loaded.frame.height}"] += 1
            is_whole = stride == 1 and next(samples, None) is None
            bytes_seen += sizes[shard] * (1 if is_whole else share)
            is_exact &= is_whole
    factor = 1 if is_exact else sum(sizes.values()) / (bytes_seen or math.inf)
    return Counter({bucket: round(seen * factor) for bucket, seen in found.items()}), is_exact
