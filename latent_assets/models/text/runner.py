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
from latent_assets.models.text.network import Tokens
from latent_assets.recipe import Precision, StoredType

_BATCH_SIZE = 32


class Embedding(NamedTuple):
    states: NDArray[Any]
    """The states are (tokens, channels)."""
    pooled: NDArray[Any] | None
    is_truncated: bool
    has_unknown_tokens: bool
    """This flag says that the tokenizer replaced part of the text with the unknown token."""


class EncodedTexts(NamedTuple):
    embeddings: dict[str, Embedding]
    """Each embedding is listed under its text."""
    usage: Usage
    seconds: float


class TextRunner:
    def __init__(
        self, encoder: TextEncoder, device: Device, precision: Precision, storage: StoredType
    ) -> None:
        self._encoder = encoder
        self._device = device
        self._tokenize = encoder.load_tokenizer()
        self._runner = Runner(encoder, device, precision, storage)
        self._limit = BatchLimit(_BATCH_SIZE)

    def start(self, keys_by_text: Mapping[str, str]) -> Callable[[], EncodedTexts]:
        """Queue these texts, and return a function that waits for them. Errors quote the keys."""
        tokens = dict(zip(keys_by_text, self._tokenize(list(keys_by_text)), strict=True))
        for text, key in keys_by_text.items():
            self._check(tokens[text], key)
        texts = sorted(tokens, key=lambda text: -len(tokens[text].ids))
        # The mode is chosen on the first few texts, so they include the longest and the shortest.
        texts.insert(1, texts.pop())
        keys = [keys_by_text[text] for text in texts]
        start_part = partial(self._start_part, [tokens[text] for text in texts], keys)
        waits = self._limit.in_parts(start_part, keys)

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

    def _start_part(
        self, tokens: list[Tokens], keys: list[str], part: slice
    ) -> Callable[[], EncodedBatch]:
        longest = max(len(each.ids) for each in tokens[part])
        ids = [np.array(each.ids + [NO_TOKEN] * (longest - len(each.ids))) for each in tokens[part]]
        return self._runner.start(self._device.upload(ids), keys[part])

    def _embedding(self, tokens: Tokens, row: NDArray[Any]) -> Embedding:
        width, pooled_width = self._encoder.width, self._encoder.pooled_width
        pooled = row[-1, :pooled_width] if pooled_width else None
        states = row[: len(tokens.ids), :width]
        return Embedding(states, pooled, tokens.is_truncated, tokens.has_unknown_tokens)
