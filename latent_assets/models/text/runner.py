"""This module runs a text encoder on captions, in batches of similar lengths."""

from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from latent_assets.errors import ModelError
from latent_assets.models.contract import NO_TOKEN, EncodedBatch, Usage
from latent_assets.models.device import Device
from latent_assets.models.memory import BatchLimit
from latent_assets.models.runner import Runner
from latent_assets.models.text.encoder import TextEncoder
from latent_assets.models.text.language_model import PromptsWithImages
from latent_assets.models.text.prompts import Caption
from latent_assets.models.text.tokenizing import Tokens
from latent_assets.recipe import Precision, StoredType

_BATCH_SIZE = 32
_BATCH_SIZE_WITH_IMAGES = 4


class Embedding(NamedTuple):
    states: NDArray[Any]
    """The states are (tokens, channels)."""
    pooled: NDArray[Any] | None
    is_truncated: bool
    has_unknown_tokens: bool
    """This flag says that the tokenizer replaced part of the text with the unknown token."""


class EncodedTexts(NamedTuple):
    embeddings: dict[Caption, Embedding]
    """Each embedding is listed under its text."""
    usage: Usage
    seconds: float


class TextRunner:
    def __init__(
        self, encoder: TextEncoder, device: Device, precision: Precision, storage: StoredType
    ) -> None:
        self._encoder = encoder
        self._device = device
        self._tokenizer = encoder.load_tokenizer()
        self._runner = Runner(encoder, device, precision, storage)
        sees_controls = encoder.settings.sees_controls
        self._limit = BatchLimit(_BATCH_SIZE_WITH_IMAGES if sees_controls else _BATCH_SIZE)

    def start(self, keys_by_text: Mapping[Caption, str]) -> Callable[[], EncodedTexts]:
        """Queue these texts, and return a function that waits for them. Errors quote the keys."""
        tokens = dict(zip(keys_by_text, self._tokenizer(list(keys_by_text)), strict=True))
        for text, key in keys_by_text.items():
            self._check(tokens[text], key)
        texts = sorted(tokens, key=lambda text: -len(tokens[text].ids))
        # The mode is chosen on the first few texts, so they include the longest and the shortest.
        texts.insert(1, texts.pop())
        keys = [keys_by_text[text] for text in texts]
        start_part = partial(self._start_part, [tokens[text] for text in texts], keys)
        waits = self._limit.in_parts(start_part, keys)
        # The images' patches are large, and need not wait for the writer.
        tokens = {text: each._replace(images=()) for text, each in tokens.items()}

        def finish() -> EncodedTexts:
            parts = [wait() for wait in waits]
            rows = zip(texts, (row for part in parts for row in part.values), strict=True)
            return EncodedTexts(
                {text: self._embedding(tokens[text], row) for text, row in rows},
                reduce(Usage.merge, (part.usage for part in parts)),
                sum(part.seconds for part in parts),
            )

        return finish

    def _check(self, tokens: Tokens, key: str) -> None:
        if (highest := max(tokens.ids)) >= (size := self._encoder.vocabulary_size):
            raise ModelError(
                f"the caption of {key} has the token number {highest}, but "
                f"{self._encoder.files.name} has embeddings for only {size} tokens. "
                "Give the text encoder that was saved with this tokenizer's added tokens."
            )
        self._tokenizer.check(tokens, key)

    def _start_part(
        self, tokens: list[Tokens], keys: list[str], part: slice
    ) -> Callable[[], EncodedBatch]:
        return self._runner.start(self._upload(tokens[part]), keys[part])

    def _upload(self, prompts: list[Tokens]) -> Any:
        """Return the network's input, in which the shorter prompts are filled up at their ends."""
        upload, longest = self._device.upload, max(len(tokens.ids) for tokens in prompts)
        ids = np.full((len(prompts), longest), NO_TOKEN)
        for row, tokens in zip(ids, prompts, strict=True):
            row[: len(tokens.ids)] = tokens.ids
            if self._encoder.masks_padding:
                row[np.equal(tokens.is_real, 0)] = NO_TOKEN
        if not self._encoder.settings.sees_controls:
            return upload(list(ids))
        return PromptsWithImages(
            upload(list(ids)),
            upload([self._tokenizer.positions(tokens, longest) for tokens in prompts]),
            [
                [(upload([image.values])[0], upload([image.grid])) for image in tokens.images]
                for tokens in prompts
            ],
        )

    def _embedding(self, tokens: Tokens, row: NDArray[Any]) -> Embedding:
        width, pooled_width = self._encoder.stored_width, self._encoder.pooled_width
        pooled = row[-1, :pooled_width] if pooled_width else None
        states = row[: len(tokens.ids) - len(self._tokenizer.dropped), :width]
        return Embedding(states, pooled, tokens.is_truncated, tokens.has_unknown_tokens)
