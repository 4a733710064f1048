"""A video's clips stream through the decode pool, in order and in bounded memory."""

import signal
import time
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from latent_assets.errors import UnreadableError
from latent_assets.media.contract import INPUT, Clip, ClipLoader, Decoded
from latent_assets.media.loading import DecodeRequest, LoadedSample
from latent_assets.pipeline.stages import decode
from latent_assets.pipeline.stages.decode import DecodePool
from latent_assets.sources import Sample
from latent_assets_tests.processes import wait_for

CLIP_BYTES = 2**21


@dataclass(frozen=True)
class ScriptedLoader(ClipLoader):
    """Each letter of a file is a step, which is logged in a file of the folder as it is taken.

    `c` gives a clip, `r` rejects the rest, `x` crashes, `k` kills the first process to reach it,
    and `w` waits until the file `second` has been started.
    """

    folder: Path
    samples_per_call = 1

    def clips(self, file, key, without_pixels=False):
        log = self.folder / key
        for start, step in enumerate(file.read().decode()):
            with log.open("a") as steps:
                steps.write(step)
            if step == "r":
                raise UnreadableError("damaged")
            if step == "x":
                signal.raise_signal(signal.SIGSEGV)
            if step == "k" and log.read_text().count("k") == 1:
                signal.raise_signal(signal.SIGKILL)
            if step == "w":
                wait_for((self.folder / "second").exists, 60, 0.01)
            yield Clip(Decoded({INPUT: np.full((1, CLIP_BYTES), start % 256, np.uint8)}), start)


def requests(**scripts):
    samples = (Sample(key, partial(bytes, text.encode()), 0) for key, text in scripts.items())
    return list(map(DecodeRequest, samples))


def outcomes(samples):
    return [(each.key, each.rejection or int(each.arrays[INPUT][0, -1])) for each in samples]


def steps_once_at_rest(log, at_least):
    wait_for(lambda: len(log.read_text()) >= at_least, step=0.01)
    time.sleep(0.2)
    return len(log.read_text())


@pytest.fixture(autouse=True)
def room_for_two_clips(monkeypatch):
    monkeypatch.setattr(decode, "_MAX_BYTES_AHEAD", 2 * CLIP_BYTES)


@pytest.mark.parametrize("workers", [0, 2])
def test_clips_come_in_order_and_a_rejection_ends_only_its_file(tmp_path, workers):
    first, second, third = requests(a="c" * 9, b="ccrc", c="c")
    with DecodePool(ScriptedLoader(tmp_path), workers) as pool:
        found = outcomes(pool.load([first, LoadedSample("known", rejection="old"), second, third]))
    rest = [("known", "old"), ("b", 0), ("b", 1), ("b", "damaged"), ("c", 0)]
    assert found == [("a", start) for start in range(9)] + rest


@pytest.mark.parametrize("workers", [0, 1])
def test_a_slow_reader_holds_the_decoder_back_and_may_stop_early(tmp_path, workers):
    with DecodePool(ScriptedLoader(tmp_path), workers) as pool:
        clips = pool.load(requests(long="c" * 200, waiting="c"))
        next(clips)
        # One clip is taken, two are unread, the thread holds one, and a socket's buffer a few.
        assert steps_once_at_rest(tmp_path / "long", 4) <= 10
        clips.close()
        assert outcomes(pool.load(requests(later="cc"))) == [("later", 0), ("later", 1)]
    assert len((tmp_path / "long").read_text()) <= 10
    assert not (tmp_path / "waiting").exists()


@pytest.mark.parametrize("workers", [0, 1])
def test_an_abort_ends_a_load_that_is_held_back(tmp_path, workers):
    with DecodePool(ScriptedLoader(tmp_path), workers) as pool:
        clips = pool.load(requests(long="c" * 200))
        next(clips)
        pool.abort()
        with pytest.raises(CancelledError):
            list(clips)


def test_a_worker_that_dies_in_a_file_is_replaced_and_no_clip_is_lost_or_repeated(tmp_path, caplog):
    with DecodePool(ScriptedLoader(tmp_path), 1) as pool:
        found = outcomes(pool.load(requests(a="cckc", b="c")))
    assert found == [("a", 0), ("a", 1), ("a", 2), ("a", 3), ("b", 0)]
    assert "A decoding process died on a." in caplog.text


@pytest.mark.slow
def test_a_file_that_crashes_its_decoder_keeps_its_earlier_clips(tmp_path):
    with DecodePool(ScriptedLoader(tmp_path), 1) as pool:
        found = outcomes(pool.load(requests(a="ccxc", b="c")))
    assert found == [("a", 0), ("a", 1), ("a", "it crashes the decoder: SIGSEGV"), ("b", 0)]


@pytest.mark.slow
def test_changed_files_among_known_ones_are_decoded_side_by_side(tmp_path):
    first, second = requests(first="w", second="c")
    known = [LoadedSample(str(number), is_known=True) for number in range(50)]
    with DecodePool(ScriptedLoader(tmp_path), 2) as pool:
        keys = [sample.key for sample in pool.load([first, *known, second])]
    assert keys == ["first", *map(str, range(50)), "second"]
