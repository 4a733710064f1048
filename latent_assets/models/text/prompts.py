"""This module says how a caption becomes a prompt, before any tokenizer is loaded.

A style's strings must equal those of its pipeline byte for byte, so they are read from the
installed diffusers. Its source is parsed and not imported, since importing it takes seconds.
"""

import ast
import html
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latent_assets.errors import RecipeError
from latent_assets.recipe import TextSettings
from latent_assets.recipe.sections.text import CAPTION_MARK, ChatSettings

IMAGE_TOKEN = "<|image_pad|>"
IMAGE_MARK = f"<|vision_start|>{IMAGE_TOKEN}<|vision_end|>"
"""This mark stands for one image in a prompt of Qwen's vision-language models."""


@dataclass(frozen=True)
class CaptionWithImages:
    text: str
    images: Sequence[NDArray[np.uint8]] = field(compare=False)
    """Each image is (H, W, 3)."""
    content: str
    """This hash covers the text and the images."""


Caption = str | CaptionWithImages


def _repaired(caption: str) -> str:
    import ftfy

    return ftfy.fix_text(caption)


def _clean_as_wan(caption: str) -> str:
    unescaped = html.unescape(html.unescape(_repaired(caption)))
    return re.sub(r"\s+", " ", unescaped).strip()


_CLEANINGS: dict[str, Callable[[str], str]] = {
    "flux2": lambda caption: caption.replace("[IMG]", ""),
    "kohya-clip": _repaired,
    "sana": lambda caption: caption.lower().strip(),
    "wan": _clean_as_wan,
}


@dataclass(frozen=True)
class PromptFormat:
    """A format holds all that decides a prompt's text. The default leaves a caption as it is."""

    cleaning: str | None = None
    template: str = CAPTION_MARK
    chat: dict[str, Any] | None = None
    """These are the keys of `ChatSettings`."""
    has_content_parts: bool = False
    """A processor's chat template takes each turn as a list of parts, and not as a string."""
    drop: int = 0
    drops_instruction: bool = False
    """As in Sana, the template's tokens before the caption are dropped, but for the outer two."""
    image_label: str = IMAGE_MARK
    """Unless the template has places for them, images go before the caption under this label."""
    image_positions: str = "grid"
    splits_special_tokens: bool = False
    """A special token in a caption is read as plain text, such as the "!" with which SDXL pads."""

    @property
    def changes(self) -> dict[str, Any]:
        """Return the fields that differ from the default, which enter the fingerprint."""
        defaults = asdict(PromptFormat())
        return {key: value for key, value in asdict(self).items() if value != defaults[key]}

    @property
    def instruction(self) -> str:
        return self.template.partition(CAPTION_MARK)[0]

    def fill(self, caption: str, images: int = 0) -> str:
        """Return the template with the cleaned caption in it, and with a mark for each image."""
        if self.cleaning:
            caption = _CLEANINGS[self.cleaning](caption)
        template = self.template
        if not images:
            template = template.replace(IMAGE_MARK, "")
        elif IMAGE_MARK not in template:
            caption = "".join(self.image_label.format(n + 1) for n in range(images)) + caption
        return template.replace(CAPTION_MARK, caption)


def prompt_format(settings: TextSettings) -> PromptFormat:
    """Return the format of the entry's style, overridden by the entry's own keys."""
    prompt = _format_of_style(settings.style)
    if settings.template is not None:
        prompt = replace(prompt, template=settings.template)
    if settings.chat is False:
        prompt = replace(prompt, chat=None)
    elif isinstance(settings.chat, ChatSettings):
        prompt = replace(prompt, chat=settings.chat.model_dump())
    elif settings.chat and not prompt.chat:
        prompt = replace(prompt, chat=_chat())
    if settings.drop is not None:
        prompt = replace(prompt, drop=settings.drop, drops_instruction=False)
    if settings.image_positions:
        prompt = replace(prompt, image_positions=settings.image_positions)
    return prompt


def _format_of_style(style: str | None) -> PromptFormat:
    match style:
        case "flux2":
            system = _constant("flux2/system_messages.py", "SYSTEM_MESSAGE")
            chat = _chat(system=system, generation_prompt=False)
            return PromptFormat("flux2", chat=chat, has_content_parts=True)
        case "flux2-klein":
            return PromptFormat(chat=_chat(arguments={"enable_thinking": False}))
        case "z-image":
            return PromptFormat(chat=_chat(arguments={"enable_thinking": True}))
        case "qwen-image" | "qwen-image-edit" | "qwen-image-edit-plus":
            return _qwen_format(style)
        case "sana":
            lines = _constant("sana/pipeline_sana.py", "complex_human_instruction")
            return PromptFormat("sana", "\n".join(lines) + CAPTION_MARK, drops_instruction=True)
        case "kohya-clip" | "wan":
            if not find_spec("ftfy"):
                raise RecipeError(
                    f"the style {style} needs ftfy. Install latent-assets[text] again."
                )
            return PromptFormat(style, splits_special_tokens=style == "kohya-clip")
    return PromptFormat()


def _chat(**keys: Any) -> dict[str, Any]:
    return ChatSettings(**keys).model_dump()


def _qwen_format(style: str) -> PromptFormat:
    variant = style.removeprefix("qwen-image").replace("-", "_")
    file = f"qwenimage/pipeline_qwenimage{variant}.py"
    prompt = PromptFormat(
        template=_constant(file, "prompt_template_encode"),
        drop=_constant(file, "prompt_template_encode_start_idx"),
    )
    if style == "qwen-image-edit-plus":
        prompt = replace(prompt, image_label=_constant(file, "img_prompt_template"))
    if variant and _loses_the_grid(file):
        prompt = replace(prompt, image_positions="sequence")
    return prompt


def _loses_the_grid(pipeline: str) -> bool:
    """Tell whether the pipeline omits the argument by which transformers finds an image's grid."""
    argument = "mm_token_type_ids"
    is_needed = argument in _source("transformers", "models/qwen2_5_vl/modeling_qwen2_5_vl.py")
    return is_needed and argument not in _source("diffusers", f"pipelines/{pipeline}")


@cache
def _constant(pipeline: str, name: str) -> Any:
    """Return the literal that a file of diffusers assigns to a name, or gives as its default."""
    for found, value in _named_values(ast.parse(_source("diffusers", f"pipelines/{pipeline}"))):
        is_literal = isinstance(value, ast.Constant | ast.List)
        if found == name and is_literal and (literal := ast.literal_eval(value)):
            return literal
    raise RecipeError(
        f"the `style` takes {name} from diffusers' {pipeline}, but the installed version has none "
        "there. Upgrade diffusers, or describe the prompt with `template`, `chat` and `drop`."
    )


def _named_values(tree: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    for node in ast.walk(tree):
        match node:
            case ast.Assign([ast.Name(name) | ast.Attribute(attr=name)], value):
                yield name, value
            case ast.arguments(args=arguments, defaults=defaults):
                names = (argument.arg for argument in reversed(arguments))
                yield from zip(names, reversed(defaults), strict=False)


def _source(package: str, file: str) -> str:
    """Return the text of an installed package's file, which is empty if there is no such file."""
    spec = find_spec(package)
    assert spec
    assert spec.origin
    path = Path(spec.origin).parent / file
    return path.read_text("utf-8") if path.is_file() else ""
