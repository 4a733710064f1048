import itertools
import threading

import pytest

from latent_assets.pipeline.stages.overlap import in_background


def test_an_error_arrives_after_the_items_before_it():
    def failing():
        yield from range(5)
        raise OSError("no more")

    items = in_background(failing(), ahead=2)
    assert list(itertools.islice(items, 5)) == [0, 1, 2, 3, 4]
    with pytest.raises(OSError, match="no more"):
        next(items)


def test_closing_a_chain_ends_its_threads():
    threads = set(threading.enumerate())
    items = in_background(in_background((n for n in itertools.count()), 1), 1)
    assert next(items) == 0
    assert len(set(threading.enumerate()) - threads) == 2
    items.close()
    assert set(threading.enumerate()) <= threads
