"""This module walks the folders of a source, and groups the files that it finds by their kind."""

import errno
from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import islice
from pathlib import PurePath

from latent_assets.errors import SourceError
from latent_assets.sources import arrow, file_types, paths
from latent_assets.sources.cifar import versions as cifar
from latent_assets.sources.context import SourceOptions
from latent_assets.sources.kinds import (
    ARROW,
    CIFAR,
    INDEXED,
    KINDS,
    LOOSE,
    PAIRED,
    PARQUET,
    archive_kind,
)
from latent_assets.sources.labels import DATASET_JSON
from latent_assets.sources.layout.inventory import folders_down_to, split_key
from latent_assets.sources.layout.leftovers import MAX_ILLUSTRATIONS
from latent_assets.sources.layout.video_files import advice_on_videos
from latent_assets.sources.parquet.samples import count_rows_with_files
from latent_assets.sources.paths import SourcePath
from latent_assets.sources.patterns import SourcePart
from latent_assets.sources.selection import OutsideTheSplit
from latent_assets.sources.splits import refuse_files_of_several_splits

_File = tuple[str, str, str]
"""A file has its kind, its prefix and its name."""


class Walk:
    """A walk groups files by kind. It follows symlinks, detects cycles, and skips junk and stores.

    A folder is known by its prefix, which is how the keys of its files begin: `""` or `"a/b/"`.
    """

    def __init__(self, root: SourcePath, store: SourcePath, options: SourceOptions) -> None:
        self._root = root
        self._store = store.resolve()
        self._options = options
        self._filter = options.key_filter
        self._may_be_cifar = options.content == file_types.IMAGES
        self._names: dict[str, dict[str, set[str]]] = {
            kind: defaultdict(set) for kind in KINDS if kind not in (PAIRED, ARROW, CIFAR, INDEXED)
        }
        """The names of the samples and archives are kept by kind, and then by prefix."""
        self._part_files: list[_File] = []
        """This list has the current part's first samples and archives, but no Parquet files."""
        self._part_tables: list[_File] = []
        self._part_undecided: list[_File] = []
        """These archives of the current part are named for no split, but may hold some."""
        self._part_datasets: list[_File] = []
        """These Arrow files and CIFAR batches are read only if the part has no other samples."""
        self.folders: dict[str, bool] = {}
        """Each prefix maps to whether its folder is, holds or will hold a store."""
        self.others = file_types.OtherFiles()
        self.excluded = 0
        self.outside_the_split = OutsideTheSplit()
        self.caption_files: set[str] = set()
        self.tables: set[str] = set()
        """These tables, such as `metadata.csv`, are about the files of their folders."""
        self._caption_endings = options.captions.endings(in_archive=False)
        self.dead_links: list[str] = []
        self.passed_over_tables: list[str] = []
        self.unexplained_tables: list[str] = []
        self.unread_datasets: list[str] = []
        self.missing_files: list[str] = []
        """The Arrow or CIFAR files that are read belong with these files, which are absent."""

    def prefix(self, folder: SourcePath) -> str:
        return "".join(f"{name}/" for name in paths.key_parts(folder)[len(self._root.parts) :])

    def take_names(self) -> dict[str, dict[str, list[str]]]:
        """Hand over each kind's names by prefix, in torchvision's order, which sorts by class."""
        return {
            kind: {
                prefix: sorted(names.pop(prefix))
                for prefix in sorted(names, key=lambda prefix: prefix[:-1].replace("/", "\0", 1))
            }
            for kind, names in self._names.items()
        }

    def kinds(self) -> list[str]:
        """Return the kinds of which files have been found."""
        return [kind for kind, names in self._names.items() if any(names.values())]

    def keys_of(self, kind: str) -> list[str]:
        names = self._names[kind]
        return [prefix + name for prefix in sorted(names) for name in sorted(names[prefix])]

    def leave_out(self, samples: Collection[str] = (), folders: Collection[str] = ()) -> None:
        """Forget loose samples and whole folders. A folder that this empties is no class."""
        starts, emptied = tuple(folders), set(folders)
        for prefix, name in map(split_key, samples):
            self._names[LOOSE].get(prefix, set()).discard(name)
        for names in self._names.values():
            for prefix in [each for each in names if each.startswith(starts) or not names[each]]:
                del names[prefix]
                emptied.add(prefix)
        filled = (prefix for names in self._names.values() for prefix in names)
        in_use = {folder for prefix in filled for folder in folders_down_to(prefix)}
        gone = {folder for prefix in emptied for folder in folders_down_to(prefix)} - in_use
        for prefix in list(self.folders):
            if not gone.isdisjoint(folders_down_to(prefix)):
                del self.folders[prefix]
        self.caption_files = {file for file in self.caption_files if not file.startswith(starts)}
        self.tables = {file for file in self.tables if not file.startswith(starts)}

    def add(self, part: SourcePart) -> None:
        self._part_files, self._part_tables, self._part_undecided = [], [], []
        self._part_datasets = []
        for path in part.paths:
            if path.is_dir():
                above = (p.resolve() for p in path.parents if len(p.parts) >= len(part.root.parts))
                self._add_folder(path, tuple(above))
            else:
                name = paths.key_parts(path)[-1]
                self._add_file(self.prefix(path.parent), name, is_dead=not path.exists())
        has_named_split = self._part_files or self._part_tables
        for kind, prefix, name in self._part_undecided:
            if has_named_split:
                self.outside_the_split.note(f"{prefix}{name}/", self._filter)
                self.others.add(prefix, name)
            else:
                self._keep(kind, prefix, {name})
        self._recognise_cifar_archives()
        if self._only_illustrate_tables():
            for _, prefix, name in self._take_back_files():
                self.others.add(prefix, name)
        if self._part_files or self._part_tables:
            self._pass_over_datasets()
        if self._part_files:
            self._pass_over_tables()
        elif self._part_tables:
            if part.is_whole_folder and not self._filter.split:
                tables = (p + name for _, p, name in self._part_tables)
                refuse_files_of_several_splits(part.root, tables, "parquet")
            for kind, prefix, name in self._part_tables:
                self._names[kind][prefix].add(name)
        elif not self._add_datasets(part):
            raise self._empty_part_error(part)

    def add_annotations_around(self, parts: Iterable[SourcePart], subfolder: str | None) -> None:
        """Add the caption files and tables that lie above a split, or along a pattern's folders."""
        split_depth, folders = len(PurePath(subfolder or "").parts), set[SourcePath]()
        for part in parts:
            least_depth = len(part.root.parts) - split_depth
            for parent in {path.parent for path in part.paths}:
                folders.update(f for f in (parent, *parent.parents) if len(f.parts) >= least_depth)
        for folder in filter(_may_be_listed, folders):
            prefix = self.prefix(folder) or "../" * (len(self._root.parts) - len(folder.parts))
            for name, is_folder, _ in paths.folder_entries(folder):
                is_left_out = file_types.is_clutter_file(name) or self._filter.excludes(
                    prefix + name
                )
                if not (is_folder or is_left_out):
                    self._add_annotation(prefix, name)

    def _add_folder(self, folder: SourcePath, ancestors: tuple[SourcePath, ...]) -> None:
        real, prefix = folder.resolve(), self.prefix(folder)
        if real in ancestors:
            return
        if self._filter.split and self._filter.is_in_split(prefix) is False:
            self.outside_the_split.note(prefix, self._filter)
            return
        if prefix and self._filter.excludes(prefix):
            self.excluded += 1
            return
        paths.check_depth(folder, len(ancestors))
        is_store = real == self._store or (real / "zarr.json").exists()
        self.folders[prefix] = is_store or real in self._store.parents
        if is_store:
            return
        subfolders, samples, content = [], set[str](), self._options.content
        takes_all = not (self._filter.exclude or self._filter.split)
        for name, is_folder, is_dead in paths.folder_entries(folder, list_ahead=True):
            if is_folder:
                if not file_types.is_clutter_folder(name):
                    subfolders.append(name)
            # Nearly every file is a plain sample, and this shortcut saves a quarter of the time.
            elif takes_all and not is_dead and name[:1] != "." and content.includes(name):
                samples.add(name)
            else:
                self._add_file(prefix, name, is_dead)
        self._keep(LOOSE, prefix, samples)
        for name in sorted(subfolders):
            self._add_folder(paths.join_key(folder, name), (*ancestors, real))

    def _add_file(self, prefix: str, name: str, is_dead: bool) -> None:
        if file_types.is_clutter_file(name) or name == DATASET_JSON:
            return
        # A dead link with no extension may have been a folder, so it must show as a reject.
        is_sample = self._options.content.includes(name) or (is_dead and "." not in name)
        kind = LOOSE if is_sample else archive_kind(name)
        if self._filter.exclude and self._excludes(prefix + name, kind):
            self.excluded += 1
            return
        if is_dead:
            self.dead_links.append(prefix + name)
        if kind == ARROW:
            self._part_datasets.append((ARROW, prefix, name))
        elif not kind and self._may_be_cifar and cifar.version_of_batch(self._root, prefix + name):
            self._part_datasets.append((CIFAR, prefix, name))
        elif not kind:
            if not self._add_annotation(prefix, name):
                self.others.add(prefix, name)
        elif not self._filter.split or (is_in_split := self._filter.is_in_split(prefix + name)):
            self._keep(kind, prefix, {name})
        elif is_in_split is None and not is_sample:
            self._part_undecided.append((kind, prefix, name))
        else:
            self.outside_the_split.note(prefix + name + ("" if is_sample else "/"), self._filter)

    def _add_annotation(self, prefix: str, name: str) -> bool:
        """Keep a file that may hold captions or labels. Tell whether the file is one."""
        lowered = name.lower()
        if lowered.endswith(self._caption_endings):
            self.caption_files.add(prefix + name)
        elif lowered in file_types.METADATA_TABLES or self._options.captions.is_table(name):
            self.tables.add(prefix + name)
        else:
            return False
        return True

    def _excludes(self, key: str, kind: str | None) -> bool:
        is_archive = kind not in (None, LOOSE)
        return self._filter.excludes(f"{key}/" if is_archive else key)

    def _keep(self, kind: str, prefix: str, names: set[str]) -> None:
        if kind == PARQUET:
            self._part_tables += [(kind, prefix, name) for name in names]
        elif names:
            room = MAX_ILLUSTRATIONS + 1 - len(self._part_files)
            self._part_files += [(kind, prefix, name) for name in islice(names, room)]
            # The first set of a folder is taken over, since a copy of a large one would be costly.
            self._names[kind].setdefault(prefix, names).update(names)

    def _take_back_files(self) -> list[_File]:
        """Remove the part's samples and archives, which must be few, and return them."""
        files, self._part_files = self._part_files, []
        for kind, prefix, name in files:
            self._names[kind][prefix].discard(name)
            if not self._names[kind][prefix]:
                del self._names[kind][prefix]
        return files

    def _recognise_cifar_archives(self) -> None:
        """Count the part's archives as CIFAR's files, if each of them is a download of CIFAR."""
        keys = [prefix + name for _, prefix, name in self._part_files]
        is_few = self._may_be_cifar and len(keys) <= len(cifar.VERSIONS)
        if is_few and all(cifar.version_of_archive(self._root, key) for key in keys):
            self._part_datasets += [(CIFAR, p, name) for _, p, name in self._take_back_files()]

    def _add_datasets(self, part: SourcePart) -> bool:
        """Keep those of the part's Arrow and CIFAR files that are meant. Tell whether any are."""
        keys = {
            kind: sorted({p + name for found, p, name in self._part_datasets if found == kind})
            for kind in (CIFAR, ARROW)
        }
        if all(keys.values()):
            raise SourceError(
                f"{part.name} holds both {keys[CIFAR][0]} and {keys[ARROW][0]}. Name the folder "
                "of one dataset as the source."
            )
        kind, choose = (CIFAR, cifar.choose_files) if keys[CIFAR] else (ARROW, arrow.choose_files)
        chosen, missing = choose(self._root, keys[kind], self._filter, part.is_whole_folder)
        if kind == ARROW and part.is_whole_folder and not self._filter.split:
            refuse_files_of_several_splits(part.root, chosen, "arrow")
        self.missing_files += missing
        for prefix, name in map(split_key, chosen):
            self._names.setdefault(kind, defaultdict(set))[prefix].add(name)
        for key in sorted({*keys[kind]} - {*chosen}):
            self.others.add(*split_key(key))
        return bool(chosen)

    def _pass_over_datasets(self) -> None:
        """Leave Arrow and CIFAR files unread, so that a store of other samples keeps its keys."""
        for _, prefix, name in self._part_datasets:
            self.others.add(prefix, name)
            self.passed_over_tables.append(prefix + name)
            self.unread_datasets.append(prefix + name)

    def _only_illustrate_tables(self) -> bool:
        """Tell whether the part's Parquet files are the dataset, beside a README's pictures."""
        few = self._part_files
        tables = [
            p + name for _, p, name in self._part_tables if name.lower() != "metadata.parquet"
        ]
        if not (
            tables and 0 < len(few) <= MAX_ILLUSTRATIONS and {kind for kind, *_ in few} == {LOOSE}
        ):
            return False
        rows = count_rows_with_files(paths.join_key(self._root, min(tables)))
        return rows > (0 if self.others.has_readme else len(few))

    def _pass_over_tables(self) -> None:
        """Skip the part's Parquet files. img2dataset leaves one beside each tar or folder."""
        for _, prefix, name in self._part_tables:
            self.passed_over_tables.append(prefix + name)
            if self._add_annotation(prefix, name):
                continue
            self.others.add(prefix, name)
            stem = name.rpartition(".")[0]
            tars = self._names["tar"].get(prefix, ())
            if f"{stem}.tar" not in tars and f"{prefix}{stem}/" not in self.folders:
                self.unexplained_tables.append(prefix + name)

    def _empty_part_error(self, part: SourcePart) -> SourceError:
        if self._filter.split:
            return no_such_split(self._filter.split, part.name)
        for file in self.caption_files | self.tables:
            self.others.add("", file)
        hint = (
            f" It holds only {self.others}." if self.others.counts else paths.mount_hint(self._root)
        )
        hint += advice_on_videos(self.others.counts, self._options)
        if self.excluded:
            hint = " Check `exclude`."
        plural = self._options.content.plural
        return SourceError(f"the source {part.name} holds no {plural} and no archives.{hint}")


def list_images(folder: SourcePath, store: SourcePath) -> list[str]:
    """Return the paths from a folder to all the images in it, as a walk of a source finds them."""
    walk = Walk(folder, store, SourceOptions(file_types.IMAGES))
    walk._add_folder(folder, ())
    return walk.keys_of(LOOSE)


def no_such_split(split: str, location: SourcePath) -> SourceError:
    return SourceError(
        f"split is {split!r}, but there is no folder {paths.join_key(location, split)}, and no "
        "other folder, archive or file is named for it. If the source has no splits, leave it out."
    )


def _may_be_listed(folder: SourcePath) -> bool:
    try:
        return paths.is_listable(folder)
    except OSError as error:
        # The user may lack permission outside the source. Any other error must propagate.
        if error.errno != errno.EACCES:
            raise
        return False
