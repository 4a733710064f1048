"""This module turns captions, with any control images, into the tokens that an encoder reads."""

import re
from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import transformers
from numpy.typing import NDArray

from latent_assets.errors import ModelError, RecipeError, first_line
from latent_assets.models.repository import ModelFiles, read_json
from latent_assets.models.text.loading import loading
from latent_assets.models.text.prompts import IMAGE_TOKEN, Caption
from latent_assets.models.text.tokenizer_files import CHAT_TEMPLATE, PROCESSORS_CHAT_TEMPLATE

if TYPE_CHECKING:
    from latent_assets.models.text.encoder import TextEncoder

# These model types do not take the class that their tokenizer's files name. FLUX.2's files name
# Llama's, with which early versions of transformers 5 split a Mistral's words wrongly.
_TOKENIZER_CLASSES = {
    "t5": "T5Tokenizer",
    "clip": "CLIPTokenizer",
    "clip_text_model": "CLIPTokenizer",
    "mistral3": "PreTrainedTokenizerFast",
}
_FIXED_DATE = datetime(2025, 1, 1)


class Patches(NamedTuple):
    """An image processor has cut one image into these patches."""

    values: NDArray[np.float32]
    """The values are (patches, values of a patch)."""
    grid: NDArray[np.int64]
    """The grid counts the patches in time, in height and in width."""


class Tokens(NamedTuple):
    ids: list[int]
    is_truncated: bool
    has_unknown_tokens: bool
    is_real: list[int]
    """This list has 0 for each token that is padding, and 1 for every other."""
    images: Sequence[Patches] = ()


