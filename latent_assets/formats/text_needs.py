"""This module finds the store's text encoders that give what a trainer's own encoders would."""

import os
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from latent_assets.errors import get_logger
from latent_assets.formats.contract import UnmetNeed
from latent_assets.recipe import TextSettings, preset_settings
from latent_assets.store import Store

logger = get_logger(__name__)

# These keys say which weights are loaded and how, which is the user's choice.
_LOADING_KEYS = ("name", "model", "subfolder", "tokenizer", "revision", "variant", "low_memory")


class TrainersEncoder(NamedTuple):
    """A trainer caches this encoder's output, as one entry of a preset's `text` describes it."""

    preset: str
    name: str
    family: str
    width: int
    """The published model has this many channels. Another width gives only a warning."""
    free_keys: tuple[str, ...] = ("text_mask",)
    """The store's entry may differ from the preset's in these keys."""

    @property
    def entry(self) -> dict[str, Any]:
        return dict(_entries_of_preset(self.preset)[self.name])


def needs_text(store: Store, encoders: Sequence[TrainersEncoder]) -> Iterator[UnmetNeed]:
    """Ask for a `text` that keeps the store's models where it can, and all unrelated entries."""
    entries, reasons = {entry["name"]: entry for entry in _entries(store)}, []
    for encoder, name in zip(encoders, _assign(store, encoders), strict=True):
        if name is None:
            reasons.append(f"The trainer needs the text encoder {encoder.name}, which is missing.")
            new_name = encoder.name
            while new_name in entries:
                new_name += "-2"
            entries[new_name] = encoder.entry | {"name": new_name}
        elif keys := _differing_keys(store, name, encoder):
            reasons.append(f"The trainer encodes {name} with another {' and '.join(keys)}.")
            entries[name] = _corrected(entries[name], encoder)
    if reasons:
        yield UnmetNeed(" ".join(reasons), {"text": list(entries.values())})


def stored_names(store: Store, encoders: Sequence[TrainersEncoder]) -> list[str]:
    """Return the store's name for each encoder, once `needs_text` has found nothing wrong."""
    names = list(filter(None, _assign(store, encoders)))
    for encoder, name in zip(encoders, names, strict=True):
        if (width := _width(store, name)) != encoder.width:
            logger.warning(
                "The text encoder %s has %d channels, but this trainer's usually has %d.",
                *(name, width, encoder.width),
            )
    return names


def _assign(store: Store, encoders: Sequence[TrainersEncoder]) -> list[str | None]:
    """Give each encoder the store's likeliest entry: by its width, its fit, and then its order."""
    assigned: list[str | None] = []
    for encoder in encoders:
        others_widths = {e.width for e in encoders if e.family == encoder.family} - {encoder.width}
        ranks = {
            name: (
                _width(store, name) != encoder.width,
                bool(_differing_keys(store, name, encoder)),
            )
            for name in store.text_names
            if name not in assigned
            and store.column(f"text/{name}").conventions["family"] == encoder.family
            and _width(store, name) not in others_widths
        }
        assigned.append(min(ranks, key=ranks.__getitem__, default=None))
    return assigned


def _corrected(entry: dict[str, Any], encoder: TrainersEncoder) -> dict[str, Any]:
    """Return the preset's entry with the user's own model, and with the choices that are free."""
    wanted = encoder.entry
    kept: tuple[str, ...]
    if "style" in encoder.free_keys or entry.get("style") == wanted.get("style"):
        kept = (*_LOADING_KEYS, *encoder.free_keys)
    elif os.path.isabs(entry["model"]):
        kept = _LOADING_KEYS  # The entry's `max_length` was chosen for its style.
    else:  # Another style's repository may lack files, as Qwen-Image's lacks the image processor.
        return wanted | {"name": entry["name"]}
    own = {key: value for key, value in entry.items() if key in kept}
    return own | {key: v for key, v in wanted.items() if key not in (*_LOADING_KEYS, *own)}


def _differing_keys(store: Store, name: str, encoder: TrainersEncoder) -> list[str]:
    entry = next(entry for entry in _entries(store) if entry["name"] == name)
    # The column knows the values that the entry leaves to the model.
    conventions = store.column(f"text/{name}").conventions
    resolved = {"max_length": conventions["max_length"], "projection": conventions["projection"]}
    found, wanted = TextSettings(**entry | resolved), TextSettings(**encoder.entry)

    def value(settings: TextSettings, key: str) -> object:
        return None if getattr(settings, key) is False else getattr(settings, key)

    compared = [
        k for k in TextSettings.model_fields if k not in (*_LOADING_KEYS, *encoder.free_keys)
    ]
    return [f"`{key}`" for key in compared if value(found, key) != value(wanted, key)]


def _entries(store: Store) -> list[dict[str, Any]]:
    """Return the recorded entries of `text`, without the keys that have their default."""
    defaults = {key: field.default for key, field in TextSettings.model_fields.items()}
    return [
        {key: value for key, value in entry.items() if value is not defaults[key]}
        for entry in store.snapshot.recipe.get("text", ())
    ]


@cache
def _entries_of_preset(preset: str) -> dict[str, dict[str, Any]]:
    return {entry["name"]: entry for entry in preset_settings(preset)["text"]}


def _width(store: Store, name: str) -> int:
    return store.stored_shape(f"text/{name}", 0)[-1]
