"""`Forms` has become `selection.ModeSelector`."""

from latent_assets.models.selection import ModeSelector

Forms = ModeSelector