class PromptTokenizer:
    """A prompt tokenizer applies an encoder's templates, cuts the prompts and pads them."""

    def __init__(self, encoder: "TextEncoder") -> None:
        settings, files = encoder.settings, encoder.tokenizer
        self._name, self._prompt, self._is_padded = settings.name, encoder.prompt, settings.padded
        self.tokenizer = tokenizer = _load_tokenizer(files, encoder.files.config["model_type"])
        self.image_token = tokenizer.convert_tokens_to_ids(IMAGE_TOKEN)
        self.image_processor: Any = None
        if settings.sees_controls:
            with loading(files.name):
                kind: Any = transformers.AutoImageProcessor
                self.image_processor = kind.from_pretrained(
                    files.weights[0].parent, trust_remote_code=False
                )
        if settings.padding_side:
            tokenizer.padding_side = settings.padding_side
        self.dropped = range(self._prompt.drop)
        """The tokens at these positions are encoded, but not stored."""
        if self._prompt.drops_instruction:
            self.dropped = range(1, len(tokenizer.encode(self._prompt.instruction)) - 1)
        self._limit = encoder.max_length + len(self.dropped)
        if self.dropped and self._is_padded and tokenizer.padding_side == "left":
            raise RecipeError(
                f"{self._name} drops a prompt's first tokens, but its padding comes before them. "
                "Set `padding_side: right`."
            )
        if self._prompt.chat and not tokenizer.chat_template:
            raise ModelError(
                f"{self._name} needs a chat template, but the tokenizer of {files.name} has none. "
                "Give the model's instruction-tuned tokenizer, or use `template`."
            )

    def __call__(self, captions: Sequence[Caption]) -> list[Tokens]:
        return list(map(self._tokenize, captions))

    def stored_mask(self, tokens: Tokens) -> NDArray[np.uint8]:
        """Return an entry for each stored token, which is 0 for padding and otherwise 1."""
        return np.delete(np.array(tokens.is_real, np.uint8), self.dropped)

    def check(self, tokens: Tokens, key: str) -> None:
        """Raise ModelError unless the prompt has the tokens to drop, and all its images' tokens."""
        if (length := sum(tokens.is_real)) < len(self.dropped):
            raise ModelError(
                f"{self._name} drops {len(self.dropped)} tokens, but the prompt of {key} has only "
                f"{length}. Set `drop` to the number of tokens before the caption."
            )
        needed = sum(map(self._count_tokens, tokens.images))
        found = tokens.ids.count(self.image_token)
        if found < needed:
            raise ModelError(
                f"the control images of {key} take {needed} tokens, which do not fit in the "
                f"max_length of {self._name}. Raise it, or shrink them with `control_image`."
            )
        if tokens.images and found > needed:
            raise ModelError(
                f"the caption of {key} has {IMAGE_TOKEN}, which stands for an image. Remove it."
            )

    def positions(self, tokens: Tokens, length: int) -> NDArray[np.int64]:
        """Return (3, length) positions in time, height and width, for Qwen's rotary embedding.

        transformers finds them on the device, for which it would wait at every prompt.
        """
        positions, end = np.tile(np.arange(length), (3, 1)), 0
        for image in tokens.images if self._prompt.image_positions == "grid" else ():
            start = tokens.ids.index(self.image_token, end)
            end, first = start + self._count_tokens(image), positions[0, start]
            rows, columns = image.grid[1:] // self.image_processor.merge_size
            positions[:, start:end] = first + np.indices((1, rows, columns)).reshape(3, -1)
            positions[:, end:] = first + max(rows, columns) + np.arange(length - end)
        return positions

    def _count_tokens(self, image: Patches) -> int:
        return int(image.grid.prod() // self.image_processor.merge_size**2)

    def _tokenize(self, caption: Caption) -> Tokens:
        tokenizer, images = self.tokenizer, []
        if isinstance(caption, str):
            prompt = self._prompt.fill(caption)
        else:
            images = list(map(self._cut_into_patches, caption.images))
            prompt = self._prompt.fill(caption.text, len(images))
        adds_special_tokens = True
        if self._prompt.chat:
            prompt = self._as_chat(prompt, **self._prompt.chat)
            # A chat template may have written the start token already.
            adds_special_tokens = not tokenizer.bos_token or not prompt.startswith(
                tokenizer.bos_token
            )
        (encoding,) = tokenizer(
            [self._with_image_tokens(prompt, images)],
            add_special_tokens=adds_special_tokens,
            split_special_tokens=self._prompt.splits_special_tokens
            or tokenizer.split_special_tokens,
            truncation=True,
            max_length=self._limit,
            padding="max_length" if self._is_padded else False,
        ).encodings
        ids, is_real = encoding.ids, encoding.attention_mask
        # CLIP's unknown token also ends and pads a text, so only the text's own tokens count.
        kinds = zip(ids, encoding.special_tokens_mask, strict=True)
        has_unknown_tokens = (tokenizer.unk_token_id, 0) in kinds
        if len(ids) == len(self.dropped):
            # Many tokenizers give an empty caption no token, but a row must have one.
            ids, is_real = [*ids, tokenizer.eos_token_id or 0], [*is_real, 1]
        return Tokens(ids, bool(encoding.overflowing), has_unknown_tokens, is_real, images)

    def _as_chat(
        self, text: str, system: str | None, generation_prompt: bool, arguments: dict[str, Any]
    ) -> str:
        messages: list[dict[str, Any]] = [{"role": "user", "content": text}]
        if system is not None:
            messages.insert(0, {"role": "system", "content": system})
        if self._prompt.has_content_parts:
            for message in messages:
                message["content"] = [{"type": "text", "text": message["content"]}]
        try:
            prompt: str = self.tokenizer.apply_chat_template(
                messages,
                chat_template=_with_fixed_date(self.tokenizer.get_chat_template()),
                tokenize=False,
                add_generation_prompt=generation_prompt,
                **arguments,
            )
        except Exception as error:  # A template raises whatever its author chose.
            raise ModelError(
                f"the chat template of {self._name} fails ({first_line(error)}). Check `chat`."
            ) from error
        return prompt

    def _cut_into_patches(self, image: NDArray[np.uint8]) -> Patches:
        try:
            cut = self.image_processor(images=[image.copy()], input_data_format="channels_last")
        except ValueError as error:
            raise ModelError(
                f"{self._name} cannot take a control image of {image.shape[1]}x{image.shape[0]} "
                f"pixels ({first_line(error)}). Change the control's crop."
            ) from error
        return Patches(np.asarray(cut["pixel_values"]), np.asarray(cut["image_grid_thw"][0]))

    def _with_image_tokens(self, prompt: str, images: list[Patches]) -> str:
        """Repeat the token in each image's mark, once for each of the image's embeddings."""
        expanded, *parts = prompt.split(IMAGE_TOKEN, len(images))
        for image, part in zip(images, parts, strict=True):
            expanded += IMAGE_TOKEN * self._count_tokens(image) + part
        return expanded


def _with_fixed_date(template: str) -> str:
    """Replace today's date, which Llama 3.2's chat template writes but no fingerprint covers.

    The template itself is edited, since transformers lets no variable be a function.
    """
    call = r"""strftime_now\((["'])(.*?)\1\)"""
    return re.sub(call, lambda found: repr(_FIXED_DATE.strftime(found[2])), template)


def _load_tokenizer(files: ModelFiles, model_type: str) -> Any:
    kind = getattr(transformers, _TOKENIZER_CLASSES.get(model_type, "AutoTokenizer"))
    with loading(files.name):
        tokenizer = kind.from_pretrained(files.weights[0].parent, trust_remote_code=False)
    paths = {path.name: path for path in files.weights}
    if PROCESSORS_CHAT_TEMPLATE in paths and CHAT_TEMPLATE not in paths:
        tokenizer.chat_template = read_json(paths[PROCESSORS_CHAT_TEMPLATE]).get("chat_template")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer
