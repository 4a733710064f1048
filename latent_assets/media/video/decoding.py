"""This module decodes the wanted frames of a picture track, in one pass and in their order.

The decoder gets only the packets that those frames depend on. Interlaced frames are deinterlaced
here, because that takes their neighbours.
"""

from collections.abc import Iterator
from itertools import chain, count, groupby, islice
from typing import TYPE_CHECKING, cast

import numpy as np

from latent_assets.errors import UnreadableError
from latent_assets.media.video.packets import NOT_SHOWN, Flags, PacketIndex, packets_of

if TYPE_CHECKING:
    from av import VideoCodecContext, VideoFrame, VideoStream
    from av.filter import Graph

# Short videos are decoded side by side in the pool's workers, and there threads only cost time.
# The workers behind a long video soon wait for it, so its decoder gets threads.
_MIN_PACKETS_FOR_THREADS = 600
_THREADS = 4
# These decoders can leave out a frame that is not wanted, and to which no other frame refers.
_SKIPPING_DECODERS = ("h264", "hevc")
# FFmpeg's own decoders for these codecs drop the alpha channel.
_DECODERS_WITH_ALPHA = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
_UNKNOWN_FIELD_ORDER, _PROGRESSIVE = 0, 1


class FalseKeyframeError(Exception):
    """A packet is marked as a keyframe, but decoding cannot start there."""


def decode_frames(
    track: "VideoStream", index: PacketIndex, wanted: Flags
) -> Iterator[tuple[int, "VideoFrame"]]:
    """Yield the number and the picture of each wanted frame, from a track that was just opened.

    Raises:
        UnreadableError: A wanted frame is damaged, or one that was decoded before it.
        FalseKeyframeError: The remaining frames must be decoded from the track's start.
    """
    codec = _decoder_of(track)
    needed = wanted.copy()
    is_interlaced = track.codec_context.field_order not in (_UNKNOWN_FIELD_ORDER, _PROGRESSIVE)
    if is_interlaced:
        needed[1:] |= wanted[:-1]
        needed[:-1] |= wanted[1:]
    runs = index.runs_for(needed)
    # A raw stream that was put into a container has its times in the order of decoding.
    has_false_times = track.codec_context.has_b_frames and not index.is_reordered
    if has_false_times:
        runs = [range(index.keyframes[0], len(index.frame_numbers))]
    skips = codec.name in _SKIPPING_DECODERS and not (is_interlaced or has_false_times)
    codec.thread_type = "AUTO"  # type: ignore[assignment]
    codec.thread_count = _THREADS if sum(map(len, runs)) >= _MIN_PACKETS_FOR_THREADS else 1
    frames = _decode_runs(track, codec, index, runs, needed if skips else None)
    frames = _deinterlaced(_renumbered(frames) if has_false_times else frames)

    numbers = map(int, np.flatnonzero(wanted))
    number, previous = next(numbers), None
    for frame in frames:
        assert frame.pts is not None
        while number <= frame.pts:
            if number == frame.pts:
                yield number, frame
            elif previous and not skips:  # Some packets hold no picture, and the last one stays.
                yield number, previous
            else:
                raise _damaged(index, number)
            if (number := next(numbers, NOT_SHOWN)) == NOT_SHOWN:
                return
        previous = frame
    raise _damaged(index, number)


def _decoder_of(track: "VideoStream") -> "VideoCodecContext":
    import av

    codec = track.codec_context
    has_alpha = any(key.lower() == "alpha_mode" for key in track.metadata)
    if has_alpha and _DECODERS_WITH_ALPHA.get(codec.name) in av.codecs_available:
        other = cast(
            "VideoCodecContext", av.CodecContext.create(_DECODERS_WITH_ALPHA[codec.name], "r")
        )
        other.options, other.colorspace = codec.options, codec.colorspace
        other.color_trc, other.color_range = codec.color_trc, codec.color_range
        return other
    return codec


def _decode_runs(
    track: "VideoStream",
    codec: "VideoCodecContext",
    index: PacketIndex,
    runs: list[range],
    needed: Flags | None,
) -> Iterator["VideoFrame"]:
    """Yield the frames of these runs of packets, each with its number as its `pts`.

    If `needed` is given, the decoder may leave out the other frames.
    """
    import av

    def decode(packets: Iterator["av.Packet[VideoStream]"], run: range) -> Iterator["VideoFrame"]:
        for packet, number in zip(packets, index.frame_numbers[run.start :], strict=False):
            packet.pts = int(number)
            if needed is not None:
                codec.skip_frame = "DEFAULT" if needed[number] else "NONREF"
            yield from codec.decode(packet)
        yield from codec.decode(None)
        codec.flush_buffers()

    # Reading past packets is quick, and safer than seeking, which relies on the file's own index.
    packets, position, reached = packets_of(track), 0, 0
    for run in runs:
        is_proven = run.start == index.keyframes[0]
        try:
            for frame in decode(islice(packets, run.start - position, run.stop - position), run):
                if not is_proven and frame.pts != index.frame_numbers[run.start]:
                    raise FalseKeyframeError
                if not (is_proven or (frame.key_frame and not frame.is_corrupt)):
                    raise FalseKeyframeError
                is_proven = True
                if frame.is_corrupt:
                    raise _damaged(index, max(frame.pts or 0, 0))
                if frame.pts != NOT_SHOWN:
                    reached = frame.pts or 0
                    yield frame
        except MemoryError:
            raise
        except av.FFmpegError:
            if is_proven:
                raise _damaged(index, reached) from None
        if not is_proven:
            raise FalseKeyframeError
        position = run.stop


def _damaged(index: PacketIndex, frame: int) -> UnreadableError:
    return UnreadableError(f"damaged: decoding fails near {index.seconds_of(frame):.2f} s")


def _renumbered(frames: Iterator["VideoFrame"]) -> Iterator["VideoFrame"]:
    for number, frame in zip(count(), frames):
        frame.pts = number
        yield frame


def _deinterlaced(frames: Iterator["VideoFrame"]) -> Iterator["VideoFrame"]:
    """Pass frames on, through the filter bwdif from the first interlaced one of each size."""
    for _, alike in groupby(frames, lambda frame: (frame.width, frame.height, frame.format.name)):
        for frame in alike:
            if frame.interlaced_frame:
                yield from _through_bwdif(frame, alike)  # noqa: B031
                break
            yield frame


def _through_bwdif(first: "VideoFrame", rest: Iterator["VideoFrame"]) -> Iterator["VideoFrame"]:
    import av

    graph = filter_graph(first, bwdif="mode=send_frame:deint=interlaced")
    for frame in chain([first], rest, [None]):
        graph.vpush(frame)
        try:
            filtered = graph.vpull()
        except (av.BlockingIOError, av.EOFError):
            continue
        assert filtered.pts is not None
        filtered.pts //= 2  # The filter counts fields.
        yield filtered


def filter_graph(frame: "VideoFrame", **filters: str) -> "Graph":
    """Chain FFmpeg's filters, each given with its options, for frames of this frame's format."""
    import av

    graph = av.filter.Graph()
    graph.threads = 1
    source = graph.add(
        "buffer",
        f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1:"
        f"colorspace={frame.colorspace}:range={frame.color_range}",
    )
    nodes = [graph.add(name, options) for name, options in filters.items()]
    graph.link_nodes(source, *nodes, graph.add("buffersink")).configure()
    return graph
