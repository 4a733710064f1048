import os
import signal
import sys
import time
from functools import partial

import psutil
import pytest

from latent_assets.errors import RunError, SourceError
from latent_assets.media import INPUT, ImageLoader
from latent_assets.media.loading import DecodeRequest
from latent_assets.pipeline.stages.decode import DecodePool
from latent_assets.recipe import ImageSettings
from latent_assets.sources import Sample
from latent_assets_tests.datasets import call, jpeg


def requests(count):
    return [
        DecodeRequest(Sample(f"{n}.jpg", partial(bytes, jpeg(n)), 0), None) for n in range(count)
    ]


def workers():
    return [p for p in psutil.Process().children() if "media.loading" in " ".join(p.cmdline())]


def test_processes_give_what_a_thread_gives_and_then_end():
    def load(count):
        with DecodePool(ImageLoader(ImageSettings(size=32)), count) as decoders:
            loaded = [
                (s.key, s.hash, s.arrays[INPUT].tobytes()) for s in decoders.load(requests(50))
            ]
            assert len(workers()) == count
        return loaded

    assert load(3) == load(0)
    assert workers() == []


def test_a_worker_starts_without_the_pipeline_and_the_store():
    code = "import sys, latent_assets.media.loading; print(*sys.modules)"
    modules = set(call(sys.executable, "-c", code).stdout.split())
    assert "latent_assets.media" in modules
    assert not modules & {"latent_assets.pipeline", "latent_assets.store", "torch", "zarr"}


@pytest.mark.parametrize("delay", [0, 0.02, 0.05, 0.1])
@pytest.mark.slow
def test_a_worker_killed_at_any_moment_is_replaced(delay, caplog):
    # Large results keep the workers writing for much of the time.
    with DecodePool(ImageLoader(ImageSettings(size=1024)), 2) as decoders:
        results = decoders.load(requests(120))
        next(results)
        time.sleep(delay)
        workers()[0].kill()
        assert [s.key for s in results if s.arrays] == [f"{n}.jpg" for n in range(1, 120)]
    assert "A decoding process died" in caplog.text
    assert workers() == []


def load_with(fatal):
    """Five samples, of which the third calls `fatal` when it is read."""
    five = requests(5)
    five[2] = DecodeRequest(Sample("2.jpg", fatal, 0), None)
    with DecodePool(ImageLoader(ImageSettings(size=32)), 1) as decoders:
        return list(decoders.load(five))


def test_a_file_that_crashes_its_decoder_is_rejected_alone():
    results = load_with(partial(signal.raise_signal, signal.SIGSEGV))
    crash = "it crashes the decoder: SIGSEGV"
    assert [result.rejection for result in results] == [None, None, crash, None, None]


@pytest.mark.parametrize(
    ("fatal", "error", "message"),
    [
        (partial(signal.raise_signal, signal.SIGKILL), SourceError, r"decodes 2\.jpg is killed"),
        (partial(bytes, 2**60), SourceError, r"too little memory to decode 2\.jpg"),
        (partial(os._exit, 3), RunError, "exiting with the code 3"),
    ],
)
def test_what_may_be_the_machines_fault_rejects_no_file(fatal, error, message):
    with pytest.raises(error, match=message):
        load_with(fatal)
    assert workers() == []
