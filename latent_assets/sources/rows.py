"""This module turns the rows of a file, in Hugging Face's layout of columns, into samples.

Parquet, Arrow and CIFAR files each have a `RowReader`, and share the choice of columns made here.
"""

import re
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import IO, Any, NamedTuple, Protocol

from latent_assets.errors import SourceError, UnreadableError, abridge
from latent_assets.hashing import digest_json
from latent_assets.recipe.user_files import parse_json
from latent_assets.sources import contract
from latent_assets.sources.archives import ArchiveFiles
from latent_assets.sources.captions import parsing
from latent_assets.sources.captions.parsing import CAPTION_FIELDS
from latent_assets.sources.context import SourceContext
from latent_assets.sources.contract import BrokenArchiveError, Sample
from latent_assets.sources.description import Doubt
from latent_assets.sources.file_types import IMAGES
from latent_assets.sources.labels import ranking
from latent_assets.sources.labels.parsing import parse_label
from latent_assets.sources.layout.inventory import Inventory, Records, by_folder, looking
from latent_assets.sources.layout.unread_captions import several_captions
from latent_assets.sources.layout.video_files import USE_VIDEO
from latent_assets.sources.partners.files import partner_title
from latent_assets.sources.paths import join_key, open_to_peek
from latent_assets.sources.repeats import is_switched_off
from latent_assets.sources.stamps import stamp_sample
from latent_assets.sources.tables.columns import class_in_cell
from latent_assets.sources.tables.fields import choose_field, with_inner_fields
from latent_assets.sources.videos import Content, StoredVideo, reader_of, sample_with

Row = dict[str, Any]

ROWS_AT_ONCE = 16


class RowReader(Protocol):
    """A row reader gives the rows of one open file.

    Attributes:
        schema: The file's columns, as a pyarrow schema.
        class_names: The name of each label, for each column that is marked as classes.
        row_share: The fraction of the file that the latest row makes up, from 0 to 1.
    """

    schema: Any
    class_names: dict[str, list[str]]
    row_share: float

    def rows(self, files: Sequence[str], others: Sequence[str]) -> Iterator[Row]:
        """Yield each row's cells in the columns of `files` and in the `others`.

        The samples' column comes first, and then their partners'. In the place of its bytes, a file
        that cannot be had may come as an `UnreadableError`, and a video as a `StoredVideo`.
        """

    def first_rows(self) -> list[Row]:
        """Return the first rows' cells in the columns of texts and numbers, or none on a fault."""


class ColumnNames(NamedTuple):
    image: str
    caption: str | None
    label: str | None
    key: str | None
    partners: dict[str, str]
    """Each control or mask has its column here, by the name of its input."""


