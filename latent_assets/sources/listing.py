"""This module finds a source's files, and the labels and captions of the loose ones.

A listing opens no sample. The pipeline divides the listed files into shards.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from latent_assets.errors import RecipeError, SourceError, abridge, get_logger
from latent_assets.sources import file_types, paths, repa
from latent_assets.sources.captions.pairing import caption_files_around, find_captions
from latent_assets.sources.context import SourceContext, SourceOptions
from latent_assets.sources.kinds import KINDS, LOOSE, PAIRED, PARQUET, archive_kind
from latent_assets.sources.labels import DATASET_JSON, LabelFinder
from latent_assets.sources.paths import SourcePath
from latent_assets.sources.patterns import SourcePart, expand_location
from latent_assets.strictness import warn_or_refuse

logger = get_logger(__name__)


@dataclass(frozen=True)
class Listing:
    """A listing has the files of a source, as paths below its root.

    Attributes:
        origin: The context with which the shards are opened.
        files: The files of each kind in `KINDS`, in torchvision's order.
        dead_links: The links whose targets are missing.
        passed_over_tables: The Parquet files that are not read, as they lie beside other samples.
    """

    origin: SourceContext
    files: dict[str, list[str]]
    dead_links: list[str]
    passed_over_tables: Sequence[str] = ()

    @property
    def is_paired(self) -> bool:
        """Tell whether the source is a REPA dataset."""
        return PAIRED in self.files


def list_source(
    source: Sequence[str], split: str | None, store: str | os.PathLike[str], rules: SourceOptions
) -> Listing:
    """List every sample and archive in the source. Leave out the store, if it lies inside."""
    *locations, store_path = paths.parse_locations([*source, os.fspath(store)])
    parts = [part for location in locations for part in expand_location(location, split)]
    root = _common_folder([part.root for part in parts])
    if root.resolve() == store_path.resolve():
        raise SourceError(f"the source and the store are both {store}. Choose another store.")

    is_repa = repa.are_datasets(parts, rules.content)
    walk = _Walk(root, store_path, replace(rules, content=repa.FILE_TYPES) if is_repa else rules)
    for part in parts:
        walk.add(repa.both_halves(part) if is_repa else part)
    walk.report_skipped()
    files = walk.files()
    if not files[PARQUET]:
        _refuse_parquet_columns(rules)

    bases = sorted({walk.prefix(part.root) for part in parts})
    labels = LabelFinder(root, bases, split, rules.label_map, rules.strict)
    if is_repa:
        keys, partners = repa.pair_files(files[LOOSE], bases)
        context = SourceContext(root, rules, repa.find_labels(labels, partners), partners)
        return Listing(context, {PAIRED: keys}, walk.dead_links)
    archives = [name for kind, names in files.items() if KINDS[kind].is_archive for name in names]
    classes = labels.find(files[LOOSE], archives, walk.folders)
    if rules.captions.are_read and files[LOOSE]:
        walk.caption_files.update(caption_files_around(root, parts, split, rules.captions))
    captions = find_captions(root, files[LOOSE], walk.caption_files, rules.captions)
    context = SourceContext(root, rules, classes, captions=captions)
    return Listing(context, files, walk.dead_links, walk.passed_over_tables)


class _Walk:
    """A walk groups files by kind. It follows symlinks, detects cycles, and skips junk and stores.

    A folder is known by its prefix, which is how the keys of its files begin: `""` or `"a/b/"`.
    """

    def __init__(self, root: SourcePath, store: SourcePath, options: SourceOptions) -> None:
        self._root = root
        self._store = store.resolve()
        self._options = options
        self._names_by_kind_and_prefix: dict[str, dict[str, set[str]]] = {
            kind: defaultdict(set) for kind in KINDS if kind != PAIRED
        }
        self._skipped = file_types.SkippedFiles()
        self._part_has_samples = False
        self._part_tables: list[tuple[str, str]] = []
        """This list has the prefix and the name of each Parquet file in the current part."""
        self.folders: dict[str, bool] = {}
        """Each prefix maps to whether its folder is, holds or will hold a store."""
        self.caption_files: set[str] = set()
        self.dead_links: list[str] = []
        self.passed_over_tables: list[str] = []
        self._unexplained_tables: list[str] = []

    def prefix(self, folder: SourcePath) -> str:
        return "".join(f"{name}/" for name in paths.key_parts(folder)[len(self._root.parts) :])

    def files(self) -> dict[str, list[str]]:
        """Return the paths of each kind in torchvision's order, which sorts the classes first."""
        return {
            kind: [
                prefix + name
                for prefix in sorted(names, key=lambda prefix: prefix[:-1].replace("/", "\0", 1))
                for name in sorted(names[prefix])
            ]
            for kind, names in self._names_by_kind_and_prefix.items()
        }

    def add(self, part: SourcePart) -> None:
        self._part_has_samples, self._part_tables = False, []
        for path in part.paths:
            if path.is_dir():
                above = (p.resolve() for p in path.parents if len(p.parts) >= len(part.root.parts))
                self._add_folder(path, tuple(above))
            else:
                name = paths.key_parts(path)[-1]
                self._add_file(self.prefix(path.parent), name, is_dead=not path.exists())
        if self._part_has_samples:
            self._pass_over_tables()
        elif self._part_tables:
            if part.is_whole_folder:
                _refuse_mixed_splits(part.root, map("".join, self._part_tables))
            for prefix, name in self._part_tables:
                self._names_by_kind_and_prefix[PARQUET][prefix].add(name)
        else:
            raise self._empty_part_error(part)

    def report_skipped(self) -> None:
        if self._skipped:
            plural = self._options.content.plural
            logger.info("Skipped, as they are neither %s nor archives: %s.", plural, self._skipped)
        if self._unexplained_tables:
            warn_or_refuse(
                f"{abridge(self._unexplained_tables, 3)} are not read, as the source has other "
                "samples. To read them, name `*.parquet`.",
                strict=self._options.strict,
            )

    def _add_folder(self, folder: SourcePath, ancestors: tuple[SourcePath, ...]) -> None:
        real, prefix = folder.resolve(), self.prefix(folder)
        if real in ancestors:
            return
        paths.check_depth(folder, len(ancestors))
        is_store = real == self._store or (real / "zarr.json").exists()
        self.folders[prefix] = is_store or real in self._store.parents
        if is_store:
            return
        for name, is_folder, is_dead in paths.folder_entries(folder, list_ahead=True):
            if not is_folder:
                self._add_file(prefix, name, is_dead)
            elif not file_types.is_clutter_folder(name):
                self._add_folder(paths.join_key(folder, name), (*ancestors, real))

    def _add_file(self, prefix: str, name: str, is_dead: bool) -> None:
        if file_types.is_clutter_file(name) or name == DATASET_JSON:
            return
        if is_dead:
            self.dead_links.append(prefix + name)
        # A dead link with no extension may have been a folder, so it must show as a reject.
        is_sample = self._options.content.includes(name) or (is_dead and "." not in name)
        kind = LOOSE if is_sample else archive_kind(name)
        if kind == PARQUET:
            self._part_tables.append((prefix, name))
        elif kind:
            self._names_by_kind_and_prefix[kind][prefix].add(name)
            self._part_has_samples = True
        elif self._options.captions.is_loose_caption_file(name):
            self.caption_files.add(prefix + name)
        else:
            self._skipped.add(name)

    def _pass_over_tables(self) -> None:
        """Skip the part's Parquet files. img2dataset leaves one beside each tar or folder."""
        for prefix, name in self._part_tables:
            self._skipped.add(name)
            self.passed_over_tables.append(prefix + name)
            stem = name.rpartition(".")[0]
            tars = self._names_by_kind_and_prefix["tar"].get(prefix, ())
            if f"{stem}.tar" not in tars and f"{prefix}{stem}/" not in self.folders:
                self._unexplained_tables.append(prefix + name)

    def _empty_part_error(self, part: SourcePart) -> SourceError:
        for name in self.caption_files:
            self._skipped.add(name)
        hint = f" It holds only {self._skipped}." if self._skipped else paths.mount_hint(self._root)
        plural = self._options.content.plural
        return SourceError(f"the source {part.name} holds no {plural} and no archives.{hint}")


