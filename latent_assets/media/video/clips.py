"""This module cuts one video file into clips, and holds no more than one clip's frames at a time.

A first pass reads only the packets' times, so the clips are known before anything is decoded. A
second pass decodes each wanted frame once, however many clips have it.
"""

from collections.abc import Generator, Iterator
from contextlib import closing
from typing import BinaryIO

import numpy as np

from latent_assets.media.contract import INPUT, Clip, CropBox, Decoded
from latent_assets.media.images.resizing import Pixels
from latent_assets.media.video.containers import open_track
from latent_assets.media.video.decoding import RestartError, decode_frames
from latent_assets.media.video.packets import Flags, PacketIndex, index_packets
from latent_assets.media.video.pixels import FrameCutter
from latent_assets.media.video.structure import Aperture, Demuxer, check_structure, find_apertures
from latent_assets.media.video.timeline import Timeline
from latent_assets.recipe import VideoSettings


def cut_clips(
    file: BinaryIO, demuxer: Demuxer, settings: VideoSettings, without_pixels: bool = False
) -> Iterator[Clip]:
    """Yield the video's clips by their start, or raise `UnreadableError` to reject the rest.

    `without_pixels` decodes only the first frame, which decides the bucket. Each clip's array then
    has the clip's length, but no height and no width.
    """
    check_structure(file, demuxer)
    apertures = find_apertures(file, demuxer)
    with open_track(file, demuxer, probes=False) as track:
        index = index_packets(track)
        place = list(track.container.streams.video).index(track)
        aperture = apertures.get(track.id if demuxer == "mp4" else place)
    timeline = Timeline(index.times, index.time_base, settings)
    starts, wanted = timeline.starts(), np.zeros(len(index.times), bool)
    if without_pixels:
        wanted[0] = True
        ((_, (_, box)),) = _crops(file, demuxer, index, wanted, aperture, settings)
        empty = Decoded({INPUT: np.empty((timeline.length, 0, 0, 3), np.uint8)}, frame=box)
        yield from (Clip(empty, start, len(starts)) for start in starts)
        return
    for start in starts:
        wanted[timeline.frames_of(start)] = True

    held: dict[int, tuple[Pixels, CropBox]] = {}
    with closing(_crops(file, demuxer, index, wanted, aperture, settings)) as crops:
        for start in starts:
            numbers = timeline.frames_of(start).tolist()
            held = {number: crop for number, crop in held.items() if number >= numbers[0]}
            while numbers[-1] not in held:
                number, crop = next(crops)
                held[number] = crop
            frames = np.stack([held[number][0] for number in numbers])
            yield Clip(Decoded({INPUT: frames}, frame=held[numbers[0]][1]), start, len(starts))


def _crops(
    file: BinaryIO,
    demuxer: Demuxer,
    index: PacketIndex,
    wanted: Flags,
    aperture: Aperture | None,
    settings: VideoSettings,
) -> Generator[tuple[int, tuple[Pixels, CropBox]], None, None]:
    """Yield the number, the crop and the crop box of each wanted frame."""
    cutter, remaining = None, wanted.copy()
    # Probing takes a twentieth of a first clip's time. The decoder needs it only to learn how far
    # frames are reordered, which an MP4 file with reordered times says by itself.
    probes = not (demuxer == "mp4" and index.is_reordered)
    while remaining.any():
        try:
            with open_track(file, demuxer, probes=probes) as track:
                for number, frame in decode_frames(track, index, remaining):
                    cutter = cutter or FrameCutter(track, frame, aperture, settings)
                    remaining[number] = False
                    yield number, cutter.cut(frame, track)
        except RestartError as restart:
            index = restart.index
