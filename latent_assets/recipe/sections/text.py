"""Each entry of `text` names a text encoder, and says how it is given the captions."""

from typing import Annotated

from pydantic import (
    Field,
)

from latent_assets.recipe.fields import (
    ColumnName,
    Count,
    ModelLocation,
)
from latent_assets.recipe.sections.base import Section


class TextSettings(Section):
    name: ColumnName
    model: ModelLocation
    subfolder: str | None = None
    tokenizer: str | None = None
    """The tokenizer lies in this subfolder, if it is not in the usual one."""
    revision: str | None = None
    variant: str | None = None
    """A variant chooses among the files of weights: `fp16` takes `model.fp16.safetensors`."""
    max_length: Annotated[Count, Field(ge=2)] | None = None
    layer: Annotated[int, Field(strict=True)] | None = None
    """This index into transformers' `hidden_states` replaces the last hidden state."""
    padded: bool = False
    """With this key, padding up to `max_length` is encoded and stored as if it were text."""
    projection: bool | None = None

    sees_controls: bool | None = None
    """If True, the encoder is given each sample's control images with its caption."""

    later_keys = ("variant", "sees_controls")
