"""The recipe's keys, their types and their defaults."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from latent_assets.errors import suggest

Compression = Literal["none", "zstd"]
Crop = Literal["adm", "bilinear", "bicubic"]
Precision = Literal["auto", "float32", "float16", "bfloat16"]
StoredType = Literal["float16", "float32"]


def _expand(text: str) -> str:
    if not text.strip():
        raise ValueError("is empty")

    def lookup(variable: re.Match[str]) -> str:
        if not os.environ.get(variable[1]):
            raise ValueError(f"uses {variable[0]}, which is not set. Set that variable.")
        return os.environ[variable[1]]

    return os.path.expanduser(re.sub(r"\$\{(\w+)\}", lookup, text))


def _folder(info: ValidationInfo) -> Path:
    return Path(info.context["folder"]) if info.context else Path.cwd()


def _anchor_path(text: str, info: ValidationInfo) -> str:
    expanded = _expand(text)
    if "://" in expanded:
        raise ValueError("is a URL, but only local paths are supported. Mount or copy the data.")
    return os.path.abspath(_folder(info) / expanded)


def _anchor_model(text: str, info: ValidationInfo) -> str:
    """An absolute path if the text can only be a path or names one that exists, else the text."""
    expanded = _expand(text)
    path = _folder(info) / expanded
    return os.path.abspath(path) if expanded.startswith(".") or path.exists() else expanded


def _as_list(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


def _read_exponent(value: Any) -> Any:
    """PyYAML takes `1e-3` for text."""
    return float(value) if isinstance(value, str) and re.fullmatch(r"\d+[eE]-\d+", value) else value


LocalPath = Annotated[str, AfterValidator(_anchor_path)]
ModelLocation = Annotated[str, AfterValidator(_anchor_model)]
# Strict, so that `size: true` is an error and not 1.
Count = Annotated[int, Field(strict=True, ge=1)]
Share = Annotated[float, Field(strict=True, ge=0, le=1), BeforeValidator(_read_exponent)]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if data is None:  # a heading with every line below it commented out
            return {}
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(
                    f"has an unknown key {key!r}. {suggest(str(key), cls.model_fields)}"
                )
        return data


class ImageSettings(_Section):
    size: Count = 256
    crop: Crop = "adm"
    flip: bool = False
    decode: Literal["corrected", "plain"] = "corrected"


class VaeSettings(_Section):
    model: ModelLocation = "stabilityai/sd-vae-ft-mse"
    subfolder: str | None = None
    revision: str | None = None
    variant: str | None = None
    attention: Literal["full"] = "full"


class FeatureSettings(_Section):
    name: str
    """What the column is called."""
    model: str | None = None
    """Which encoder computes it, if the name does not say."""
    weights: ModelLocation | None = None
    storage: StoredType | None = None

    @model_validator(mode="before")
    @classmethod
    def _accept_a_bare_name(cls, data: Any) -> Any:
        return {"name": data} if isinstance(data, str) else data

    @field_validator("name")
    @classmethod
    def _fit_for_a_folder(cls, name: str) -> str:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", name) or name == "zarr.json":
            raise ValueError(f"is {name!r}. Use letters, digits, '.', '_' and '-'.")
        return name


class Recipe(_Section):
    """A checked recipe, with every path absolute."""

    source: Annotated[tuple[LocalPath, ...], BeforeValidator(_as_list)]
    split: str | None = None
    store: LocalPath
    shard_size: Count = 4096
    image: ImageSettings = ImageSettings()
    vae: VaeSettings = VaeSettings()
    features: Annotated[tuple[FeatureSettings, ...], BeforeValidator(_as_list)] = ()
    precision: Precision = "auto"
    storage: StoredType = "float16"
    compression: Compression = "none"
    batch_size: Count | None = None
    num_workers: Annotated[int, Field(strict=True, ge=0)] | None = None
    max_rejected: Share = 0.1

    @model_validator(mode="after")
    def _check_lists(self) -> Self:
        if not self.source:
            raise ValueError("has an empty source. Name a folder, an archive or a pattern.")
        names = [feature.name for feature in self.features]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"has two features named {name!r}. Give each its own name.")
        return self
