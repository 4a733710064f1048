"""This module compares two sample tables of one shard, and says how each of its files has changed.

`plan` and the UI show the kinds of change after a number, as in "3 files added".
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from latent_assets.conventions import partner_name
from latent_assets.store import SampleTable


class Row(NamedTuple):
    """A row has what is compared of one sample. Captions are kept as hashes, to save memory."""

    content: str
    label: int
    caption: int
    """The hash is 0 if there is no caption."""
    further_captions: int
    """The hash is 0 if there are no further captions."""
    repeats: int
    partners: tuple[str, ...]

    @property
    def pictures(self) -> tuple[str, ...]:
        """Return the hashes by which a sample is recognised under another key."""
        return self.content, *self.partners


def rows_by_key(table: SampleTable, partners: Sequence[str]) -> dict[str, Row]:
    """Return the table's rows, with the hashes of the partners of these input names."""
    count = len(table.keys)
    captions = (hash(caption) if caption else 0 for caption in table.all_captions)
    further = [hash(tuple(some)) if some else 0 for some in table.further_captions] or [0] * count
    repeats = table.repeats or [1] * count
    of_partners = (tuple(table.hashes_of(name)[row] for name in partners) for row in range(count))
    rows = map(Row, table.hashes, table.labels, captions, further, repeats, of_partners)
    return dict(zip(table.keys, rows, strict=True))


def changed_files(
    before: SampleTable, after: SampleTable, partners: Sequence[str], video_changes: Sequence[str]
) -> dict[str, list[str]]:
    """Return the files for each kind of change. A file may have changed in several ways.

    `video_changes` are the changes to the recipe's `video`, which explain other clips of one file.
    """
    old, new = _rows_by_file(before, partners), _rows_by_file(after, partners)
    old_clips, new_clips = _clips_by_file(before), _clips_by_file(after)
    cause = f" ({'; '.join(video_changes)})" if video_changes else ""
    changed = defaultdict(list)
    for file, row in new.items():
        if file not in old:
            changed["no longer rejected" if file in before.rejects else "added"].append(file)
            continue
        for kind in _kinds_of_change(old[file], row, partners):
            changed[kind].append(file)
        if old[file].content == row.content and old_clips.get(file) != new_clips.get(file):
            changed[f"cut into other clips{cause}"].append(file)
    changed["newly rejected"] = [*after.rejects.keys() - before.rejects.keys()]
    changed["removed"] = [*{*old, *before.rejects} - {*new, *after.rejects}]
    if not any(changed.values()):
        changed["reordered"] = [now for was, now in zip(old, new, strict=False) if was != now]
    return {kind: files for kind, files in changed.items() if files}


def _kinds_of_change(was: Row, row: Row, partners: Sequence[str]) -> list[str]:
    kinds = []
    if was.content != row.content:
        kinds.append("changed")
    else:
        if was.label != row.label:
            kinds.append("relabelled")
        for name, old, new in zip(partners, was.partners, row.partners, strict=True):
            if old != new:
                kinds.append(f"whose {partner_name(name)} changed")
    if (was.caption, was.further_captions) != (row.caption, row.further_captions):
        kinds.append("recaptioned")
    if was.repeats != row.repeats:
        kinds.append("with another number of repeats")
    return kinds


def _rows_by_file(table: SampleTable, partners: Sequence[str]) -> dict[str, Row]:
    """Return a row for each file. A video's row has the hash of the file, and not of a clip."""
    rows = rows_by_key(table, partners)
    if not table.clip_frames:
        return rows
    clips = zip(table.files, table.file_hashes, rows.values(), strict=True)
    return {file: row._replace(content=content) for file, content, row in clips}


def _clips_by_file(table: SampleTable) -> dict[str, list[str]]:
    clips = defaultdict(list)
    if table.clip_frames:
        for file, content in zip(table.files, table.hashes, strict=True):
            clips[file].append(content)
    return clips
