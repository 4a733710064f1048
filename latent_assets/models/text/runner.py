"""Runs a loaded text encoder on captions, in batches of similar lengths."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from latent_assets.models.contract import NO_TOKEN
from latent_assets.models.device import Device
from latent_assets.models.memory import BatchLimit
from latent_assets.models.runner import Runner
from latent_assets.models.text.encoder import TextEncoder
from latent_assets.models.text.network import Tokens
from latent_assets.recipe import Precision, StoredType

_BATCH_SIZE = 32


class Embedding(NamedTuple):
    states: NDArray[Any]
    """(tokens, channels)."""
    pooled: NDArray[Any] | None
    is_truncated: bool
    precision: str
    seconds: float


class TextRunner:
    def __init__(
        self, encoder: TextEncoder, device: Device, precision: Precision, storage: StoredType
    ) -> None:
        self._shape = encoder.shape
        self._device = device
        self._tokenize = encoder.load_tokenizer()
        self._runner = Runner(encoder, device, precision, storage)
        self._limit = BatchLimit(_BATCH_SIZE)

    def encode(self, keys_by_text: Mapping[str, str]) -> dict[str, Embedding]:
        """By text. A sample's key names it in an error."""
        tokens = dict(zip(keys_by_text, self._tokenize(list(keys_by_text)), strict=True))
        texts = sorted(tokens, key=lambda text: -len(tokens[text].ids))
        # The model's form is chosen on the first few, and its error varies with the length.
        texts.insert(1, texts.pop())
        keys = [keys_by_text[text] for text in texts]
        encode_part = partial(self._encode_part, [tokens[text] for text in texts], keys)
        embeddings = (each for part in self._limit.in_parts(encode_part, keys) for each in part)
        return dict(zip(texts, embeddings, strict=True))

    def _encode_part(self, tokens: list[Tokens], keys: list[str], part: slice) -> list[Embedding]:
        batch, (width, *_, pooled_width) = tokens[part], self._shape
        longest = max(len(each.ids) for each in batch)
        ids = [np.array(each.ids + [NO_TOKEN] * (longest - len(each.ids))) for each in batch]
        encoded = self._runner.start(self._device.upload(ids), keys[part])()
        return [
            Embedding(
                rows[: len(each.ids), :width],
                rows[-1, :pooled_width] if pooled_width else None,
                each.is_truncated,
                encoded.precision,
                encoded.seconds / len(batch),
            )
            for each, rows in zip(batch, encoded.values, strict=True)
        ]