class RowFiles(ArchiveFiles):
    """In this shard, each row has a sample's bytes, and perhaps its key, label and caption."""

    def __init__(self, context: SourceContext, files: Sequence[str]) -> None:
        super().__init__(context, files)
        self._keys_seen: set[str] = set()
        self._classes: dict[str, str] = {}
        """`labels.column` gives these classes, which are ranked at the end of the file."""
        self._caption_errors = parsing.CaptionErrorPolicy(self._options.captions.are_needed)

    @abstractmethod
    def _open_rows(self, archive: str, file: IO[bytes]) -> RowReader:
        """Return the reader of one of the shard's files, which is open."""

    def peek(self) -> Inventory | None:
        archive, reader, inventory = self._archives[0], None, None
        with arrows_faults_ignored(), open_to_peek(join_key(self._root, archive)) as file:
            reader = self._open_rows(archive, file)
            inventory = self._inventory(archive, reader, self._choose_columns(archive, reader))
            inventory.is_whole = False
        if reader:  # A column of partners that is missing stops the run before any work.
            self._partner_columns(archive, reader.schema)
        return inventory

    def _read(self, archive: str, status: bytes, file: IO[bytes]) -> Iterator[Sample]:
        import pyarrow

        stamp, keys = stamp_sample(status), []
        try:
            reader = self._open_rows(archive, file)
            columns = self._choose_columns(archive, reader)
            wanted = list(filter(None, [columns.caption, columns.label, columns.key]))
            others = [_outer_columns(reader.schema)[name] for name in wanted]
            inventory = self._inventory(archive, reader, columns)
            stamp = self._with_columns(stamp, columns)
            files = [columns.image, *columns.partners.values()]
            for number, row in enumerate(reader.rows(files, others)):
                if others != wanted:
                    row = dict(with_inner_fields(row))
                    row |= {name: None for name in wanted if name not in row}
                key = self._key_of(archive, number, row, columns)
                if self._takes(key):
                    keys.append(key)
                    self._annotate(key, f"row {number} of {archive}", row, columns)
                    sample = sample_with(_file_in(row[columns.image]), key, reader.row_share, stamp)
                    if columns.partners:
                        sample = replace(sample, partners=_partners_in(row, columns))
                    yield sample
                else:
                    inventory.outside_the_split.note(key, self._options.key_filter)
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            if isinstance(error, OSError) and error.errno:  # Only real I/O errors have an errno.
                raise
            raise BrokenArchiveError(str(error).partition("\n")[0]) from error
        inventory.folders = by_folder(keys)
        if first_list := self._caption_errors.first_list:
            inventory.noted["several-captions"] = several_captions(first_list)
        has_numbers = columns.label and not self._ranks_labels
        self._finish(inventory, keys, None if has_numbers else self._classes)
        is_renumbered = self._options.label_map or self._findings.ranked_classes
        if columns.label and not is_renumbered:
            names = reader.class_names.get(columns.label, [])
            self._findings = replace(self._findings, stated_classes=names)

    def _with_columns(self, stamp: str, columns: ColumnNames) -> str:
        """Make the samples' stamp differ for each choice of columns, which gives other files."""
        if not (self._options.columns.image or columns.partners):
            return stamp
        return digest_json([columns.image, columns.partners])[:8] + stamp

    def _takes(self, key: str) -> bool:
        return self._options.key_filter.takes(key) and not is_switched_off(self._context, key)

    @property
    def _ranks_labels(self) -> bool:
        return bool(self._options.labels and self._options.labels.column)

    def _inventory(self, archive: str, reader: RowReader, columns: ColumnNames) -> Inventory:
        """Return what the rules need of the file, apart from its keys."""
        table = self._context.caption_table
        inventory = Inventory(self._context, {}, archive)
        inventory.label_origin = ranking.named_origin(self._options)
        if columns.label:
            inventory.label_origin = f"the column {columns.label}"
        if table or columns.caption:
            inventory.caption_origin = table.name if table else f"the column {columns.caption}"
        if self._options.content == IMAGES and columns.image.lower() == "video":
            finding = f"The column {columns.image} of {archive} is read as images. {USE_VIDEO}"
            inventory.noted["unread-media"] = Doubt(finding)
        class_columns = list(reader.class_names)
        rows = list(map(with_inner_fields, reader.first_rows()))
        inventory.own_rows = Records("parquet", archive, rows, None, class_columns)
        return inventory

    def _choose_columns(self, archive: str, reader: RowReader) -> ColumnNames:
        options, schema, names = self._options, reader.schema, list(_outer_columns(reader.schema))
        named = options.columns
        # A table that the recipe names has the columns of its own kind.
        label_name = None if self._context.label_table else options.label_column
        caption_name = None if self._context.caption_table else named.caption
        label_key = "columns.label" if named.label else "labels.column"
        demanded = {"columns.image": named.image, "columns.caption": caption_name}
        for setting, name in (demanded | {label_key: label_name, "columns.key": named.key}).items():
            if name and not choose_field(names, name, (), archive):
                raise SourceError(f"{setting} is {name!r}, but {archive} has {abridge(names, 20)}.")
        partners = self._partner_columns(archive, schema)
        image = self._sample_column(archive, schema, partners.values())
        label = caption = None
        if label_name:
            label = choose_field(names, label_name, (), archive)
        elif options.finds_labels:
            label = self._usual_label_column(archive, reader)
        if options.captions.are_read and not self._context.caption_table:
            caption = choose_field(names, named.caption, CAPTION_FIELDS, archive)
        key = choose_field(names, named.key, (), archive)
        return ColumnNames(image, caption, label, key, partners)

    def _sample_column(self, archive: str, schema: Any, of_partners: Collection[str]) -> str:
        named, names = self._options.columns.image, [name.lower() for name in schema.names]
        binary = [name for name in _columns_of_files(schema) if named or name not in of_partners]
        usual = "video" if self._options.takes_videos and "video" in names else "image"
        # Beside an `image` of paths, a lone column of bytes is a mask or a thumbnail.
        is_lone = len(binary) == 1 and (usual not in names or usual in of_partners)
        if column := choose_field(binary, named, binary if is_lone else [usual], archive):
            return column
        found = f"files in {abridge(binary)}" if binary else "no files in it"
        fix = "Name a column of bytes in `columns.image`; one of URLs or paths will not do."
        if len(binary) > 1 and self._options.content == IMAGES:
            fix += " Another column can be the `column` of `controls` or of `mask`."
        raise SourceError(f"{archive} has {found}. {fix}")

    def _partner_columns(self, archive: str, schema: Any) -> dict[str, str]:
        binary, columns = _columns_of_files(schema), {}
        for name, settings in self._options.partners.items():
            if not (column := choose_field(binary, settings.column, (), archive)):
                raise SourceError(
                    f"{partner_title(name)} is to be in the column {settings.column}, but "
                    f"{archive} has no files there. Name a column of bytes: {abridge(binary)}."
                )
            columns[name] = column
        return columns

    def _usual_label_column(self, archive: str, reader: RowReader) -> str | None:
        """Return `label` if it can be used, or else the only column that is marked as classes."""
        schema = reader.schema
        if label := choose_field(schema.names, None, ["label"], archive):
            is_usable = self._options.label_map or _holds_integers(schema.field(label).type)
            return label if is_usable else None
        marked = [name for name in reader.class_names if _holds_integers(schema.field(name).type)]
        return marked[0] if len(marked) == 1 else None

    def _key_of(self, archive: str, number: int, row: Row, columns: ColumnNames) -> str:
        cell = row[columns.image]
        name = cell.get("path") if isinstance(cell, dict) else None
        key = f"{archive}/{row[columns.key] if columns.key else name}"
        if columns.key and (key in self._keys_seen or row[columns.key] is None):
            raise SourceError(
                f"row {number} of {archive} has no {columns.key} of its own. Check `columns.key`."
            )
        if not (columns.key or name) or key in self._keys_seen:
            key = f"{archive}/{number:06d}"
        if key in self._keys_seen:
            raise SourceError(f"{archive} gives two rows the key {key}. Set `columns.key`.")
        self._keys_seen.add(key)
        return key

    def _annotate(self, key: str, holder: str, row: Row, columns: ColumnNames) -> None:
        """Keep the row's label and caption."""
        if columns.label and row[columns.label] is not None:
            if not self._ranks_labels:
                self._labels[key] = parse_label(row[columns.label], holder, self._options.label_map)
            elif name := class_in_cell(row[columns.label], holder):
                self._classes[key] = name
        if columns.caption:
            several = self._options.captions.settings.several
            with self._caption_errors.applied():
                self._captions[key] = parsing.clean_caption(row[columns.caption], holder, several)


