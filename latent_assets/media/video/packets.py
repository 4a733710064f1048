"""This module reads a track's packets without decoding them, to learn when each frame is shown.

A header's rate and frame count are often wrong, so they are not used. The index takes a few bytes
for each frame, and also tells which packets the wanted frames depend on.
"""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from latent_assets.errors import UnreadableError
from latent_assets.media.video.timeline import Integers

if TYPE_CHECKING:
    from av import Packet, VideoStream

Flags = NDArray[np.bool_]

NOT_SHOWN = -1
MAX_HOURS = 24
MAX_FRAMES = 10_000_000
# A shorter gap between wanted frames is decoded, which costs little more than a restart.
_MIN_PACKETS_SKIPPED = 16
# The keys are FFmpeg's field orders, and the values say whether the top or bottom field is first.
_FIRST_FIELDS = {2: "tff", 3: "bff", 4: "tff", 5: "bff"}
# Discs hold progressive films in these codecs' interlaced streams, so only the frames can tell.
_CODECS_OF_DISCS = ("mpeg2video", "vc1")


@dataclass(frozen=True)
class PacketIndex:
    """Packets are numbered in the file's order, and frames in the order in which they are shown.

    Attributes:
        times: The presentation time of each frame, rising strictly.
        time_base: The unit of `times`, in seconds.
        frame_numbers: The frame of each packet, or `NOT_SHOWN`, as for one that an edit hides.
        keyframes: The packets at which decoding can start.
        keyframe_times: The presentation times of those packets.
        is_reordered: Whether the times say that some frames are stored before earlier ones.
        is_interlaced: Whether the container says so, or decoding has met an interlaced frame.
        first_field: "tff" or "bff" if the container says that the frames are interlaced.
    """

    times: Integers
    time_base: Fraction
    frame_numbers: Integers
    keyframes: Integers
    keyframe_times: Integers
    is_reordered: bool
    is_interlaced: bool = False
    first_field: str | None = None

    def seconds_of(self, frame: int) -> float:
        return float(int(self.times[frame] - self.times[0]) * self.time_base)

    def with_only_the_first_keyframe(self) -> "PacketIndex":
        return replace(self, keyframes=self.keyframes[:1], keyframe_times=self.keyframe_times[:1])

    def latest_references(self) -> Integers:
        """Return for each frame the latest one that is stored no later, to which it may refer."""
        is_shown, latest = self.frame_numbers != NOT_SHOWN, np.empty_like(self.times)
        latest[self.frame_numbers[is_shown]] = np.maximum.accumulate(self.frame_numbers)[is_shown]
        return latest

    def runs_for(self, wanted: Flags) -> list[range]:
        """Return the runs of packets that decode the wanted frames. Each starts at a keyframe."""
        packets = np.flatnonzero((self.frame_numbers != NOT_SHOWN) & wanted[self.frame_numbers])
        groups = self.keyframes.searchsorted(packets, "right") - 1
        # A frame that is shown before its group's keyframe may refer to the previous group too.
        groups -= self.times[self.frame_numbers[packets]] < self.keyframe_times[groups]
        # A run must reach back as far as any later packet needs.
        firsts = np.minimum.accumulate(self.keyframes[groups][::-1])[::-1]
        breaks = np.flatnonzero(firsts[1:] - packets[:-1] > _MIN_PACKETS_SKIPPED)
        starts, lasts = firsts[np.r_[0, breaks + 1]], packets[np.r_[breaks, -1]]
        return [range(start, last + 1) for start, last in zip(starts, lasts, strict=True)]


def packets_of(track: "VideoStream") -> Iterator["Packet[VideoStream]"]:
    """Yield the track's packets, without the empty one with which PyAV ends them."""
    return (packet for packet in track.container.demux(track) if packet.size)  # type: ignore[attr-defined]


def index_packets(track: "VideoStream") -> PacketIndex:
    """Read all packets of a track that has just been opened."""
    stamps, keyframes, hidden = array("q"), array("q"), array("q")
    has_one_setup = True
    for number, packet in enumerate(packets_of(track)):
        stamp = packet.dts if packet.pts is None else packet.pts
        if packet.is_corrupt or stamp is None:
            raise UnreadableError(f"damaged: packet {number:,} is incomplete, or has no time")
        if number == MAX_FRAMES:
            raise UnreadableError(f"over the limit of {MAX_FRAMES:,} frames")
        stamps.append(stamp)
        if packet.is_keyframe:
            keyframes.append(number)
            has_one_setup = has_one_setup and not packet.has_sidedata("new_extradata")
        if packet.is_discard:
            hidden.append(number)
    if not stamps:
        raise UnreadableError("its picture track has no frames")
    assert track.time_base
    # Skipping the packet that changes the decoder's setup would garble all later frames.
    starts = np.array((keyframes if has_one_setup else keyframes[:1]) or [0])
    index = _index_of(np.asarray(stamps), track.time_base, starts, np.asarray(hidden))
    codec = track.codec_context
    if codec.field_order in _FIRST_FIELDS and codec.name not in _CODECS_OF_DISCS:
        return replace(index, is_interlaced=True, first_field=_FIRST_FIELDS[codec.field_order])
    return index


def _index_of(
    stamps: Integers, time_base: Fraction, keyframes: Integers, hidden: Integers
) -> PacketIndex:
    # A video that was cut without encoding may begin with frames whose references are gone.
    is_shown = stamps >= stamps[keyframes[0]]
    is_shown[: keyframes[0]] = False
    is_shown[hidden] = False
    times = np.unique(stamps[is_shown])
    if not len(times):
        raise UnreadableError("its edit list hides all of its frames")
    if (int(times[-1]) - int(times[0])) * time_base > MAX_HOURS * 3600:
        raise UnreadableError(f"over the limit of {MAX_HOURS} hours")
    numbers = np.where(is_shown, times.searchsorted(stamps), NOT_SHOWN)
    is_reordered = bool((stamps[1:] < stamps[:-1]).any())
    return PacketIndex(times, time_base, numbers, keyframes, stamps[keyframes], is_reordered)
