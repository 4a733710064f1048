"""The section `audio` makes a recipe one for sound."""

from latent_assets.recipe.fields import (
    Positive,
)
from latent_assets.recipe.sections.base import Section


class AudioSettings(Section):
    max_seconds: Positive = 600.0
    downmix: bool | None = None
    """If True, surround sound is mixed down. Otherwise only its first two channels are kept."""

    later_keys = ("downmix",)