def _common_folder(folders: Sequence[SourcePath]) -> SourcePath:
    distinct = set(folders)
    for candidate in (folders[0], *folders[0].parents):
        if all(folder.parts[: len(candidate.parts)] == candidate.parts for folder in distinct):
            return candidate
    raise SourceError("the parts of the source must be all on disk, or all in one bucket.")


def _refuse_mixed_splits(root: SourcePath, tables: Iterable[str]) -> None:
    """Refuse the Parquet files of several splits, which the Hub names anywhere in their paths."""
    splits = set()
    for table in tables:
        if words := list(filter(file_types.SPLIT_NAME.fullmatch, re.split(r"[-._/0-9]", table))):
            splits.add("/".join(dict.fromkeys(words)))
    if len(splits) > 1:
        raise SourceError(
            f"{root} holds the files of the splits {' and '.join(sorted(splits))}. Name those "
            "that are meant by their folder, or with a pattern such as `**/train-*.parquet`."
        )


def _refuse_parquet_columns(options: SourceOptions) -> None:
    """Refuse the entries of `columns` that only a Parquet file could have."""
    named = options.columns.model_dump(exclude_none=True)
    if (options.members.caption or "json").endswith("json"):
        named.pop("caption", None)
    if named:
        reason = "the source has no Parquet file"
        if "caption" in named:
            reason += " and `members.caption` names text files"
        raise RecipeError(
            f"columns.{next(iter(named))} would have no effect, as {reason}. Leave it out."
        )