def _file_in(cell: Any) -> Content:
    data = cell["bytes"] if isinstance(cell, dict) else cell
    if isinstance(data, UnreadableError | StoredVideo):
        return data
    problem = "the row holds no file" if data is None else contract.size_problem(len(data))
    return UnreadableError(problem) if problem else data


def _partners_in(row: Row, columns: ColumnNames) -> dict[str, Callable[[], bytes]]:
    return {name: reader_of(_file_in(row[column])) for name, column in columns.partners.items()}


@contextmanager
def arrows_faults_ignored() -> Iterator[None]:
    import pyarrow

    with looking(), suppress(pyarrow.ArrowException, UnicodeError, OverflowError):
        yield


def marked_classes(schema: Any, features: Any = None) -> dict[str, list[str]]:
    """Return the names of the classes in each column that Hugging Face marks as a `ClassLabel`.

    `features` are those of a `dataset_info.json`. The default is the copy that the schema holds.
    """
    try:
        features = features or parse_json(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            column: list(map(str, feature.get("names") or ()))
            for column, feature in features.items()
            if isinstance(feature, dict)
            and feature.get("_type") == "ClassLabel"
            and column in schema.names
        }
    except (ValueError, LookupError, TypeError, AttributeError):
        return {}


def plain_columns(schema: Any) -> list[str]:
    return [field.name for field in schema if _is_plain(field.type)]


def _outer_columns(schema: Any) -> dict[str, str]:
    """Return the column that holds each name, which may be a struct's field, as `meta.label` is."""
    structs = [field for field in schema if _is_struct_without_bytes(field.type)]
    inner = {f"{outer.name}.{field.name}": outer.name for outer in structs for field in outer.type}
    return {name: name for name in schema.names} | {
        name: outer for name, outer in inner.items() if name not in schema.names
    }


def _is_struct_without_bytes(arrow_type: Any) -> bool:
    return str(arrow_type).startswith("struct") and "binary" not in str(arrow_type)


def _is_plain(arrow_type: Any) -> bool:
    """Tell whether a column holds whole numbers, texts, lists of texts, or a struct of such."""
    if _is_struct_without_bytes(arrow_type):
        return all(re.match(r"float|double", str(f.type)) or _is_plain(f.type) for f in arrow_type)
    return bool(
        re.fullmatch(
            r"u?int\d+|bool|(large_)?string|(\w*list|dictionary)<\w+[:=] ?(large_)?string.*",
            str(arrow_type),
        )
    )


def _columns_of_files(schema: Any) -> list[str]:
    return [field.name for field in schema if holds_bytes(field.type)]


def holds_bytes(arrow_type: Any) -> bool:
    if str(arrow_type).startswith("struct"):
        arrow_type = next((field.type for field in arrow_type if field.name == "bytes"), None)
    return bool(re.fullmatch(r"(large_)?binary(_view)?", str(arrow_type)))


def _holds_integers(arrow_type: Any) -> bool:
    return "int" in str(arrow_type).partition("<")[0]
