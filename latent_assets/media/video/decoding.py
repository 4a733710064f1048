"""This module decodes the wanted frames of a picture track, in one pass and in their order.

The decoder gets only the packets that those frames depend on. Each packet is labelled with the
number of its frame, so every decoded frame has that number as its `pts`.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, cast

import numpy as np

from latent_assets.errors import UnreadableError
from latent_assets.media.video.filters import deinterlaced
from latent_assets.media.video.packets import NOT_SHOWN, Flags, PacketIndex, packets_of
from latent_assets.media.video.timeline import Integers

if TYPE_CHECKING:
    from av import Packet, VideoCodecContext, VideoFrame, VideoStream

Frames = Iterator["VideoFrame"]

# Short videos are decoded side by side in the pool's workers, and there threads only cost time.
# The workers behind a long video soon wait for it, so its decoder gets threads.
_MIN_PACKETS_FOR_THREADS = 600
_THREADS = 4
# These decoders can leave out a frame that is not wanted, and to which no other frame refers.
_SKIPPING_DECODERS = ("h264", "hevc")
# FFmpeg's own decoders for these codecs drop the alpha channel.
_DECODERS_WITH_ALPHA = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
_MAX_FRAMES_HELD_BACK = 16


class RestartError(Exception):
    """Decoding has found a false keyframe or interlacing, and must start again with `index`."""

    def __init__(self, index: PacketIndex) -> None:
        self.index = index


def decode_frames(
    track: "VideoStream", index: PacketIndex, wanted: Flags
) -> Iterator[tuple[int, "VideoFrame"]]:
    """Yield the number and the picture of each wanted frame, from a track that was just opened.

    Raises:
        UnreadableError: A wanted frame is damaged, or one that was decoded before it.
        RestartError: The remaining frames must be decoded with another index.
    """
    from av.codec.context import Flags as CodecFlags

    codec, needed = _decoder_of(track), wanted.copy()
    # Without this flag, the decoder keeps a left edge that the stream asks it to crop off.
    codec.flags |= CodecFlags.unaligned
    if index.is_interlaced:  # The deinterlacer looks at the frames before and after.
        needed[1:] |= wanted[:-1]
        needed[:-1] |= wanted[1:]
    # A raw stream that was put into a container has its times in the order of decoding.
    has_false_times = track.codec_context.has_b_frames and not index.is_reordered
    if has_false_times:
        runs = [range(index.keyframes[0], len(index.frame_numbers))]
    else:
        runs = index.runs_for(needed)
    skips = codec.name in _SKIPPING_DECODERS and not (index.is_interlaced or has_false_times)
    codec.thread_type = "AUTO"
    codec.thread_count = _THREADS if sum(map(len, runs)) >= _MIN_PACKETS_FOR_THREADS else 1

    frames = _decode_runs(track, codec, index, runs, needed if skips else None)
    if has_false_times:
        frames = _renumbered(frames, index.frame_numbers[index.frame_numbers != NOT_SHOWN])
    frames = _undamaged(frames, index)
    if index.is_interlaced:
        frames = deinterlaced(frames, index.first_field)
    return _pick(frames, index, wanted, fills_gaps=not skips)


def _decoder_of(track: "VideoStream") -> "VideoCodecContext":
    import av

    codec = track.codec_context
    has_alpha = any(key.lower() == "alpha_mode" for key in track.metadata)
    name = _DECODERS_WITH_ALPHA.get(codec.name)
    if not (has_alpha and name and name in av.codecs_available):
        return codec
    other = cast("VideoCodecContext", av.CodecContext.create(name, "r"))
    other.options, other.colorspace = codec.options, codec.colorspace
    other.color_trc, other.color_range = codec.color_trc, codec.color_range
    return other


def _decode_runs(
    track: "VideoStream",
    codec: "VideoCodecContext",
    index: PacketIndex,
    runs: list[range],
    needed: Flags | None,
) -> Frames:
    """Yield the shown frames of these runs. With `needed`, others may be left out."""
    import av

    # Reading past packets is quick, and safer than seeking, which relies on the file's own index.
    packets, position, reached = packets_of(track), 0, 0
    for run in runs:
        of_run = islice(packets, run.start - position, run.stop - position)
        numbers, position = index.frame_numbers[run.start : run.stop], run.stop
        has_started = run.start == index.keyframes[0]
        try:
            for frame in _decode(codec, zip(of_run, numbers, strict=False), needed):
                if not (has_started or (frame.key_frame and frame.pts == numbers[0])):
                    break
                has_started = True
                if frame.interlaced_frame and not index.is_interlaced:
                    raise RestartError(replace(index, is_interlaced=True))
                if frame.pts != NOT_SHOWN:
                    reached = _number_of(frame)
                    yield frame
        except MemoryError:
            raise
        except av.FFmpegError:
            if has_started:
                raise _damaged(index, reached) from None
        if not has_started:
            raise RestartError(index.with_only_the_first_keyframe())


def _decode(
    codec: "VideoCodecContext",
    numbered: Iterable[tuple["Packet[VideoStream]", int]],
    needed: Flags | None,
) -> Frames:
    """Yield the frames of one run of packets, and leave the decoder ready for another run."""
    for packet, number in numbered:
        packet.pts = int(number)
        if needed is not None:
            codec.skip_frame = "DEFAULT" if number != NOT_SHOWN and needed[number] else "NONREF"
        yield from codec.decode(packet)
    yield from codec.decode(None)
    codec.flush_buffers()


def _renumbered(frames: Frames, numbers: Integers) -> Frames:
    for frame, number in zip(frames, numbers, strict=False):
        frame.pts = int(number)
        yield frame


def _undamaged(frames: Frames, index: PacketIndex) -> Frames:
    """Pass each frame on once the frames that it may refer to have proved to be undamaged.

    The decoder marks only the damaged frame, and B-frames that copy from it come out before it.
    """
    latest, held = index.latest_references(), deque["VideoFrame"]()
    for frame in frames:
        if frame.is_corrupt:
            raise _damaged(index, _number_of(frame))
        held.append(frame)
        while held and (
            latest[_number_of(held[0])] <= _number_of(frame) or len(held) > _MAX_FRAMES_HELD_BACK
        ):
            yield held.popleft()
    yield from held


def _pick(
    frames: Frames, index: PacketIndex, wanted: Flags, fills_gaps: bool
) -> Iterator[tuple[int, "VideoFrame"]]:
    """Yield the wanted frames with their numbers, and stop after the last one.

    Some packets hold no picture, such as VP8's hidden frames. With `fills_gaps`, the picture before
    such a packet stands for it, as it does in a player.
    """
    previous, frame = None, next(frames, None)
    for number in map(int, np.flatnonzero(wanted)):
        while frame and _number_of(frame) < number:
            previous, frame = frame, next(frames, None)
        if frame and _number_of(frame) == number:
            yield number, frame
        elif previous and fills_gaps and (frame or _number_of(previous) == number - 1):
            yield number, previous
        else:
            raise _damaged(index, number)


def _number_of(frame: "VideoFrame") -> int:
    return frame.pts or 0


def _damaged(index: PacketIndex, frame: int) -> UnreadableError:
    return UnreadableError(f"damaged: decoding fails near {index.seconds_of(frame):.2f} s")
