"""Why a run has work to do: how the source and the recipe differ from what is published."""

from collections import Counter
from collections.abc import Iterator
from operator import ne
from typing import Any

from latent_assets.store import Column, SampleTable

NEW_CODE = "this release computes it differently"


def file_changes(before: SampleTable | None, after: SampleTable) -> Counter[str]:
    """How many samples were added, removed, accepted or rejected, or changed in some way."""
    old = {}
    if before:
        old = dict(zip(before.keys, zip(before.hashes, before.labels, strict=True), strict=True))
    old_rejects = before.rejects if before else {}
    changes: Counter[str] = Counter()
    for key, content, label in zip(after.keys, after.hashes, after.labels, strict=True):
        if (was := old.pop(key, None)) is None:
            changes["no longer rejected" if key in old_rejects else "added"] += 1
        elif was != (content, label):
            changes["relabelled" if was[0] == content else "changed"] += 1
    if before and (before.captions or after.captions):
        earlier = dict(zip(before.keys, before.all_captions, strict=True))
        now = zip(after.keys, after.all_captions, strict=True)
        changes["recaptioned"] = sum(earlier.get(key, caption) != caption for key, caption in now)
    changes["newly rejected"] = len(after.rejects.keys() - old_rejects.keys())
    changes["removed"] = len((old.keys() | old_rejects.keys()) - {*after.rejects, *after.keys})
    if before and not changes.total():
        changes["reordered"] = sum(map(ne, before.keys, after.keys))
    return +changes


def setting_changes(before: Column, after: Column) -> list[str]:
    """Such as `image.size 256 → 512`, in the recipe's words where it has them."""
    if before.is_imported != after.is_imported:
        return ["imported → encoded" if before.is_imported else "encoded → imported"]
    changes = dict(_differences(before.settings, after.settings))
    # Much of a model's description follows from its weights, or from the crop's size.
    follows = "model." if "model.weights" in changes else "model.pixels."
    owner = (
        "vae" if after.statistics == "latents" else "text" if after.is_of_captions else "encoder"
    )
    reasons = []
    for name, (old, new) in changes.items():
        if name == "model.weights":
            old_model, new_model = before.conventions["model"], after.conventions["model"]
            is_same_place = old_model == new_model
            reasons.append(
                f"the weights of {new_model} changed"
                if is_same_place
                else f"{owner}.model {old_model} → {new_model}"
            )
        elif name.endswith("code_version"):
            reasons.append(NEW_CODE)
        elif not (name.startswith(follows) and changes.keys() & {"model.weights", "image.size"}):
            reasons.append(f"{name.replace('model.', f'{owner}.', 1)} {old} → {new}")
    return reasons


def _differences(
    before: dict[str, Any], after: dict[str, Any], prefix: str = ""
) -> Iterator[tuple[str, tuple[Any, Any]]]:
    for key in before | after:
        old, new = before.get(key, "unset"), after.get(key, "unset")
        if isinstance(old, dict) and isinstance(new, dict):
            yield from _differences(old, new, f"{prefix}{key}.")
        elif old != new:
            yield prefix + key, (old, new)
