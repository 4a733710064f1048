"""This module finds the loose samples' partners, between the walk and the search for labels.

Partners that lie in the source are taken out of the walk, so they are neither samples nor classes.
"""

from collections.abc import Collection, Mapping
from functools import cache, partial

from latent_assets.errors import RecipeError, SourceError, abridge
from latent_assets.sources import paths
from latent_assets.sources.context import SourceContext
from latent_assets.sources.description import Doubt
from latent_assets.sources.file_types import METADATA_TABLES
from latent_assets.sources.kinds import ARROW, LOOSE, PARQUET
from latent_assets.sources.layout.inventory import split_key
from latent_assets.sources.members import split_at_archive
from latent_assets.sources.partners.files import PartnerFiles, partner_title
from latent_assets.sources.partners.in_folders import pair_by_name, prefix_in_source
from latent_assets.sources.partners.in_tables import TablePlace, column_spelling, pair_by_column
from latent_assets.sources.paths import SourcePath
from latent_assets.sources.walking import Walk, list_images


class PartnerFinder:
    """This finder pairs the samples of a walk with the recipe's controls and mask.

    Args:
        context: The context as far as it is known, which is without classes and captions.
        walk: The walk that has found the source's files.
        locations: The path of each folder and table that the recipe names.
        store: The store, which may lie in a folder of partners.
    """

    def __init__(
        self,
        context: SourceContext,
        walk: Walk,
        locations: Mapping[str, SourcePath],
        store: SourcePath,
    ) -> None:
        self._context, self._walk, self._locations = context, walk, locations
        self._root, self._partners = context.root, context.rules.partners
        self._images_in = cache(partial(list_images, store=store))
        self._with_rows: set[str] = set()
        """A table lists these samples, which stay samples even if they are another's partner."""

    def find(self) -> dict[str, PartnerFiles]:
        """Return the partners of the loose samples, by the names of their inputs."""
        self._leave_out_folders()
        self._refuse_other_kinds()
        if not (keys := self._walk.keys_of(LOOSE)):
            return {}
        found = {name: self._pair(name, keys) for name in self._partners}
        inside = {key for files in found.values() for key in self._keys_in_source(files)}
        self._walk.leave_out(inside - self._with_rows)
        return found

    def unread_partners(self, found: Mapping[str, PartnerFiles]) -> Doubt | None:
        """Find numbered images or columns, such as `cat_2.png`, that no partner reads."""
        columns = {column_spelling(each.column) for each in self._partners.values() if each.column}
        for name, files in found.items():
            if self._partners[name].column:
                unread = [each for each in files.further if column_spelling(each) not in columns]
                subject, key = f"The columns {abridge(unread, 3)}", "column"
            else:
                alike = (other for other in found.values() if other.root == files.root)
                read = {file for other in alike for file in other.by_key.values()}
                unread = [file for file in files.further if file not in read]
                subject, key = f"Files such as {', '.join(unread[:3])} in {files.root}", "suffix"
            if unread:
                return Doubt(
                    f"{subject} seem to be further control images, which are not read. To read "
                    f"them, give `controls` an entry with a `name` and a `{key}` for each number."
                )
        return None

    def _leave_out_folders(self) -> None:
        """Leave out each folder of partners in the source, unless it holds the samples too."""
        for name, settings in self._partners.items():
            if not settings.folder:
                continue
            folder = self._locations[settings.folder]
            if not folder.is_dir():
                raise RecipeError(
                    f"{partner_title(name)} is to be in {settings.folder}, but there is no such "
                    f"folder.{paths.mount_hint(folder)}"
                )
            prefix = prefix_in_source(self._root, folder)
            if prefix is None or any(base.startswith(prefix) for base in self._context.bases):
                continue
            keys = (key for kind in self._walk.kinds() for key in self._walk.keys_of(kind))
            if not all(key.startswith(prefix) for key in keys):
                self._walk.leave_out(folders=[prefix])

    def _refuse_other_kinds(self) -> None:
        for name, settings in self._partners.items():
            fitting = (LOOSE, PARQUET, ARROW) if settings.column else (LOOSE,)
            if kind := next((each for each in self._walk.kinds() if each not in fitting), None):
                fix = "Unpack it, or leave it out with `exclude`."
                if kind in (PARQUET, ARROW):
                    fix = "Name the `column` that has the images, in the place of the `folder`."
                raise RecipeError(
                    f"{partner_title(name)} cannot be paired with the samples in "
                    f"{self._walk.keys_of(kind)[0]}. {fix}"
                )

    def _pair(self, name: str, keys: Collection[str]) -> PartnerFiles:
        settings = self._partners[name]
        if settings.column:
            tables, key_column = self._tables(name), self._context.rules.columns.key
            files, with_rows = pair_by_column(self._root, keys, tables, settings.column, key_column)
            self._with_rows |= with_rows
            return files
        assert settings.folder
        folder = self._locations[settings.folder]
        images = self._images_in(folder)
        # Without a suffix, a sample in the folder would be its own partner.
        if not settings.suffix and (own := self._samples_below(folder, keys)):
            images = [image for image in images if image not in own]
        return pair_by_name(self._root, keys, folder, images, settings.suffix)

    def _samples_below(self, folder: SourcePath, keys: Collection[str]) -> set[str]:
        """Return the paths from a folder to the samples that lie in it."""
        if (prefix := prefix_in_source(self._root, folder)) is not None:
            return {key.removeprefix(prefix) for key in keys if key.startswith(prefix)}
        way_down = prefix_in_source(folder, self._root)
        return set() if way_down is None else {way_down + key for key in keys}

    def _keys_in_source(self, files: PartnerFiles) -> list[str]:
        names = [*files.by_key.values(), *files.spare]
        if (prefix := prefix_in_source(self._root, files.root)) is not None:
            return [prefix + name for name in names]
        if (way_down := prefix_in_source(files.root, self._root)) is not None:
            return [name.removeprefix(way_down) for name in names if name.startswith(way_down)]
        return []

    def _tables(self, name: str) -> list[TablePlace]:
        """Return the table that the recipe names for the captions, or else the folders' own."""
        rules = self._context.rules.captions
        if location := rules.settings.table:
            path = self._locations[location]
            if not (path.exists() or split_at_archive(path)):
                raise RecipeError(f"captions.table is {location}, but there is no such file.")
            return [TablePlace(path, None, is_metadata=False)]
        tables = []
        for key in sorted(self._walk.tables):
            file_name = split_key(key)[1]
            if rules.settings.table_names:
                is_wanted = rules.is_table(file_name)
            else:
                is_wanted = file_name.lower() in METADATA_TABLES
            if is_wanted:
                path = paths.join_relative(self._root, key)
                tables.append(TablePlace(path, key, is_metadata=not rules.settings.table_names))
        if not tables:
            raise SourceError(
                f"{partner_title(name)} is to be in the column {self._partners[name].column}, but "
                "the source has no table such as metadata.jsonl. Name one in `captions.table`."
            )
        return tables
