"""These sections say where a source's samples, labels and captions are."""

from typing import Any, Literal, Self

from pydantic import (
    TypeAdapter,
    ValidationInfo,
    field_validator,
    model_validator,
)

from latent_assets.recipe.fields import (
    ClassLevel,
    ClassPattern,
    FactoryName,
    PathOrUrl,
    as_list,
    recipe_folder,
)
from latent_assets.recipe.sections.base import Section, SwitchedSection
from latent_assets.recipe.sections.factories import FactorySettings

CacheFormat = Literal["repa", "edm2", "npz", "audio-npy"]

_LOCATIONS = TypeAdapter(tuple[PathOrUrl, ...])


class MemberSettings(Section):
    """These keys select a sample's archive members by file extension, as WebDataset does."""

    sample: str | None = None
    label: str | None = None
    caption: str | None = None
    archives: bool | None = None
    """If True, an archive inside an archive is read like a folder."""

    later_keys = ("archives",)

    @field_validator("sample", "label", "caption")
    @classmethod
    def _as_an_ending(cls, name: str | None) -> str | None:
        return name and name.lstrip(".").lower()


class ColumnSettings(Section):
    """These keys name the columns of Parquet files and tables, and the fields of JSON files."""

    image: str | None = None
    caption: str | None = None
    label: str | None = None
    key: str | None = None


class LabelSettings(SwitchedSection):
    """These keys say where a sample's class is. See docs/sources.md."""

    level: ClassLevel | None = None
    """The class is the folder at this depth of the key. With `all`, it is the folders' path."""
    pattern: ClassPattern | None = None
    """The class is what the group of this regular expression matches in the key."""
    table: PathOrUrl | None = None
    """This table lists each file with its class."""
    column: str | None = None
    """The class is in this column of a table or a Parquet file, or in this field of a JSON file."""
    numbers: bool | None = None
    """If True, a class's name is its label. If False, the label is the name's rank."""

    @model_validator(mode="after")
    def _check_places(self) -> Self:
        self.refuse_several("level", "pattern", "table")
        self.refuse_several("level", "pattern", "column")
        return self

    @property
    def names_a_place(self) -> bool:
        """Tell whether these keys replace the usual places of labels."""
        return bool(self.level or self.pattern or self.table or self.column)


class CaptionSettings(SwitchedSection):
    """These keys say where the captions are. See docs/sources.md."""

    table: PathOrUrl | None = None
    """This table lists each file with its caption."""
    table_names: str | None = None
    """Files whose names match this glob are tables for their folders, as `metadata.csv` is."""
    in_folder: str | None = None
    """The caption files lie in folders of this name, beside the samples' folders."""
    several: Literal["first", "first_line", "join", "all"] | None = None
    """A sample with a list of captions gets the `first`, one text with a line for each, or `all`.

    With `all`, each line of a text file is a caption too. `first_line` cuts the first caption after
    its first line, as kohya does.
    """

    @model_validator(mode="after")
    def _check_places(self) -> Self:
        self.refuse_several("table", "table_names", "in_folder")
        return self


class DatasetSettings(FactorySettings):
    """These keys name a function that builds the user's own dataset. See docs/own-datasets.md."""

    factory: FactoryName

    @model_validator(mode="before")
    @classmethod
    def _complete_a_factory(cls, data: Any, info: ValidationInfo) -> Any:
        if not isinstance(data, dict):
            return data
        return data | {"folder": data.get("folder") or str(recipe_folder(info))}

    @classmethod
    def or_locations(cls, value: Any, info: ValidationInfo) -> Any:
        """Validate by hand for one error message, as a pydantic union reports one per member."""
        if isinstance(value, dict):
            return cls.model_validate(value, context=info.context)
        return _LOCATIONS.validate_python(as_list(value), context=info.context)
