"""This module chooses a video's clips, and their frames, from the presentation times alone.

All arithmetic is exact, so a tie between two source frames is decided alike on every machine.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from latent_assets.errors import UnreadableError
from latent_assets.recipe import VideoSettings

Integers = NDArray[np.int64]


class Timeline:
    """A timeline resamples a video to the recipe's `fps`.

    A *step* is 1 / fps seconds. A clip with the start s begins at the source frame nearest to s
    steps after the video's first frame. Its frame k is the source frame nearest to k steps after
    that one. The earlier frame wins a tie. A video *fills* a clip unless the clip's last moment is
    nearer to where a further source frame would come than to the last one.

    Args:
        times: The presentation time of each source frame, rising strictly.
        time_base: The unit of `times`, in seconds.
        settings: The recipe's `fps`, `frames` and choice of clips.

    Attributes:
        length: The number of frames in each of the video's clips.

    Raises:
        UnreadableError: The video fills none of the lengths.
    """

    def __init__(self, times: Integers, time_base: Fraction, settings: VideoSettings) -> None:
        self._settings = settings
        # Doubling the times makes the midpoints between frames whole numbers too.
        self._times = 2 * (times - times[0])
        self._step = 2 / (Fraction(str(settings.fps)) * time_base)
        half_gaps = np.diff(times)
        self._midpoints = self._times[:-1] + half_gaps
        usual = int(np.quantile(half_gaps, 0.5, method="lower")) if len(half_gaps) else 0
        self._end = int(self._times[-1]) + usual
        self._steps = math.floor(self._end / self._step) + 1
        self.length = max((each for each in settings.frames if each <= self._steps), default=0)
        if not self.length:
            raise UnreadableError(
                f"too short: it fills {self._steps:,} of the {settings.frames[0]:,} frames that "
                f"the shortest clip has at {settings.fps:g} fps"
            )
        self._offsets: Integers = np.array([math.ceil(k * self._step) for k in range(self.length)])

    def starts(self) -> Sequence[int]:
        """Return the start of each clip that the recipe asks for, in rising order."""
        settings = self._settings
        last = bisect_left(range(self._steps), True, key=self._runs_past_the_end) - 1
        if settings.clips == "first" or settings.count == 1:
            return [0]
        if settings.count:
            count = min(settings.count, last + 1)
            return [number * last // max(count - 1, 1) for number in range(count)]
        return range(0, last + 1, settings.stride or self.length)

    def frames_of(self, start: int) -> Integers:
        """Return the number of the source frame for each frame of the clip with this start."""
        return np.asarray(self._midpoints.searchsorted(self._first_time(start) + self._offsets))

    def _first_time(self, start: int) -> int:
        return int(self._times[self._midpoints.searchsorted(math.ceil(start * self._step))])

    def _runs_past_the_end(self, start: int) -> bool:
        return bool(self._first_time(start) + self._offsets[-1] > self._end)
