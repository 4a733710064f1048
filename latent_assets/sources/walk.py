"""Walks the source's folders."""

from collections import defaultdict
from collections.abc import Callable

from latent_assets.errors import SourceError
from latent_assets.sources.classes import refuse_mixed_splits
from latent_assets.sources.keys import names_in, parts_of, place_of
from latent_assets.sources.kinds import KINDS, LOOSE, PAIRED, PARQUET, kind_of
from latent_assets.sources.labels import DATASET_JSON
from latent_assets.sources.locations import Location, absence_hint
from latent_assets.sources.names import (
    FileTypes,
    Skipped,
    check_depth,
    is_clutter_file,
    is_clutter_folder,
)
from latent_assets.sources.remote_paths import SourcePath


class Walk:
    """Follows links, ends loops, and passes over clutter and Zarr stores."""

    def __init__(
        self,
        root: SourcePath,
        store: SourcePath,
        content: FileTypes,
        is_caption_file: Callable[[str], bool],
    ) -> None:
        self._root = root
        self._content = content
        self._store = store.resolve()
        self._is_caption_file = is_caption_file
        self._found = 0
        self._tables: list[tuple[str, str]] = []
        """The Parquet files of the location at hand."""
        self.caption_files: set[str] = set()
        self._names: dict[str, dict[str, set[str]]] = {
            kind: defaultdict(set) for kind in KINDS if kind != PAIRED
        }
        """By kind and prefix."""
        self.folders: dict[str, bool] = {}
        """By prefix: whether the folder is, holds or will hold a store."""
        self.passed_over_tables: list[str] = []
        self.ignored_tables: list[str] = []
        """Those that no tar or folder of the same name explains."""
        self.dead_links: list[str] = []
        self.skipped = Skipped()

    def prefix(self, folder: SourcePath) -> str:
        """How the keys of a folder's files begin."""
        return "".join(f"{part}/" for part in parts_of(folder)[len(self._root.parts) :])

    def files(self) -> dict[str, list[str]]:
        """Paths below the root, by kind, in torchvision's order."""
        return {
            kind: [
                prefix + name
                for prefix in sorted(names, key=lambda prefix: prefix[:-1].replace("/", "\0", 1))
                for name in sorted(names[prefix])
            ]
            for kind, names in self._names.items()
        }

    def add(self, location: Location) -> None:
        before = self._found
        for path in location.paths:
            if path.is_dir():
                above = (
                    p.resolve() for p in path.parents if len(p.parts) >= len(location.root.parts)
                )
                self._add_folder(path, tuple(above))
            else:
                self._add_file(
                    self.prefix(path.parent), parts_of(path)[-1], is_dead=not path.exists()
                )
        # Beside other samples they are a downloader's notes, as img2dataset leaves them.
        is_alone = self._found == before
        if is_alone and location.paths == [location.root]:
            refuse_mixed_splits(location.root, (prefix + name for prefix, name in self._tables))
        for prefix, name in self._tables:
            if is_alone:
                self._names[PARQUET][prefix].add(name)
            else:
                self._pass_over_table(prefix, name)
        is_empty, self._tables = is_alone and not self._tables, []
        if is_empty:
            for name in self.caption_files:
                self.skipped.add(name)
            hint = f" It holds only {self.skipped}." if self.skipped else absence_hint(self._root)
            plural = self._content.plural
            raise SourceError(
                f"the source {location.name} holds no {plural} and no archives.{hint}"
            )

    def _pass_over_table(self, prefix: str, name: str) -> None:
        self.skipped.add(name)
        self.passed_over_tables.append(prefix + name)
        stem = name.rpartition(".")[0]
        if (
            f"{stem}.tar" not in self._names["tar"].get(prefix, ())
            and f"{prefix}{stem}/" not in self.folders
        ):
            self.ignored_tables.append(prefix + name)

    def _add_file(self, prefix: str, name: str, is_dead: bool) -> None:
        if is_clutter_file(name) or name == DATASET_JSON:
            return
        if is_dead:
            self.dead_links.append(prefix + name)
        # A dead link with no extension may have been a folder, so it must show as a reject.
        kind = LOOSE if is_dead and "." not in name else kind_of(name, self._content)
        if kind == PARQUET:
            self._tables.append((prefix, name))
        elif kind:
            self._names[kind][prefix].add(name)
            self._found += 1
        elif self._is_caption_file(name):
            self.caption_files.add(prefix + name)
        else:
            self.skipped.add(name)

    def _add_folder(self, folder: SourcePath, ancestors: tuple[SourcePath, ...]) -> None:
        real, prefix = folder.resolve(), self.prefix(folder)
        if real in ancestors:
            return
        check_depth(folder, len(ancestors))
        is_store = real == self._store or (real / "zarr.json").exists()
        self.folders[prefix] = is_store or real in self._store.parents
        if is_store:
            return
        for name, is_folder, is_dead in names_in(folder, list_ahead=True):
            if not is_folder:
                self._add_file(prefix, name, is_dead)
            elif not is_clutter_folder(name):
                self._add_folder(place_of(folder, name), (*ancestors, real))
