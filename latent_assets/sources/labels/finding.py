"""This module labels the loose files of a source when it is listed.

Unless the recipe names their place, the labels come from the first of these that has any: kohya's
numbered folders under `repeats`, edm2's `dataset.json`, several class folders, Hugging Face's
`metadata.csv` and its like, synsets in the files' names, and a single class folder.
"""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from latent_assets.errors import SourceError, SourceUnavailableError, abridge
from latent_assets.sources import paths, repeats
from latent_assets.sources.context import SourceContext
from latent_assets.sources.contract import size_problem
from latent_assets.sources.description import Doubt
from latent_assets.sources.file_types import NUMBERED_FILE
from latent_assets.sources.labels import ranking
from latent_assets.sources.labels.classes import Classes
from latent_assets.sources.labels.other_splits import OtherSplits
from latent_assets.sources.labels.parsing import DATASET_JSON, parse_dataset_json
from latent_assets.sources.members import is_class_archive, without_archive_suffix
from latent_assets.sources.paths import SourcePath, join_key, open_seekable
from latent_assets.sources.selection import as_literal_pattern
from latent_assets.sources.splits import refuse_splits_as_classes
from latent_assets.sources.tables.columns import read_labels, rows_by_key
from latent_assets.sources.tables.formats import open_table

_DOWNLOADERS_NOTES = re.compile(r"(.*\d{5})(_stats\.json|\.parquet)")


@dataclass(frozen=True)
class LooseNames:
    """These names of a source's files and folders decide the labels.

    Attributes:
        samples: The keys of the loose samples.
        sample_folders: The folders that hold those samples, each named with a final slash.
        archives: The keys of the archives.
        folders: Every folder, and whether it leads to a store.
        tables: The tables such as `metadata.csv`, by their paths from the root.
        notes: Some of the other files.
    """

    samples: Sequence[str]
    sample_folders: Collection[str]
    archives: Sequence[str]
    folders: Mapping[str, bool]
    tables: Sequence[str]
    notes: Iterable[str]


