"""Clips and their frames follow from the presentation times, in exact arithmetic."""

import statistics
from fractions import Fraction
from itertools import accumulate, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from latent_assets.errors import UnreadableError
from latent_assets.media.video.timeline import Timeline
from latent_assets.recipe import VideoSettings
from latent_assets_tests.videos import nearest_frames


def steady(count, rate, /, **video):
    return Timeline(np.arange(count), 1 / Fraction(rate), VideoSettings(**video))


def test_a_tie_goes_to_the_earlier_frame():
    assert steady(24, 24, frames=5).frames_of(0).tolist() == [0, 1, 3, 4, 6]
    assert steady(8, 8, frames=5).frames_of(0).tolist() == [0, 0, 1, 1, 2]


def test_a_clip_counts_from_its_own_first_frame():
    assert steady(24, 24, frames=5).frames_of(1).tolist() == [1, 2, 4, 5, 7]


@pytest.mark.parametrize(
    ("frames", "rate", "length"),
    [(1, 30, 1), (16, 16, 1), (17, 16, 17), (32, 16, 17), (33, 16, 33), (30, 30, 1), (31, 30, 17)],
)
def test_a_video_gets_the_longest_length_that_it_fills(frames, rate, length):
    assert steady(frames, rate).length == length


def test_times_that_are_rounded_to_milliseconds_fill_no_more_and_no_less():
    for frames in range(2, 70):
        times = np.floor(np.arange(frames) * 62.5 + 0.5).astype(int)
        timeline = Timeline(times, Fraction(1, 1000), VideoSettings(frames=list(range(1, 80))))
        assert timeline.frames_of(0).tolist() == list(range(frames))


@pytest.mark.parametrize(
    ("choice", "starts"),
    [
        ({}, [0]),
        ({"clips": "consecutive"}, [0, 17, 34]),
        ({"clips": "sliding", "stride": 20}, [0, 20, 40]),
        ({"clips": "spread", "count": 1}, [0]),
        ({"clips": "spread", "count": 4}, [0, 14, 28, 43]),
        ({"clips": "spread", "count": 99}, list(range(44))),
    ],
)
def test_the_starts(choice, starts):
    assert list(steady(60, 16, frames=[9, 17], **choice).starts()) == starts


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    gaps=st.lists(st.integers(1, 12), min_size=1, max_size=20),
    unit=st.sampled_from([Fraction(1, 32), Fraction(1, 60), Fraction(1001, 90000)]),
    fps=st.sampled_from(["8", "16", "23.976"]),
    length=st.integers(1, 9),
)
def test_any_times_give_what_a_plain_search_gives(gaps, unit, fps, length):
    ticks = list(accumulate(gaps, initial=-7))
    times, rate = [tick * unit for tick in ticks], Fraction(fps)
    end = times[-1] + statistics.median_low(b - a for a, b in pairwise(times)) / 2
    starts = range(int((end - times[0]) * rate) + 1)
    clips = {start: nearest_frames(times, start, length, rate) for start in starts}
    filled = {s: clip for s, clip in clips.items() if times[clip[0]] + (length - 1) / rate <= end}
    video = VideoSettings(fps=float(fps), frames=length, clips="sliding", stride=1)
    if not filled:
        with pytest.raises(UnreadableError, match="too short"):
            Timeline(np.array(ticks), unit, video)
        return
    timeline = Timeline(np.array(ticks), unit, video)
    assert {start: timeline.frames_of(start).tolist() for start in timeline.starts()} == filled
