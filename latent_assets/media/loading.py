"""This module reads, hashes and decodes samples, usually in a process of the decode stage's pool.

It lies outside `pipeline`, so that such a process starts without importing the store or the stages.
"""

import io
import time
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from latent_assets.conventions import MAIN_VIEW, is_partner
from latent_assets.errors import SourceError, UnreadableError
from latent_assets.hashing import digest_bytes, digest_json, digest_stream
from latent_assets.media.contract import (
    INPUT,
    Arrays,
    ClipLoader,
    CropBox,
    Decoded,
    Loader,
    naming_the_partner,
)
from latent_assets.processes import Channel, DiedError
from latent_assets.remote import concurrently
from latent_assets.sources import Sample, stamp_as_read

MEMORY_FIX = "Run again with a lower `num_workers`, or remove the file."


class DecodeRequest(NamedTuple):
    sample: Sample
    known_hash: str | None = None
    """Files with this hash are known to decode, and are decoded only for `views_needed`."""
    views_needed: Collection[str] = ()
    without_pixels: bool = False
    """A forecast sets this flag, so that a video's clips are found but not decoded."""


class LoadedSample(NamedTuple):
    """A loaded sample has its hash, or else the reason for its rejection."""

    key: str
    """This is the key of the sample's file, to which a clip's key adds `start`."""
    share: float = 0.0
    """The sample makes up this share of its shard's bytes."""
    stamp: str = ""
    hash: str = ""
    arrays: Arrays = {}  # noqa: RUF012
    """The main view has these arrays, unless it did not have to be decoded."""
    caption: str = ""
    """Only a batch of captions sets the caption."""
    would_differ: str | None = None
    crop_box: CropBox | None = None
    clip_seconds: float | None = None
    rejection: str | None = None
    seconds_reading: float = 0.0
    seconds_decoding: float = 0.0
    other_views: Mapping[str, Decoded] = {}
    is_known: bool = False
    """An earlier sample table has the facts about this file, so some views were not decoded."""
    file_hash: str = ""
    """A clip, or a sample with partners, has the hash of all the files that it was read from."""
    partner_hashes: Mapping[str, str] = {}
    start: int | None = None
    clip_frames: int | None = None

    @staticmethod
    def of(sample: Sample, **findings: Any) -> "LoadedSample":
        return LoadedSample(sample.key, sample.share, stamp_as_read(sample), **findings)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [array.shape for array in self.arrays.values()]

    def in_view(self, view: str) -> "LoadedSample":
        """Return the sample with the arrays, the crop box and the hash of one view or partner."""
        if not self.other_views and view == MAIN_VIEW:
            return self
        main = Decoded(self.arrays, frame=self.crop_box)
        arrays, _, box = {MAIN_VIEW: main, **self.other_views}.get(view, Decoded({}))
        content = self.partner_hashes.get(view, self.hash)
        return self._replace(arrays=arrays, crop_box=box, other_views={}, hash=content)


def load_samples(requests: Sequence[DecodeRequest], loader: Loader) -> list[LoadedSample]:
    """Read, hash and decode the samples in this process. A video may give several."""
    return [sample for part in load_in_parts(requests, loader) for sample in part]


def load_in_parts(
    requests: Sequence[DecodeRequest], loader: Loader
) -> Iterator[list[LoadedSample]]:
    """Yield all samples as one part, except that each clip is a part, to bound the memory."""
    if isinstance(loader, ClipLoader):
        for request in requests:
            yield from ([clip] for clip in _load_clips(request, loader))
    elif requests and requests[0].sample.is_remote:
        started = time.perf_counter()
        fetched = list(concurrently(_fetched, requests))
        waited = (time.perf_counter() - started) / len(requests)
        results = (_load(request, loader) for request in fetched)
        yield [each._replace(seconds_reading=each.seconds_reading + waited) for each in results]
    else:
        yield [_load(request, loader) for request in requests]


def _fetched(request: DecodeRequest) -> DecodeRequest:
    """Download a sample's files. An unreadable one is left for `_load`, which rejects it."""

    def fetch(read: Callable[[], bytes]) -> Callable[[], bytes]:
        return partial(bytes, read())

    sample = request.sample
    with suppress(UnreadableError):
        sample = replace(
            sample,
            read=fetch(sample.read),
            read_partner=sample.read_partner and fetch(sample.read_partner),
            partners={name: fetch(read) for name, read in sample.partners.items()},
        )
    return request._replace(sample=sample)