@dataclass
class LabelFinder:
    """This finder labels the loose files, and notes where the labels come from and what is odd.

    Attributes:
        context: The context as far as it is known, which is without its classes.
        bases: The folders below which the classes lie, as prefixes of keys.
        split: The subfolder of each location that the recipe names.
        other_splits: The splits beside the one that is read.
    """

    context: SourceContext
    bases: Sequence[str]
    split: str | None
    other_splits: OtherSplits | None = None
    origin: str | None = None
    doubts: dict[str, Doubt] = field(default_factory=dict)

    def find(self, names: LooseNames) -> Classes:
        options = self.context.rules
        if options.labels is None:
            return Classes(())
        if not options.finds_labels:
            return self._from_named_place(names)
        if repeats.classes_of(self.context, names.sample_folders):
            self.origin = "the numbered folders"
            if options.columns.label:
                return self._from_tables(names)
            return self._ranked_among(names, {}, ())
        classes = self._from_lists_and_folders(names)
        if classes.by_key or (len(classes.by_folder) > 1 and not options.columns.label):
            return classes
        folders_origin, self.origin = self.origin, "the synsets in the files' names"
        if (found := self._from_tables(names)).by_key:
            return found
        self.origin = folders_origin
        if classes.by_folder or options.label_map or options.labels.numbers:
            return classes
        # ImageNet's archives are named for their classes, so a shard knows its label at once.
        packed = filter(is_class_archive, (key.rpartition("/")[2] for key in names.archives))
        return replace(classes, ranked=sorted(set(map(without_archive_suffix, packed))))

    def listed_in(self, prefix: str) -> dict[str, int]:
        """Return the labels in the `dataset.json` of a folder below the root, by key."""
        listed = self._read_list(join_key(self.context.root, prefix))
        return {prefix + path: label for path, label in listed.items()}

    def note_if_list_is_missing(self, prefix: str) -> None:
        if not (path := join_key(self.context.root, prefix) / DATASET_JSON).exists():
            finding = f"{path} is missing, so there are no labels. Was that cache finished?"
            self.doubts["unused-labels"] = Doubt(finding)

    def _from_named_place(self, names: LooseNames) -> Classes:
        options, table = self.context.rules, self.context.label_table
        if table:
            return self._ranked_among(names, {}, table.values.values())
        if options.label_column:
            return self._from_tables(names)
        return self._ranked_among(names, {}, ())

    def _from_tables(self, names: LooseNames) -> Classes:
        """Label the samples by tables such as `metadata.csv`, or else by their synsets."""
        listed = self._cells_in_tables(names)
        classes = set(listed.values())
        cells = rows_by_key(names.samples, listed)
        if not cells:
            return self._ranked_among(names, {}, ())
        self.origin = abridge(names.tables, 2)
        if self.other_splits and not ranking.are_numbers(self.context.rules, classes):
            classes |= self.other_splits.classes_in_tables()
        # Without a split, a row that is about no sample is a stray and takes up no number.
        has_splits = self.split or self.context.rules.key_filter.split or self.other_splits
        return self._ranked_among(names, cells, classes if has_splits else ())

    def _ranked_among(
        self, names: LooseNames, cells: Mapping[str, str], classes: Collection[str]
    ) -> Classes:
        """Label the samples. `classes` are those of all splits, so that the splits agree."""
        context, options = self.context, self.context.rules
        if classes and not (options.label_map or ranking.are_numbers(options, classes)):
            context = replace(context, classes=Classes((), ranked=sorted(set(classes))))
        found = ranking.assign_labels(context, names.samples, cells)
        return Classes((), by_key=found.by_key, ranked=context.classes.ranked or list(found.ranked))

    def _cells_in_tables(self, names: LooseNames) -> dict[str, str]:
        """Return the class in each row of tables such as `metadata.csv`, by the row's key."""
        root, options = self.context.root, self.context.rules
        listed: dict[str, str] = {}
        try:
            for file in names.tables if names.samples else ():
                path = paths.join_relative(root, file)
                with open_table(path, options.columns.key, is_metadata=True) as table:
                    labels = read_labels(
                        table, options.label_column, options.takes_classes_literally
                    )
                for key, label in zip(
                    paths.keys_beside(root, file, labels), labels.values(), strict=True
                ):
                    if listed.setdefault(key, label) != label:
                        raise SourceError(f"{path} gives {key} a second label. Keep one.")
        except SourceError as error:
            if options.label_column or isinstance(error, SourceUnavailableError):
                raise
            self.doubts["unused-labels"] = Doubt(f"Labels are left out: {error}")
            return {}
        return listed

    def _from_lists_and_folders(self, names: LooseNames) -> Classes:
        """Label each part of the source from its `dataset.json`, or else by its class folders."""
        by_key: dict[str, int] = {}
        bases_of_classes, numbered = set(), _numbered_bases(names.samples)
        downloads = _download_bases(names)
        for base in self.bases:
            if listed := self.listed_in(base) or self._listed_above_split(base):
                by_key |= listed
            elif base in numbered:
                self.note_if_list_is_missing(base)
            elif base not in downloads:
                bases_of_classes.add(base)

        folder_of = Classes(bases_of_classes).folder_of
        filled = set(map(folder_of, names.sample_folders)) - {""}
        in_use = (filled | set(map(folder_of, names.archives))) - {""}
        refuse_splits_as_classes(self.context.root, in_use)
        with_stores = {
            folder_of(folder) for folder, has_store in names.folders.items() if has_store
        }
        of_captions = (self.context.rules.captions.settings.in_folder or "").strip("/")
        empty = set(map(folder_of, names.folders)) - in_use - with_stores - {"", of_captions}
        if filled and empty:
            places = [f for f in names.folders if folder_of(f) in empty and not folder_of(f[:-1])]
            self.doubts["empty-classes"] = Doubt(
                f"These class folders hold no samples: {abridge(sorted(empty))}.",
                "To give them no number",
                {"exclude": list(map(as_literal_pattern, sorted(places)))},
            )
        if by_key or filled:
            self.origin = DATASET_JSON if by_key else "the folders"
        return Classes(bases_of_classes, self._number_folders(filled, empty), by_key)

    def _listed_above_split(self, base: str) -> dict[str, int]:
        if not (split := Path(self.split or "").parts):
            return {}
        try:
            listed = self._read_list(join_key(self.context.root, base).parents[len(split) - 1])
        except SourceError as error:  # Outside the split, the file may be about something else.
            self.doubts["unused-labels"] = Doubt(
                f"The labels above the split are not used: {error}"
            )
            return {}
        prefix = "/".join([*split, ""])
        return {base + k.removeprefix(prefix): n for k, n in listed.items() if k.startswith(prefix)}

    def _read_list(self, folder: SourcePath) -> dict[str, int]:
        path = folder / DATASET_JSON
        if not path.exists() or path.is_dir():
            return {}
        with open_seekable(path) as file:
            if problem := size_problem(file.seek(0, os.SEEK_END)):
                raise SourceError(f"cannot read the labels in {path}: {problem}.")
            file.seek(0)
            return parse_dataset_json(file.read(), str(path), self.context.rules.label_map)

    def _number_folders(self, filled: set[str], empty: set[str]) -> dict[str, int]:
        """Number the class folders. An empty one still takes up a number, as in torchvision."""
        options = self.context.rules
        if not filled:
            return {}
        if not options.label_map and not ranking.are_numbers(options, None):
            return {name: label for label, name in enumerate(sorted(filled | empty))}
        folders = {f"{name}/": name for name in filled}
        labels = ranking.number_classes(folders, options, known=(), as_numbers=True).by_key
        return {name: labels[f"{name}/"] for name in sorted(filled)}


def _numbered_bases(samples: Iterable[str]) -> set[str]:
    """Return the prefixes below which files are numbered as REPA and edm2 number theirs."""
    # The substring test lets most keys skip the slower regular expression.
    matches = (NUMBERED_FILE.search(key) for key in samples if "/img" in key)
    return {match.string[: match.start()] for match in matches if match}


def _download_bases(names: LooseNames) -> set[str]:
    """Return the prefixes of img2dataset's numbered folders, each of which has notes beside it."""
    notes = filter(None, map(_DOWNLOADERS_NOTES.fullmatch, names.notes))
    folders = (note[1] for note in notes if f"{note[1]}/" in names.sample_folders)
    return {folder[: folder.rfind("/") + 1] for folder in folders}
