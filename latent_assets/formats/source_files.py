"""This module finds the files that a store's rows were encoded from, for an export that shows them.

A file counts as unchanged if it passes the quick check of a run, or else has its old hash.
"""

import os
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

from latent_assets.errors import RecipeError, SourceError, UnreadableError
from latent_assets.hashing import digest_bytes
from latent_assets.media.loading import hash_with_partners
from latent_assets.pipeline.preparation import list_recipe_source
from latent_assets.pipeline.sharding import present_shards
from latent_assets.pipeline.stored_source import SOURCE_FIX, has_changed, recorded_recipe
from latent_assets.pipeline.trials import open_planned_shard
from latent_assets.remote import is_url
from latent_assets.sources import Sample, ShardSource, findings_of
from latent_assets.sources.source_file import SourceFile
from latent_assets.store import Ledger, SampleTable, Store


class EncodedFile(NamedTuple):
    path: str | None
    """A sample has no path if it lies in an archive, a table or remote storage."""
    read: Callable[[], bytes]
    """This function is valid only until the iterator advances."""


def encoded_files(store: Store, source: Sequence[str] | None) -> Generator[EncodedFile, None, None]:
    """Yield each row's file, or raise SourceError if an image, a partner or a caption changed."""
    try:
        # `StoredSource` would leave out the recipe's tables, in which the captions may be.
        listing = list_recipe_source(recorded_recipe(store, source), quiet=True)
    except (SourceError, RecipeError) as error:
        raise SourceError(
            f"the trainer lists the source's images, but {error} {SOURCE_FIX}"
        ) from None
    planned = present_shards(Ledger(store.path).planned_shards(), listing)
    for shard in (shard for shard in store.snapshot.shards if shard.rows):
        table = store.table(shard)
        if shard.name not in planned:
            raise has_changed(table.keys[0])
        files = open_planned_shard(listing.origin, planned[shard.name])
        yield from _unchanged_files(files, table)
        _require_same_captions(files, table)


def _unchanged_files(files: ShardSource, table: SampleTable) -> Iterator[EncodedFile]:
    stored = set(table.keys)
    samples = (sample for sample in files.samples() if sample.key in stored)
    for row, (key, sample) in enumerate(zip_longest(table.keys, samples)):
        if sample is None or sample.key != key:
            raise has_changed(key)
        path = _local_path(sample)
        if path and table.file_stamps and sample.stamp == table.file_stamps[row]:
            yield EncodedFile(path, sample.read)
        else:
            yield EncodedFile(path, partial(bytes, _checked_bytes(sample, table, row)))


def _checked_bytes(sample: Sample, table: SampleTable, row: int) -> bytes:
    """Return the sample's bytes, once it and its partners have shown their stored hashes."""
    try:
        data = sample.read()
    except UnreadableError:
        raise has_changed(sample.key) from None
    if digest_bytes(data) != table.hashes[row]:
        raise has_changed(sample.key)
    if sample.partners and _hash_of_files(sample, table.hashes[row]) != table.file_hashes[row]:
        raise has_changed(f"the mask or a control of {sample.key}")
    return data


def _hash_of_files(sample: Sample, own_hash: str) -> str | None:
    try:
        hashes = {name: digest_bytes(read()) for name, read in sample.partners.items()}
    except UnreadableError:
        return None
    return hash_with_partners(own_hash, hashes)


def _require_same_captions(files: ShardSource, table: SampleTable) -> None:
    further = findings_of(files).further_captions
    for row, (key, first) in enumerate(zip(table.keys, table.all_captions, strict=True)):
        stored = [first or "", *(table.further_captions[row] if table.further_captions else ())]
        if [files.caption(key) or "", *further.get(key, ())] != stored:
            raise has_changed(f"the caption of {key}")


def _local_path(sample: Sample) -> str | None:
    if isinstance(sample.read, SourceFile) and not is_url(sample.read.path):
        return os.path.abspath(sample.read.path)
    return None