def _load(request: DecodeRequest, loader: Loader) -> LoadedSample:
    sample, started = request.sample, time.perf_counter()
    try:
        files = [sample.read()]
        content = digest_bytes(files[0])
        if sample.read_partner:
            files.append(sample.read_partner())
            content = digest_bytes((content + digest_bytes(files[1])).encode())
        of_partners = {}
        for name in loader.partners:
            with naming_the_partner(name):
                files.append(sample.partners[name]())
            of_partners[name] = digest_bytes(files[-1])
        file_hash = hash_with_partners(content, of_partners) if of_partners else ""
        read = time.perf_counter()
        is_known = (file_hash or content) == request.known_hash
        if is_known and not request.views_needed:
            return LoadedSample.of(sample, is_known=True, seconds_reading=read - started)
        views = loader.load_views(*files, views=request.views_needed if is_known else None)
    except UnreadableError as reason:
        return LoadedSample.of(sample, rejection=str(reason))
    except MemoryError:
        raise _too_little_memory(sample) from None
    would_differ = next((each.would_differ for each in views.values() if each.would_differ), None)
    arrays, _, crop_box = views.pop(MAIN_VIEW, Decoded({}))
    # A partner's pixels follow from its file and from the shape to which its target had it cut.
    partner_hashes = {
        name: digest_json([of_partners.get(name, content), decoded.arrays[INPUT].shape])
        for name, decoded in views.items()
        if is_partner(name)
    }
    return LoadedSample.of(
        sample,
        hash=content,
        file_hash=file_hash,
        partner_hashes=partner_hashes,
        is_known=is_known,
        arrays=arrays,
        other_views=views,
        would_differ=would_differ,
        crop_box=crop_box,
        clip_seconds=loader.clip_seconds(arrays),
        seconds_reading=read - started,
        seconds_decoding=time.perf_counter() - read,
    )


def hash_with_partners(own_hash: str, partner_hashes: Mapping[str, str]) -> str:
    """Return the hash of all of a sample's files, which a sample table has in `file_hashes`."""
    return digest_json([own_hash, partner_hashes])


def _load_clips(request: DecodeRequest, loader: ClipLoader) -> Iterator[LoadedSample]:
    """Yield a file's clips. A fault ends them with a rejection, and the earlier clips stay."""
    sample, started = request.sample, time.perf_counter()
    try:
        with sample.open() if sample.open else io.BytesIO(sample.read()) as file:
            file_hash = digest_stream(file)
            reading = time.perf_counter() - started
            if file_hash == request.known_hash and not request.views_needed:
                yield LoadedSample.of(sample, is_known=True, seconds_reading=reading)
                return
            file.seek(0)
            started = time.perf_counter()
            found = loader.clips(file, sample.key, request.without_pixels)
            for (arrays, would_differ, crop_box), start, clips in found:
                frames = len(arrays[INPUT])
                yield LoadedSample.of(
                    replace(sample, share=sample.share / clips),
                    hash=digest_json([file_hash, start, frames]),
                    file_hash=file_hash,
                    start=start,
                    clip_frames=frames,
                    arrays=arrays,
                    would_differ=would_differ,
                    crop_box=crop_box,
                    seconds_reading=reading,
                    seconds_decoding=time.perf_counter() - started,
                )
                reading, started = 0.0, time.perf_counter()
    except UnreadableError as reason:
        yield LoadedSample.of(sample, rejection=str(reason))
    except MemoryError:
        raise _too_little_memory(sample) from None


def _too_little_memory(sample: Sample) -> SourceError:
    return SourceError(f"there is too little memory to decode {sample.key}. {MEMORY_FIX}")


def serve() -> None:
    """Run a worker process, which answers each call with its parts, and then None or an error."""
    parent = Channel.to_parent()
    with suppress(DiedError):
        while True:
            arguments = parent.receive()
            try:
                for part in load_in_parts(*arguments):
                    parent.send(part)
            except Exception as error:
                error.add_note(traceback.format_exc())  # Pickling drops the traceback.
                parent.send(error)
            else:
                parent.send(None)
