"""This module reads the captions in Hugging Face's `metadata.csv` and `metadata.jsonl`."""

import csv
import io
import posixpath
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

from latent_assets.errors import SourceError, abridge, get_logger
from latent_assets.recipe.user_files import encoding_of
from latent_assets.sources.captions import parsing
from latent_assets.sources.captions.parsing import CaptionLimitError, caption_error
from latent_assets.sources.table_rows import TableReader, long_csv_fields

logger = get_logger(__name__)

_DELIMITERS = ",;\t"


class MetadataTable:
    """A metadata table has a record for each file, with the file's name and its caption.

    Errors call the table `name`. A row that is over a limit is reported to `errors` and left out.
    """

    def __init__(self, file: IO[bytes], name: str, errors: parsing.CaptionErrorPolicy) -> None:
        encoding = encoding_of(file.read(2))
        file.seek(0)
        self._text = io.TextIOWrapper(file, encoding)
        self._reader = TableReader(self._text, self._report_long_row, strict=True)
        self._name = name
        self._errors = errors

    def read_captions(
        self, field: str | None, is_sample: Callable[[str], bool] = lambda _: True
    ) -> dict[str, str]:
        """Return the captions by their paths below the table's folder, and close the file.

        A path for which `is_sample` is false gets an empty caption, to save memory.
        """
        is_csv = self._name.lower().endswith(".csv")
        captions: dict[str, str] = {}
        has_rows, other_fields = False, set[str]()
        with parsing.explaining_bad_encoding(self._name), self._text, long_csv_fields():
            for row in self._csv_records() if is_csv else self._reader.lines():
                line = self._line
                try:
                    record = _parse_json_line(row, line) if isinstance(row, str) else row
                    caption = parsing.caption_in_record(record, line, field)
                except CaptionLimitError as error:
                    self._errors.warn_or_raise(error)
                    continue
                has_rows = True
                if caption:
                    path = _path_in(record, line)
                    kept = caption if is_sample(path) else ""
                    if captions.setdefault(path, kept) != kept:
                        raise caption_error(f"{self._name} gives {path} two captions. Keep one.")
                elif not captions:
                    other_fields.update(record)
        if has_rows and not captions:
            self._report_no_captions(field, abridge(sorted(other_fields)))
        return captions

    @property
    def _line(self) -> str:
        """Name the line that was read last, as the subject of a message."""
        return f"{self._name}, line {self._reader.line_number},"

    def _csv_records(self) -> Iterator[dict[str, Any]]:
        table = self._reader.find_header(_DELIMITERS, lambda row: "file_name" in row)
        table = table or self._reader.find_header(_DELIMITERS, lambda row: "file name" in row)
        if not table:
            logger.warning("%s has no column file_name, so it gives no captions.", self._name)
            return
        header, rows, delimiter = table
        if repeated := [column for column in header if column and header.count(column) > 1]:
            raise caption_error(f"{self._name} has two columns called {repeated[0]}.")
        width = max(number for number, column in enumerate(header, 1) if column)
        try:
            for row in rows:
                if any(row[width:]):
                    raise caption_error(
                        f"{self._line} has a cell without a heading. Put quotes around a caption "
                        f"that holds {delimiter!r}."
                    )
                if len(row) < width:
                    raise caption_error(
                        f"{self._line} has fewer cells than the header. Give it all {width}, and "
                        f"put quotes around a caption that holds {delimiter!r} or a line break."
                    )
                if row != header:  # Tables that were joined with `cat` repeat their header.
                    yield dict(zip(header, row, strict=False))
        except csv.Error as error:
            raise caption_error(f"{self._line} is not CSV ({error}).") from None

    def _report_long_row(self, problem: str) -> None:
        self._errors.warn_or_raise(CaptionLimitError(f"{self._name}, {problem}"))

    def _report_no_captions(self, field: str | None, other_fields: str) -> None:
        if field:
            raise SourceError(f"{self._name} has no captions in {field!r}. It has {other_fields}.")
        advice = f"If one of {other_fields} holds them, name it in `columns.caption`."
        logger.warning("%s gives no captions. %s", self._name, advice)


def _parse_json_line(text: str, holder: str) -> dict[str, Any]:
    record = parsing.parse_record(text.removeprefix("\ufeff"), holder)
    if not isinstance(record, dict):
        raise caption_error(f"{holder} is not a JSON object. Put one on each line.")
    return record


def _path_in(record: Mapping[str, Any], holder: str) -> str:
    field = parsing.choose_field(record, None, ["file_name"], holder)
    field = field or parsing.choose_field(record, None, ["file name"], holder)
    file = record[field] if field else None
    if not (file and isinstance(file, str)):
        raise caption_error(f"{holder} has a caption but no file_name. Add it.")
    return posixpath.normpath(file.strip().replace("\\", "/"))
