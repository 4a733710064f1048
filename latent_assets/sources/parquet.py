"""A shard in a Parquet file with a sample in each row, as Hugging Face's datasets are."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import IO, Any, NamedTuple

from latent_assets.errors import SourceError, UnreadableError, abridge
from latent_assets.sources.archive_files import ArchiveFiles, BrokenArchiveError, deliver
from latent_assets.sources.caption_rules import Doubts
from latent_assets.sources.captions import CAPTION_FIELDS, as_caption, choose_field
from latent_assets.sources.contract import NO_LABEL, Sample, size_problem
from latent_assets.sources.labels import as_label
from latent_assets.sources.origin import SourceContext
from latent_assets.sources.parquet_rows import ParquetRows
from latent_assets.sources.stamps import stamp_sample
from latent_assets.strictness import warn_or_refuse

_MAGIC = b"PAR1"


class _Columns(NamedTuple):
    image: str
    caption: str | None
    label: str | None
    key: str | None


class ParquetFiles(ArchiveFiles):
    def __init__(self, origin: SourceContext, files: Sequence[str]) -> None:
        super().__init__(origin, files)
        self._labels: dict[str, int] = {}
        self._captions: dict[str, str | None] = {}
        self._doubts = Doubts(replace(origin.rules.captions, are_needed=True))

    def label(self, key: str) -> int:
        return self._labels[key]

    def caption(self, key: str) -> str | None:
        return self._captions.get(key)

    def _read(self, archive: str, status: bytes, file: IO[bytes]) -> Iterator[Sample]:
        import pyarrow

        stamp = stamp_sample(status)
        try:
            table = ParquetRows(file)
            columns = self._choose_columns(archive, table.schema)
            others = list(filter(None, [columns.caption, columns.label, columns.key]))
            for number, row in enumerate(table.read(columns.image, others)):
                key, content = self._take(archive, number, row, columns)
                yield Sample(key, partial(deliver, content), 1 / table.count, stamp=stamp)
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            if isinstance(error, OSError) and error.errno:  # the disk's; Arrow's own have no number
                raise
            raise BrokenArchiveError(str(error).partition("\n")[0]) from error

    def _choose_columns(self, archive: str, schema: Any) -> _Columns:
        named, names = self._rules.columns, schema.names
        for setting, name in named.model_dump(exclude_none=True).items():
            if not choose_field(names, name, (), archive):
                raise SourceError(
                    f"columns.{setting} is {name!r}, but {archive} has {abridge(names, 20)}."
                )
        holders = [field.name for field in schema if _holds_bytes(field.type)]
        # Beside an `image` of paths, a lone column of bytes is a mask or a thumbnail.
        is_lone = len(holders) == 1 and "image" not in map(str.lower, names)
        image = choose_field(holders, named.image, holders if is_lone else ["image"], archive)
        if not image:
            raise SourceError(
                f"{archive} has {f'files in {abridge(holders)}' if holders else 'no files in it'}. "
                "Name a column of bytes in `columns.image`; one of URLs or paths will not do."
            )
        takes_captions = self._rules.captions.are_read
        label = choose_field(names, named.label, ["label"], archive)
        is_asked_for = named.label or self._rules.label_map
        if (
            label
            and not is_asked_for
            and "int" not in str(schema.field(label).type).partition("<")[0]
        ):
            warn_or_refuse(
                f"{label} in {archive} is no label, as it holds no whole numbers. "
                "`label_map` can make it one.",
                strict=self._rules.strict,
            )
            label = None
        return _Columns(
            image,
            choose_field(names, named.caption, CAPTION_FIELDS, archive) if takes_captions else None,
            label,
            choose_field(names, named.key, (), archive),
        )

    def _take(
        self, archive: str, number: int, row: dict[str, Any], columns: _Columns
    ) -> tuple[str, bytes | UnreadableError]:
        """The row's key and its file. Its label and its caption are kept."""
        cell, place = row[columns.image], f"row {number} of {archive}"
        data, name = (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, None)
        key = f"{archive}/{row[columns.key] if columns.key else name}"
        if columns.key and (key in self._labels or row[columns.key] is None):
            raise SourceError(f"{place} has no {columns.key} of its own. Check `columns.key`.")
        if not (columns.key or name) or key in self._labels:
            key = f"{archive}/{number:06d}"
        if key in self._labels:
            raise SourceError(f"{archive} gives two rows the key {key}. Set `columns.key`.")
        label = row[columns.label] if columns.label else None
        self._labels[key] = (
            NO_LABEL if label is None else as_label(label, place, self._rules.label_map)
        )
        if columns.caption:
            with self._doubts.judged():
                self._captions[key] = as_caption(row[columns.caption], place)
        if isinstance(data, UnreadableError):
            return key, data
        problem = "the row holds no file" if data is None else size_problem(len(data))
        return key, UnreadableError(problem) if problem else data


def has_footer(file: IO[bytes]) -> bool:
    file.seek(max(file.seek(0, os.SEEK_END) - len(_MAGIC), 0))
    return file.tell() > 0 and file.read() == _MAGIC


def _holds_bytes(kind: Any) -> bool:
    if str(kind).startswith("struct"):
        kind = next((field.type for field in kind if field.name == "bytes"), None)
    return bool(re.fullmatch(r"(large_)?binary(_view)?", str(kind)))
