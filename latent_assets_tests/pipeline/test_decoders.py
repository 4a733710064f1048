import time
from functools import partial

import psutil
import pytest

from latent_assets.errors import RunError
from latent_assets.media import INPUT, ImageLoader
from latent_assets.pipeline.decoders import Decoders
from latent_assets.pipeline.worker import Request
from latent_assets.recipe import ImageSettings
from latent_assets.sources import Sample
from latent_assets_tests.datasets import jpeg


def requests(count):
    return [Request(Sample(f"{n}.jpg", partial(bytes, jpeg(n)), 0), None) for n in range(count)]


def workers():
    return [p for p in psutil.Process().children() if "pipeline.worker" in " ".join(p.cmdline())]


def test_processes_give_what_a_thread_gives_and_then_end():
    def load(count):
        with Decoders(ImageLoader(ImageSettings(size=32)), count) as decoders:
            loaded = [
                (s.key, s.hash, s.arrays[INPUT].tobytes()) for s in decoders.load(requests(50))
            ]
            assert len(workers()) == count
        return loaded

    assert load(3) == load(0)
    assert workers() == []


@pytest.mark.parametrize("delay", [0, 0.02, 0.05, 0.1])
def test_a_worker_killed_at_any_moment_is_an_error_and_no_hang(delay):
    # Large results keep the workers writing for much of the time.
    with Decoders(ImageLoader(ImageSettings(size=1024)), 2) as decoders:
        results = decoders.load(requests(120))
        next(results)
        time.sleep(delay)
        workers()[0].kill()
        with pytest.raises(RunError, match=r"a decoding process died.* from \d+\.jpg"):
            list(results)
    assert workers() == []
