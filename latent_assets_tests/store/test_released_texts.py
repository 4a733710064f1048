"""A run compares these texts and digests with those in a store, so a new name must not alter them.

The first release printed the expected values.
"""

import pytest

from latent_assets.hashing import digest_json
from latent_assets.media import CacheLoader, ImageLoader, PairLoader
from latent_assets.recipe import ColumnSettings, ImageSettings, MemberSettings
from latent_assets.sources import IMAGES, CaptionRules, SourceOptions

REPA = CacheLoader("repa", (8, 32, 32))
CRITERIA = {
    "corrected": ImageLoader(ImageSettings()),
    "plain, compared with corrected, Buckets(size=64, step=16, max_aspect=4.0, enlarges=True)": (
        ImageLoader(ImageSettings(size=64, crop="bucket", step=16, decode="plain"))
    ),
    "CacheLoader(format='repa', shape=(8, 32, 32))": REPA,
    "CacheLoader(format='audio-npy', shape=(128, None))": CacheLoader("audio-npy", (128, None)),
    "corrected, 256 px, CacheLoader(format='repa', shape=(8, 32, 32))": (
        PairLoader(ImageSettings(), REPA)
    ),
}


@pytest.mark.parametrize("text", CRITERIA)
def test_a_loader_states_its_criteria_as_it_did(text):
    assert CRITERIA[text].criteria == text


def test_the_options_enter_an_archives_stamp_as_they_did():
    options = SourceOptions(
        IMAGES,
        MemberSettings(sample="a", label="b", caption="c"),
        None,
        ColumnSettings(image="d", caption="e", label="f", key="g"),
        CaptionRules(True, False, "c", "e"),
    )
    assert digest_json(options.as_stamped()) == "b9e75fe5f002eddef0b124cf82c1fcfd"
