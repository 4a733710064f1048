"""This module takes the captions from a table's rows. `pairing` then finds each row's sample."""

from collections.abc import Callable

from latent_assets.errors import SourceError, abridge
from latent_assets.sources.captions import parsing
from latent_assets.sources.captions.parsing import CaptionRules, caption_error
from latent_assets.sources.tables.columns import required_file
from latent_assets.sources.tables.fields import RecordLimitError, choose_field
from latent_assets.sources.tables.formats import Row, Table, TableError
from latent_assets.sources.tables.lists import SECOND_CELL


def read_captions(
    table: Table,
    rules: CaptionRules,
    errors: parsing.CaptionErrorPolicy,
    is_sample: Callable[[str], bool] = lambda _: True,
) -> dict[str, str]:
    """Return the captions by the paths that the table gives.

    A row that is over a limit is reported to `errors` and left out. A path for which `is_sample` is
    false gets an empty caption, to save memory.
    """
    captions: dict[str, str] = {}
    several, other_columns = rules.settings.several, set[str]()
    try:
        for row in table.rows(errors.warn_or_raise):
            column = _caption_column(row, table, rules.field)
            try:
                caption = column and parsing.clean_caption(row.cells[column], row.place, several)
            except RecordLimitError as error:
                errors.warn_or_raise(error)
                continue
            if not caption:
                if not captions:
                    other_columns.update(row.cells)
                continue
            path = required_file(table, row, "caption")
            kept = caption if is_sample(path) else ""
            if several == "all" and kept and path in captions:
                with errors.applied():
                    both = [captions[path], kept]
                    captions[path] = parsing.joined_captions(both, row.place) or ""
                continue
            if captions.setdefault(path, kept) == kept or several in ("first", "first_line"):
                continue
            if not several:
                raise TableError(
                    f"{table.name} gives {path} two captions. Keep one, or set "
                    "`captions.several` to first, join or all."
                )
            captions[path] += f"\n{kept}"
    except TableError as error:
        raise caption_error(str(error)) from None
    if other_columns and not captions and (rules.field or not table.is_metadata):
        where = f"in {rules.field!r}" if rules.field else "under a usual heading"
        raise SourceError(
            f"{table.name} has no captions {where}. It has {abridge(sorted(other_columns), 20)}. "
            "Name the column in `columns.caption`, or fill it if it is empty."
        )
    return captions


def _caption_column(row: Row, table: Table, named: str | None) -> str | None:
    column = choose_field(row.cells, named, parsing.CAPTION_FIELDS, row.place)
    if column or named or table.is_metadata:
        return column
    return SECOND_CELL if SECOND_CELL in row.cells else None
