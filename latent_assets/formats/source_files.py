"""This module finds the files that a store's rows were encoded from, for an export that shows them.

A file counts as unchanged if it passes the quick check of a run, or else has its old hash.
"""

import os
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

from latent_assets.errors import SourceError, UnreadableError
from latent_assets.hashing import digest_bytes
from latent_assets.pipeline.stored_source import StoredSource, recorded_recipe
from latent_assets.remote import is_url
from latent_assets.sources import Sample, ShardSource
from latent_assets.sources.source_file import SourceFile
from latent_assets.store import SampleTable, Store

_FIX = "Run the recipe again first; or, if the source has moved, name it with --source."


class EncodedFile(NamedTuple):
    path: str | None
    """A sample has no path if it lies in an archive, a table or remote storage."""
    read: Callable[[], bytes]
    """This function is valid only until the iterator advances."""


def encoded_files(store: Store, source: Sequence[str] | None) -> Generator[EncodedFile, None, None]:
    """Yield each row's file, or raise SourceError if an image or a caption has changed since."""
    recipe = recorded_recipe(store, source)
    try:
        found = StoredSource(store, recipe)
    except SourceError as error:
        raise SourceError(f"the trainer lists the source's images, but {error} {_FIX}") from None
    for shard in (shard for shard in store.snapshot.shards if shard.rows):
        table = store.table(shard)
        try:
            files = found.shard(shard.name)
        except KeyError:
            raise _has_changed(table.keys[0]) from None
        yield from _unchanged_files(files, table)
        if not getattr(recipe.captions, "table", None):  # `StoredSource` leaves such a table out.
            for key, caption in zip(table.keys, table.all_captions, strict=True):
                if files.caption(key) != caption:
                    raise _has_changed(f"the caption of {key}")


def _unchanged_files(files: ShardSource, table: SampleTable) -> Iterator[EncodedFile]:
    stored, row = set(table.keys), 0
    for sample in (sample for sample in files.samples() if sample.key in stored):
        if sample.key != table.keys[row]:
            break
        path = _local_path(sample)
        if path and table.file_stamps and sample.stamp == table.file_stamps[row]:
            yield EncodedFile(path, sample.read)
        else:
            try:
                data = sample.read()
            except UnreadableError:
                break
            if digest_bytes(data) != table.hashes[row]:
                break
            yield EncodedFile(path, data.__bytes__)
        row += 1
    if row < len(table.keys):
        raise _has_changed(table.keys[row])


def _local_path(sample: Sample) -> str | None:
    if isinstance(sample.read, SourceFile) and not is_url(sample.read.path):
        return os.path.abspath(sample.read.path)
    return None


def _has_changed(what: str) -> SourceError:
    return SourceError(f"{what} has changed or gone since it was encoded. {_FIX}")
