"""`ResumableSampler` warns of a repeated epoch. test_frameworks.py has the other warnings."""

from itertools import islice

import pytest

from latent_assets import ResumableSampler

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(("batches", "passes"), [(None, 2), (5, 2), (None, 4), (2, 20)])
def test_passes_without_set_epoch_get_one_warning_and_the_same_batches(batches, passes):
    sampler = ResumableSampler(range(10), 2)
    with pytest.warns(UserWarning, match="set_epoch.* LatentLoader") as warned:
        seen = [list(islice(sampler, batches)) for _ in range(passes)]
    assert (len(warned), seen) == (1, [seen[0]] * passes)


def test_right_uses_get_no_warning():
    sampler, evaluation = (ResumableSampler(range(10), 2, shuffle=s) for s in (True, False))
    for epoch in (0, 1, 1):
        next(iter(evaluation))
        sampler.set_epoch(epoch)
        next(iter(sampler))
        assert len(list(sampler)) == len(list(evaluation)) == 5
    sampler.load_state_dict(sampler.state_dict(consumed=3))
    assert len(list(sampler)) == 2


def test_a_path_in_the_place_of_the_dataset_is_not_sampled_in_silence():
    with pytest.warns(UserWarning, match="draws only 10 rows. Give it the LatentDataset"):
        ResumableSampler("train.zarr", 4)
