"""A preset holds the settings of a published script or model, as a YAML file in this folder."""

from pathlib import Path
from typing import Any

import yaml

from latent_assets.errors import RecipeError, suggest

PRESETS = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def preset_settings(name: object, model: object = None) -> dict[str, Any]:
    """Return a preset's keys. A `model` replaces that of its VAE and of its text encoders."""
    if not isinstance(name, str) or name not in PRESETS:
        raise RecipeError(f"there is no preset {name!r}. {suggest(str(name), PRESETS)}")
    settings = dict(yaml.safe_load(PRESETS[name].read_bytes()))
    if isinstance(model, str):
        for section in (settings.setdefault("vae", {}), *settings.get("text", ())):
            section["model"] = model
    return settings
