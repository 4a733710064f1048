import tracemalloc
from contextlib import contextmanager

import pyarrow
import pyarrow.parquet

from latent_assets.pipeline import list_recipe_source
from latent_assets.recipe import MemberSettings, load_recipe
from latent_assets.sources import (
    IMAGES,
    KINDS,
    Classes,
    LabelMap,
    SourceContext,
    SourceOptions,
    archive_kind,
)

_POOLS = []


def open_archive(path, label_map=None, **members):
    options = SourceOptions(IMAGES, MemberSettings(**members), label_map and LabelMap(label_map))
    return KINDS[archive_kind(path.name)].open(
        SourceContext(path.parent, options, Classes({""})), [path.name]
    )


def read_archive(path, label_map=None, **members):
    """Return each member's bytes and label by its name."""
    source = open_archive(path, label_map, **members)
    found = {sample.key: sample.read() for sample in source.samples()}
    return {key.partition("/")[2]: (data, source.label(key)) for key, data in found.items()}


def read_source(source, **settings):
    """Return each sample's label and caption by its key, as a run would find them."""
    recipe = load_recipe(None, {"source": str(source), "store": "unused"} | settings)
    listing, found = list_recipe_source(recipe), {}
    for kind, files in listing.files.items():
        shard = KINDS[kind].open(listing.origin, files)
        keys = [sample.key for sample in shard.samples()]
        found |= {key: (shard.label(key), shard.caption(key)) for key in keys}
    return found


@contextmanager
def memory_below(limit):
    """Fail if the block ever holds this many bytes, in Python's objects and Arrow's buffers."""
    usual_pool = pyarrow.default_memory_pool()
    # Arrow crashes if a pool is freed before its buffers.
    _POOLS.append(pool := pyarrow.proxy_memory_pool(usual_pool))
    pyarrow.set_memory_pool(pool)
    tracemalloc.start()
    try:
        yield
        peak = tracemalloc.get_traced_memory()[1] + pool.max_memory()
    finally:
        tracemalloc.stop()
        pyarrow.set_memory_pool(usual_pool)
    assert peak < limit
