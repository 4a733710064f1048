"""This module tells which files are still being copied into the source, so that a run can wait."""

import os
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from latent_assets.recipe.file_names import system_name_of
from latent_assets.sources.context import SourceContext
from latent_assets.sources.kinds import KINDS, archive_kind
from latent_assets.sources.paths import SourcePath

SECONDS_AT_REST = 5
"""A file must stay unchanged for this long to count as complete."""
SECONDS_IN_DOUBT = 60
"""A compressed archive, whose end marker is not checked, must stay unchanged for this long."""
STALL_SECONDS = 600
"""A file that is unchanged for longer counts as complete, so that a truncated one is reported."""


def still_arriving(root: SourcePath, names: Iterable[str]) -> set[str]:
    """Return the names that are still being written. Sleep a few seconds if any is very new."""
    if not isinstance(root, Path):  # A remote object appears only when it is whole.
        return set()
    now = time.time()
    times = ((name, _changed_at(root, name)) for name in names)
    recent = {name: changed for name, changed in times if now - changed < STALL_SECONDS}
    youngest = min((now - changed for changed in recent.values()), default=SECONDS_AT_REST)
    time.sleep(min(max(SECONDS_AT_REST - youngest, 0), SECONDS_AT_REST))
    return {
        name
        for name, changed in recent.items()
        if _changed_at(root, name) != changed or _lacks_its_end(root, name, now - changed)
    }


def partners_still_arriving(context: SourceContext, keys: Collection[str]) -> dict[str, str]:
    """Return the path of a control or a mask that is still being written, by its sample's key."""
    found: dict[str, str] = {}
    for files in context.partner_files.values():
        paths = {key: files.by_key[key] for key in keys if key in files.by_key}
        arriving = still_arriving(files.root, set(paths.values()))
        found |= {key: str(files.root / path) for key, path in paths.items() if path in arriving}
    return found


def _changed_at(root: Path, name: str) -> float:
    """Return the ctime, since `cp -p` and rsync preserve the original's mtime."""
    try:
        return os.stat(f"{root}/{system_name_of(name)}").st_ctime
    except OSError:
        return 0.0


def _lacks_its_end(root: Path, name: str, age: float) -> bool:
    kind = archive_kind(name)
    if kind and (path := root / system_name_of(name)).is_file():
        with suppress(OSError), path.open("rb") as file:
            has_end = KINDS[kind].has_its_end(file)
            return age < SECONDS_IN_DOUBT if has_end is None else not has_end
    return False
