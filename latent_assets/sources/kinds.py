"""The table of shard kinds. A plan refers to them by these names."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from latent_assets.sources.classes import Classes
from latent_assets.sources.contract import ShardSource
from latent_assets.sources.loose import LooseFiles
from latent_assets.sources.names import IMAGE_SUFFIXES
from latent_assets.sources.tar import TarArchives


class Kind(NamedTuple):
    suffixes: tuple[str, ...]
    open: Callable[[Path, Sequence[str], Classes], ShardSource]
    """Takes the source's root, the shard's files below it, and the class folders."""


# The one kind whose files are samples. A file of any other kind is a shard by itself.
LOOSE = "files"

KINDS = {
    LOOSE: Kind(IMAGE_SUFFIXES, LooseFiles),
    "tar": Kind((".tar", ".tar.gz", ".tgz"), lambda root, files, _: TarArchives(root, files)),
}


def kind_of(name: str) -> str | None:
    lowered = name.lower()
    return next((kind for kind, entry in KINDS.items() if lowered.endswith(entry.suffixes)), None)
