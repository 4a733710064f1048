"""This module finds the file, the label, the caption and the key in one item of a dataset."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from latent_assets.errors import (
    SourceError,
    SourceUnavailableError,
    UnreadableError,
    abridge,
    first_line,
)
from latent_assets.hashing import digest_bytes, digest_json
from latent_assets.recipe.user_files import open_file
from latent_assets.sources import pixels
from latent_assets.sources.captions.parsing import CAPTION_FIELDS, clean_caption
from latent_assets.sources.context import SourceOptions
from latent_assets.sources.contract import size_problem
from latent_assets.sources.file_types import IMAGES
from latent_assets.sources.tables.columns import class_in_cell
from latent_assets.sources.tables.fields import choose_field

_IMAGE_FIELDS = ("image", "img", "jpg", "png", "pixel_values")


class Item(NamedTuple):
    """An item is what a run takes from `dataset[index]`. The label is a number or a name."""

    file: bytes | UnreadableError
    key: str | None = None
    label: str | None = None
    caption: str | SourceError | None = None

    def digest(self) -> str:
        file = digest_bytes(self.file) if isinstance(self.file, bytes) else str(self.file)
        return digest_json([file, self.key, self.label, self.caption and str(self.caption)])[:16]


class Fields(NamedTuple):
    """These fields of an item are read."""

    image: str
    label: str | None
    caption: str | None
    key: str | None


def as_record(item: Any, holder: str, options: SourceOptions) -> tuple[Mapping[str, Any], Fields]:
    """Return an item as a mapping, with the fields to read. An error names `holder`."""
    if hasattr(item, "_asdict"):
        item = item._asdict()
    elif isinstance(item, tuple | list):
        if len(item) not in (1, 2):
            raise SourceError(
                f"{holder} has {len(item)} parts, but must be an image or an (image, label) pair. "
                "To give more, return a mapping with image, label, caption and key."
            )
        item = dict(zip(["image", "label"], item, strict=False))
    elif not isinstance(item, Mapping) or item.keys() == {"bytes", "path"}:
        item = {"image": item}
    names, named = [name for name in item if isinstance(name, str)], options.columns

    def choose(setting: str, name: str | None, usual: tuple[str, ...]) -> str | None:
        found = choose_field(names, name, usual, holder)
        if name and not found:
            raise SourceError(f"{setting} is {name!r}, but {holder} has {abridge(names, 20)}.")
        return found

    usual: tuple[str, ...] = ("audio", "image")
    if options.takes_videos and "video" in names:
        usual = ("video",)
    elif options.takes_videos or options.content == IMAGES:
        usual = _IMAGE_FIELDS
    if not (image := choose("columns.image", named.image, usual)):
        raise SourceError(f"{holder} has {abridge(names, 20)}. Name one in `columns.image`.")
    label = caption = None
    if options.finds_labels or (
        options.labels and options.labels.column and not options.labels.table
    ):
        label = choose("the column of labels", options.label_column, ("label",))
    if options.captions.are_read and not options.captions.settings.table:
        caption = choose("columns.caption", named.caption, CAPTION_FIELDS)
    # With a table, `columns.key` names that table's column, which the items need not have.
    key = choose("columns.key", None if options.named_tables else named.key, (named.key or "key",))
    return item, Fields(image, None if label == caption else label, caption, key)


def read_item(value: Any, holder: str, options: SourceOptions) -> Item:
    """Convert what the dataset has returned. Raise `SourceError` if it is of the wrong form."""
    record, fields = as_record(value, holder, options)
    key = label = None
    caption: str | SourceError | None = None
    if fields.key:
        key = _as_key(as_plain(record[fields.key]), holder)
    if fields.label:
        try:
            label = class_in_cell(as_plain(record[fields.label]), holder)
        except SourceError as error:
            raise SourceError(f"{error} Return one, or set `labels: false`.") from None
    if fields.caption:
        several = options.captions.settings.several
        try:
            caption = clean_caption(as_plain(record[fields.caption]), holder, several)
        except SourceError as error:
            caption = error
    try:
        file = _as_file(record[fields.image], holder, options)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        return Item(as_rejection(error, holder), key)  # PIL decodes an image only when it is used.
    problem = size_problem(len(file))
    return Item(UnreadableError(problem) if problem else file, key, label, caption)


def as_rejection(error: Exception, holder: str) -> UnreadableError:
    """Return the reason to reject an item. Raise instead if the machine is at fault."""
    cause = re.sub(r" at 0x\w+", "", f"{type(error).__name__}: {first_line(error):.200}")
    is_passing = isinstance(error, MemoryError | ConnectionError | TimeoutError)
    is_of_the_file = isinstance(error, FileNotFoundError | IsADirectoryError | PermissionError)
    if is_passing or (isinstance(error, OSError) and error.errno and not is_of_the_file):
        raise SourceUnavailableError(f"cannot read {holder}: {cause}. Run again.")
    return UnreadableError(f"the dataset raised {cause}")


def as_plain(value: Any) -> Any:
    """Turn numpy's and torch's values, tuples and paths into Python's numbers, lists and texts."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    return list(value) if isinstance(value, tuple) else value


def _as_key(value: Any, holder: str) -> str:
    key = str(value).removeprefix("./").lstrip("/")
    if not isinstance(value, str | int) or "\0" in key or {"", ".."} & {*key.split("/")}:
        raise SourceError(f"{holder} has the key {value!r:.80}. Give a name such as cat/1.jpg.")
    return key


def _as_file(value: Any, holder: str, options: SourceOptions) -> bytes:
    if isinstance(value, Mapping) and "bytes" in value:  # `datasets` leaves a file undecoded so.
        value = value.get("path") if value["bytes"] is None else value["bytes"]
    if value is None:
        raise ValueError("the item holds no file")
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, str | os.PathLike):
        with open_file(Path(value)) as file:
            if problem := size_problem(os.fstat(file.fileno()).st_size):
                raise ValueError(problem)
            return file.read()
    if options.content != IMAGES and not (options.takes_videos and isinstance(value, Image.Image)):
        feature = "Video" if options.takes_videos else "Audio"
        raise SourceError(
            f"{holder} is of the type {type(value).__name__}, but a clip must be a file's bytes or "
            f"its path. With `datasets`, cast the column to `{feature}(decode=False)`."
        )
    if isinstance(value, Image.Image):
        return pixels.image_as_file(value)
    if not hasattr(value, "shape"):
        raise SourceError(
            f"the image of {holder} is of the type {type(value).__name__}, but must be a PIL "
            "image, an array, a tensor, or a file's bytes or path."
        )
    try:
        return pixels.array_as_file(value)
    except pixels.NotPixelsError as error:
        raise SourceError(f"the image of {holder} {error}") from None
