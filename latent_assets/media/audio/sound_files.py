"""WAV, AIFF, FLAC, Ogg and MP3, through libsndfile, which stops early without a word."""

import io
import re
import warnings
from functools import cache
from typing import Any

from latent_assets.errors import UnreadableError
from latent_assets.media.audio.blocks import Blocks, to_unit_scale

_BLOCK_FRAMES = 2**16
_UNKNOWN_FRAMES = 2**63 - 1
# Programs that write to a pipe cannot go back to the header, and put a huge size there.
_PLACEHOLDER_SIZE = 0x7F00_0000
_SIZE_MISMATCH = re.compile(r"(?:data|SSND|Data Size|Riff size|riff) *: (\d+) \(should be (\d+)\)")
_OGG_PAGE = b"OggS\x00"
_OGG_HEADER_BYTES = 27
_END_OF_OGG_STREAM = 0x4
_MAX_STRAY_BYTES = 1024
_FIRST_PAGE_OF_OGG_STREAM = _OGG_PAGE + b"\x02"
_TAGS = (b"ID3", b"id3 ", b"LIST", b"APETAGEX")
_MORE_MP3 = re.compile(rb"(?:TAG.{125})?(?:\xff[\xe0-\xff]|ID3)", re.DOTALL)
_MAX_MP3_FRAME_BYTES = 2881


class ReadInPartError(Exception):
    """The file is sound, but holds more than libsndfile reads."""

    def __init__(self, container: str) -> None:
        self.container = container


def read_blocks(data: bytes) -> Blocks:
    import soundfile

    source = io.BytesIO(data)
    try:
        file = _forward_only_file()(source)
    except soundfile.LibsndfileError as error:
        yield from _read_rare_wav(data, error.error_string)
        return
    with file:
        frames = 0
        try:
            # Not past the stated length, where FLAC's decoder would stumble over a tag.
            while len(
                block := file.read(min(_BLOCK_FRAMES, file.frames - frames), "float32", True)
            ):
                frames += len(block)
                yield file.samplerate, block.T
        except soundfile.LibsndfileError as error:
            raise UnreadableError(f"cut short or damaged: {error.error_string}") from None
        if _is_cut_short(file, frames, data):
            raise UnreadableError(f"cut short: it ends after {frames / file.samplerate:.2f} s")
        if _has_stale_header(data):
            raise UnreadableError("its header states less sound than the file holds")
        if _has_more(file.format, data, source.tell()):
            raise ReadInPartError(file.format.lower())


@cache
def _forward_only_file() -> Any:
    import soundfile

    class ForwardOnly(soundfile.SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            # Else soundfile seeks after each read, which fails in a FLAC of unknown length.
            return False

    return ForwardOnly


def _is_cut_short(file: Any, frames: int, data: bytes) -> bool:
    sizes = (map(int, match) for match in _SIZE_MISMATCH.findall(file.extra_info))
    # One byte is the padding that many programs leave out.
    if any(found + 1 < stated < _PLACEHOLDER_SIZE for stated, found in sizes):
        return True
    if file.format == "OGG" and not _ends_in_its_last_page(data):
        return True
    is_estimate = file.format == "MP3" and not _states_its_length(data)
    return bool(frames < file.frames < _UNKNOWN_FRAMES) and not is_estimate


def _ends_in_its_last_page(ogg: bytes) -> bool:
    """A page's header ends in a count of segments, which is followed by their sizes."""
    page = ogg[ogg.rfind(_OGG_PAGE) :]
    if len(page) < _OGG_HEADER_BYTES or not page[len(_OGG_PAGE)] & _END_OF_OGG_STREAM:
        return False
    body = _OGG_HEADER_BYTES + page[_OGG_HEADER_BYTES - 1]
    return len(page) >= body + sum(page[_OGG_HEADER_BYTES:body])


def _states_its_length(mp3: bytes) -> bool:
    """Whether its first frame, after any ID3 tag, is a Xing header."""
    tag_size = sum(byte << 7 * n for n, byte in enumerate(mp3[9:5:-1])) if mp3[:3] == b"ID3" else 0
    return bool(re.search(rb"Xing|Info", mp3[tag_size : tag_size + 64]))


def _has_stale_header(data: bytes) -> bool:
    """A recorder that is killed leaves a WAV with the size that it had earlier."""
    if not data.startswith(b"RIFF") or (size := int.from_bytes(data[4:8], "little")) <= 36:
        return False  # libsndfile takes a size of nothing to mean the whole file
    rest = data[8 + size :].strip(b"\0")
    return len(rest) > _MAX_STRAY_BYTES and not rest.startswith(_TAGS)


def _has_more(file_format: str, data: bytes, position: int) -> bool:
    """Files joined end to end, and an MP3 of variable rate whose length was underestimated."""
    if file_format == "OGG":
        return data.count(_FIRST_PAGE_OF_OGG_STREAM) > 1
    is_long = len(data) - position > _MAX_MP3_FRAME_BYTES
    return file_format == "MP3" and is_long and bool(_MORE_MP3.match(data, position))


def _read_rare_wav(data: bytes, refusal: str) -> Blocks:
    """scipy reads integers of over 32 bits, which libsndfile does not."""
    from scipy.io import wavfile

    try:
        with warnings.catch_warnings(action="error"):  # it only warns of a file cut short
            warnings.filterwarnings("ignore", "Chunk .* not understood")
            rate, samples = wavfile.read(io.BytesIO(data))
    except Exception:  # it raises nearly every type on what is no WAV
        raise UnreadableError(f"not audio in a supported format, or damaged: {refusal}") from None
    if samples.size:
        yield rate, to_unit_scale(samples.reshape(len(samples), -1).T)
