"""This module names the members of tar and zip archives, and opens an archive inside another."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO

from latent_assets.errors import SourceError, UnreadableError
from latent_assets.sources import file_types
from latent_assets.sources.contract import BrokenArchiveError, Extent, Member, read_failure
from latent_assets.sources.paths import SourcePath, key_parts, open_seekable
from latent_assets.sources.placeholders import START_BYTES, why_not_its_format
from latent_assets.sources.streams import spooled, stream_of
from latent_assets.sources.tar import TAR_SUFFIXES, tar_members
from latent_assets.sources.zip import ZIP_SUFFIXES, zip_members

MemberReader = Callable[[IO[bytes]], Iterator[Member]]

_READERS: dict[str, MemberReader] = {
    **dict.fromkeys(TAR_SUFFIXES, tar_members),
    **dict.fromkeys(ZIP_SUFFIXES, zip_members),
}
ARCHIVE_SUFFIXES = tuple(_READERS)


def reader_of(name: str) -> MemberReader | None:
    return next((read for end, read in _READERS.items() if name.lower().endswith(end)), None)


def without_archive_suffix(name: str) -> str:
    return next((name[: -len(end)] for end in _READERS if name.lower().endswith(end)), name)


def is_class_archive(name: str) -> bool:
    """Tell whether an archive is named for a synset, as each of ImageNet's classes is."""
    stem = without_archive_suffix(name)
    return stem != name and bool(file_types.SYNSET.fullmatch(stem))


def named_members(
    members: Iterator[Member], opens_inner: Callable[[str], bool] = lambda _: False
) -> Iterator[Member]:
    """Yield the members under plain names, without clutter.

    An inner archive for whose name `opens_inner` is true counts as a folder of its members.
    """
    for member in members:
        *folders, name = member.name.split("/")
        if file_types.is_clutter_file(name):
            continue
        path = "/".join([*(folder for folder in folders if folder != "."), name])
        read_inner = reader_of(name)
        if not (read_inner and member.read and opens_inner(path)):
            yield member._replace(name=path)
            continue
        with _naming_faults(path), _inner_file(member.read(), read_inner) as file:
            for inner in named_members(read_inner(file)):
                read = partial(_inner_chunks, path, inner.read) if inner.read else None
                locate = None
                if member.locate and inner.locate:
                    locate = partial(_inner_extent, member.locate, inner.locate)
                yield Member(f"{path}/{inner.name}", inner.size, read, locate)


def _inner_extent(locate_archive: Callable[[], Extent], locate: Callable[[], Extent]) -> Extent:
    extent = locate()
    return extent._replace(start=locate_archive().start + extent.start)


def _inner_chunks(archive: str, read: Callable[[], Iterator[bytes]]) -> Iterator[bytes]:
    try:
        yield from read()
    except BrokenArchiveError as error:
        raise BrokenArchiveError(f"{archive}: {error}") from error


@contextmanager
def _naming_faults(archive: str) -> Iterator[None]:
    try:
        yield
    except (BrokenArchiveError, UnreadableError) as error:
        raise BrokenArchiveError(f"{archive}: {error}") from error


@contextmanager
def _inner_file(chunks: Iterator[bytes], read_inner: MemberReader) -> Iterator[IO[bytes]]:
    if read_inner is tar_members:
        yield stream_of(chunks)
        return
    with spooled(chunks) as file:  # A zip's directory is at its end.
        yield file


@contextmanager
def open_archive(path: SourcePath) -> Iterator[IO[bytes]]:
    """Open an archive or a Parquet file. Turn each fault in the block into a `SourceError`."""
    try:
        with open_seekable(path) as file:
            try:
                yield file
            except BrokenArchiveError as error:
                file.seek(0)
                problem = why_not_its_format(file.read(START_BYTES), str(path))
                damage = f"is cut short or damaged ({error}). Replace it or remove it."
                raise SourceError(f"{path} {problem or damage}") from error
    except OSError as error:
        raise read_failure(path, error) from error


def split_at_archive(path: SourcePath) -> tuple[SourcePath, str] | None:
    """Split a path that leads into an archive, as `labels.zip/a.csv` does, at that archive."""
    for above in path.parents:
        if reader_of(above.parts[-1]) and above.exists() and not above.is_dir():
            return above, "/".join(key_parts(path)[len(above.parts) :])
    return None


@contextmanager
def open_file_or_member(path: SourcePath) -> Iterator[IO[bytes]]:
    """Open a file, whose path may lead into an archive."""
    archive, name = split_at_archive(path) or (path, None)
    with open_archive(archive) as file:
        read_members = reader_of(archive.parts[-1])
        if not (name and read_members):
            yield file
            return
        for member in named_members(read_members(file)):
            if member.name == name:
                try:
                    with spooled(member.chunks()) as copy:
                        yield copy
                except UnreadableError as reason:
                    raise SourceError(f"cannot read {path}: {reason}.") from None
                return
        raise SourceError(f"{archive} has no member {name}. Check the path in the recipe.")
