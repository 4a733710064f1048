"""The table of shard kinds. A plan refers to them by these names."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import IO, NamedTuple
from zipfile import is_zipfile

from latent_assets.sources.archives import Archives
from latent_assets.sources.contract import ShardSource
from latent_assets.sources.loose import LooseFiles
from latent_assets.sources.names import FileTypes
from latent_assets.sources.origin import SourceContext
from latent_assets.sources.parquet import ParquetFiles, has_footer
from latent_assets.sources.repa import PairedFiles
from latent_assets.sources.tar import has_end_marker, tar_members
from latent_assets.sources.zip import zip_members


class Kind(NamedTuple):
    open: Callable[[SourceContext, Sequence[str]], ShardSource]
    """Takes the shard's files, as paths below the source's root."""
    archive_suffixes: tuple[str, ...] = ()
    has_its_end: Callable[[IO[bytes]], bool | None] = lambda _: True
    """False if a glance shows that an archive is cut short, and None if it cannot tell."""

    @property
    def is_archive(self) -> bool:
        """Whether each file is a shard by itself, and not a sample."""
        return bool(self.archive_suffixes)


LOOSE = "files"
PAIRED = "repa"
PARQUET = "parquet"

KINDS = {
    LOOSE: Kind(LooseFiles),
    PAIRED: Kind(PairedFiles),
    "tar": Kind(partial(Archives, tar_members), (".tar", ".tar.gz", ".tgz"), has_end_marker),
    "zip": Kind(partial(Archives, zip_members), (".zip",), is_zipfile),
    PARQUET: Kind(ParquetFiles, (".parquet",), has_footer),
}


def kind_of(name: str, content: FileTypes) -> str | None:
    return LOOSE if content.includes(name) else archive_kind(name)


def archive_kind(name: str) -> str | None:
    lowered = name.lower()
    return next((k for k, kind in KINDS.items() if lowered.endswith(kind.archive_suffixes)), None)
