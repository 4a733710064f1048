"""The types of a recipe's values: paths that expand, and numbers that are checked."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationInfo

_CHECKPOINT_SUFFIXES = (".safetensors", ".ckpt", ".pt", ".pth", ".pth.tar", ".bin")


def _expand(text: str) -> str:
    if not text.strip():
        raise ValueError("is empty")
    if "\0" in text:
        raise ValueError("holds a NUL character. Write a Windows path with forward slashes.")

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
    is_path = expanded.startswith(".") or expanded.lower().endswith(_CHECKPOINT_SUFFIXES)
    return os.path.abspath(path) if is_path or path.exists() else expanded


def as_list(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


def _read_exponent(value: Any) -> Any:
    """PyYAML takes `1e-3` for text."""
    return float(value) if isinstance(value, str) and re.fullmatch(r"\d+[eE]-\d+", value) else value


def _as_switch_or_auto(value: Any) -> Any:
    """One message, where a union would give one for each of its members."""
    try:
        return value if value == "auto" else TypeAdapter(bool).validate_python(value)
    except ValueError:
        raise ValueError("should be auto, true or false.") from None


Compile = Annotated[bool | Literal["auto"], BeforeValidator(_as_switch_or_auto)]
LocalPath = Annotated[str, AfterValidator(_anchor_path)]
ModelLocation = Annotated[str, AfterValidator(_anchor_model)]
# Strict, so that `size: true` is an error and not 1.
Count = Annotated[int, Field(strict=True, ge=1)]
Share = Annotated[float, Field(strict=True, ge=0, le=1), BeforeValidator(_read_exponent)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False), BeforeValidator(_read_exponent)]
Positive = Annotated[Number, Field(gt=0)]
