"""This module passes decoded frames through FFmpeg's filters, such as the deinterlacer."""

from collections.abc import Iterator
from itertools import chain, groupby
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from av import VideoFrame
    from av.filter import Graph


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


def deinterlaced(frames: Iterator["VideoFrame"], first_field: str | None) -> Iterator["VideoFrame"]:
    """Yield one whole picture for each frame, with its `pts`.

    A frame that is not marked as interlaced stays as it is. But codecs such as VP9 mark no frame,
    so the container's `first_field` holds for all frames if the first one has no mark.
    """
    import av

    for _, alike in groupby(frames, lambda frame: (frame.width, frame.height, frame.format.name)):
        first = next(alike)
        marking = first_field if first_field and not first.interlaced_frame else "auto"
        graph = filter_graph(first, setfield=marking, bwdif="mode=send_frame:deint=interlaced")
        for frame in chain([first], alike, [None]):
            graph.vpush(frame)
            try:
                filtered = graph.vpull()
            except (av.BlockingIOError, av.EOFError):  # The filter waits for the next frame.
                continue
            assert filtered.pts is not None
            filtered.pts //= 2  # The filter counts fields.
            yield filtered
