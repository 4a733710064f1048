"""Each entry of `text` names a text encoder, and says how it is given the captions."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from latent_assets.errors import suggest
from latent_assets.recipe.fields import ColumnName, Count, ModelLocation
from latent_assets.recipe.sections.base import Section, SwitchedSection
from latent_assets.recipe.sections.images import ImageSettings

CAPTION_MARK = "{}"
"""The caption replaces this mark in a template."""

_MASKED_PADDING = {"padded": True, "mask_padding": True}
_EDITING = {"max_length": 4096, "sees_controls": True}
# A style gives these keys their defaults. `models/text/prompts.py` adds the style's strings.
STYLES: dict[str, dict[str, Any]] = {
    "flux2": {"layer": [10, 20, 30], "max_length": 512, **_MASKED_PADDING},
    "flux2-klein": {"layer": [9, 18, 27], "max_length": 512, **_MASKED_PADDING},
    "kohya-clip": {},
    "qwen-image": {"max_length": 512},
    "qwen-image-edit": _EDITING,
    "qwen-image-edit-plus": {**_EDITING, "control_image": {"size": 384}},
    "sana": {"max_length": 300, "padding_side": "right", "text_mask": True, **_MASKED_PADDING},
    "wan": {"max_length": 512},
    "z-image": {"layer": -2, "max_length": 512},
}


def _as_layers(value: Any) -> Any:
    """Validate by hand for a single error message, as a pydantic union reports one per member."""
    layers = value if isinstance(value, list | tuple) else [value]
    if value is not None and not (layers and all(type(layer) is int for layer in layers)):
        raise ValueError(f"is {value!r:.40}. Give a whole number, or a list such as [9, 18, 27].")
    return value


def _as_template(template: str) -> str:
    if template.count(CAPTION_MARK) != 1:
        raise ValueError(f"is {template!r:.60}. Write {CAPTION_MARK} once, where the caption goes.")
    return template


def _uncut_by_default(image: Any) -> Any:
    """Resize a control whole unless a crop is named, as `image`'s default would cut a square."""
    if isinstance(image, Mapping) and "crop" not in image:
        return {"crop": "whole", "step": 32, **image}
    return image


def _as_style(name: str) -> str:
    if name not in STYLES:
        raise ValueError(f"is {name!r:.60}, but there is no such style. {suggest(name, STYLES)}")
    return name


class ChatSettings(SwitchedSection):
    """The caption becomes the user's turn in the tokenizer's chat template."""

    system: str | None = None
    """This text is a system turn before the user's."""
    generation_prompt: bool = True
    """If True, the prompt ends by opening the assistant's turn."""
    arguments: dict[str, JsonValue] = Field(default_factory=dict)
    """The chat template gets these variables, such as `enable_thinking`."""


class TextSettings(Section):
    name: ColumnName
    model: ModelLocation
    subfolder: str | None = None
    tokenizer: str | None = None
    """The tokenizer lies in this subfolder, if it is not in the usual one."""
    revision: str | None = None
    variant: str | None = None
    """A variant chooses among the files of weights: `fp16` takes `model.fp16.safetensors`."""
    style: Annotated[str, AfterValidator(_as_style)] | None = None
    """A style encodes as one of diffusers' pipelines does. The other keys override it."""
    template: Annotated[str, AfterValidator(_as_template)] | None = None
    chat: Annotated[bool | ChatSettings | None, BeforeValidator(ChatSettings.or_switch)] = None
    drop: Annotated[int, Field(strict=True, ge=0)] | None = None
    """This many tokens at the prompt's start are encoded, but not stored."""
    max_length: Annotated[Count, Field(ge=2)] | None = None
    """A prompt is cut so that at most this many tokens are stored."""
    layer: Annotated[int | tuple[int, ...] | None, BeforeValidator(_as_layers)] = None
    """This index into transformers' `hidden_states` replaces the last hidden state.

    The states of several layers are joined along the channels.
    """
    padded: bool = False
    """With this key, padding up to `max_length` is encoded and stored as if it were text."""
    mask_padding: bool | None = None
    """If True, the stored padding is hidden from the encoder's attention."""
    padding_side: Literal["left", "right"] | None = None
    """The stored padding lies on this side. The default is the tokenizer's."""
    text_mask: bool | None = None
    """If True, the column `text_mask/NAME` says which stored tokens are not padding."""
    projection: bool | None = None
    low_memory: bool | None = None
    """If True, a T5 is held in the type in which it was saved, as every larger model is."""
    sees_controls: bool | None = None
    """If True, the encoder is given each sample's control images with its caption."""
    control_image: Annotated[ImageSettings | None, BeforeValidator(_uncut_by_default)] = None
    """These keys resize each cropped control once more, for this encoder alone."""
    image_positions: Literal["grid", "sequence"] | None = None
    """An image's tokens are numbered by their rows and columns, or one by one as text is."""

    later_keys = (
        *("variant", "style", "template", "chat", "drop", "mask_padding", "padding_side"),
        *("text_mask", "low_memory", "sees_controls", "control_image", "image_positions"),
    )

    def _omitted_keys(self) -> set[str]:
        """Keep a null that overrides the style, since the style would fill an absent key again."""
        return super()._omitted_keys() - self._keys_of_style()

    def _keys_of_style(self) -> set[str]:
        return set(STYLES[self.style]) if self.style else set()

    @model_validator(mode="before")
    @classmethod
    def _apply_style(cls, data: Any) -> Any:
        if isinstance(data, Mapping) and isinstance(data.get("style"), str):
            return STYLES.get(data["style"], {}) | dict(data)
        return data

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        for key in ("control_image", "image_positions"):
            if getattr(self, key) and not self.sees_controls:
                raise ValueError(f"has `{key}`, which is for `sees_controls: true` only.")
        if self.control_image and self.control_image.flip:
            raise ValueError("has `flip` in `control_image`, but an encoder sees no mirror image.")
        if self.sees_controls and self.padded:
            raise ValueError("has both `sees_controls` and `padded`. Keep one.")
        for key in ("mask_padding", "padding_side"):
            if getattr(self, key) and not self.padded and key not in self._keys_of_style():
                raise ValueError(f"has `{key}`, which is for `padded: true` only.")
        return self
