"""This module decodes WAV, AIFF, FLAC, Ogg and MP3 through libsndfile.

libsndfile can stop early without an error, so each clip is checked for truncation.
"""

import io
import re
import warnings
from functools import cache
from typing import Any

from latent_assets.errors import UnreadableError
from latent_assets.media.audio import structure
from latent_assets.media.audio.blocks import Blocks, to_unit_scale

_BLOCK_FRAMES = 2**16
_UNKNOWN_FRAMES = 2**63 - 1
# Programs that write to a pipe cannot seek back to the header, so they leave a huge placeholder.
_PLACEHOLDER_SIZE = 0x7F00_0000
_SIZE_MISMATCH = re.compile(r"(?:data|SSND|Data Size|Riff size|riff) *: (\d+) \(should be (\d+)\)")


class ReadInPartError(Exception):
    """The file is valid, but holds more than libsndfile reads, so FFmpeg must decode it."""

    def __init__(self, container: str) -> None:
        self.container = container


def read_blocks(data: bytes) -> Blocks:
    import soundfile

    if structure.outgrows_its_header(data):
        raise UnreadableError("its header states less sound than the file holds")
    source = io.BytesIO(data)
    try:
        file = _forward_only_file()(source)
    except soundfile.LibsndfileError as error:
        yield from _read_rare_wav(data, error.error_string)
        return
    with file:
        frames = 0
        try:
            # Stop at the stated length, or the FLAC decoder would fail on a trailing tag.
            while len(
                block := file.read(min(_BLOCK_FRAMES, file.frames - frames), "float32", True)
            ):
                frames += len(block)
                yield file.samplerate, block.T
        except soundfile.LibsndfileError as error:
            raise UnreadableError(f"cut short or damaged: {error.error_string}") from None
        if _is_cut_short(file, frames, data):
            raise UnreadableError(f"cut short: it ends after {frames / file.samplerate:.2f} s")
        if file.format == "OGG" and not structure.ends_in_its_last_page(data):
            raise UnreadableError("cut short: its last page is not marked as the stream's end")
        if structure.goes_on(file.format, data, source.tell()):
            raise ReadInPartError(file.format.lower())


@cache
def _forward_only_file() -> Any:
    import soundfile

    class ForwardOnly(soundfile.SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            # Otherwise soundfile seeks after each read, which fails in a FLAC of unknown length.
            return False

    return ForwardOnly


def _is_cut_short(file: Any, frames: int, data: bytes) -> bool:
    sizes = (map(int, match) for match in _SIZE_MISMATCH.findall(file.extra_info))
    # Tolerate one missing byte, since many programs omit the final padding byte.
    if any(found + 1 < stated < _PLACEHOLDER_SIZE for stated, found in sizes):
        return True
    is_estimate = file.format == "MP3" and not structure.states_its_length(data)
    return bool(frames < file.frames < _UNKNOWN_FRAMES) and not is_estimate


def _read_rare_wav(data: bytes, refusal: str) -> Blocks:
    """Read a WAV with scipy, which takes integers of over 32 bits, unlike libsndfile."""
    from scipy.io import wavfile

    try:
        with warnings.catch_warnings(action="error"):  # scipy only warns of truncation.
            warnings.filterwarnings("ignore", "Chunk .* not understood")
            rate, samples = wavfile.read(io.BytesIO(data))
    except Exception:  # scipy raises many exception types on a file that is not a WAV.
        raise UnreadableError(f"not audio in a supported format, or damaged: {refusal}") from None
    if samples.size:
        yield rate, to_unit_scale(samples.reshape(len(samples), -1).T)
