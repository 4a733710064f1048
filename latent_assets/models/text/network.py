"""This module loads a text encoder and its tokenizer with transformers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from latent_assets.errors import ModelError, abridge, first_line
from latent_assets.models.contract import NO_TOKEN, Network
from latent_assets.models.cpu.linear import faster_linear
from latent_assets.models.repository import ModelFiles
from latent_assets.models.weights import misfit
from latent_assets.recipe import TextSettings


class Tokens(NamedTuple):
    ids: list[int]
    is_truncated: bool
    has_unknown_tokens: bool


Tokenize = Callable[[Sequence[str]], list[Tokens]]


class _Embeddings(torch.nn.Module):
    """This layer turns (B, T) token ids, padded with `NO_TOKEN`, into rows of embeddings."""

    def __init__(self, model: Any, layer: int | None, end_of_text: Any) -> None:
        super().__init__()
        self.model, self.layer, self.end_of_text = model, layer, end_of_text
        self.is_clip, self.is_projected = end_of_text is not None, hasattr(model, "text_projection")

    def forward(self, ids: Tensor) -> Tensor:
        mask = ids != NO_TOKEN
        # CLIP's attention is causal, so trailing padding needs no mask.
        output = self.model(
            ids.clamp(min=0),
            attention_mask=None if self.is_clip else mask,
            output_hidden_states=self.layer is not None,
        )
        states = (
            output.last_hidden_state if self.layer is None else output.hidden_states[self.layer]
        )
        parts = [states.masked_fill(~mask[..., None], 0)]
        if self.is_clip:
            parts.append(self._pool(ids, output.last_hidden_state))
        width = max(part.shape[-1] for part in parts)
        return torch.cat([functional.pad(part, (0, width - part.shape[-1])) for part in parts], 1)

    def _pool(self, ids: Tensor, states: Tensor) -> Tensor:
        """Pool at the first end-of-text token, which the padding may repeat.

        With most configs, transformers pools at the highest id, which is wrong for added tokens.
        """
        ends = ids.eq(self.end_of_text).int().argmax(1)
        pooled = states.take_along_dim(ends[:, None, None], 1)
        return self.model.text_projection(pooled) if self.is_projected else pooled


def load_network(
    files: ModelFiles, settings: TextSettings, end_of_text: int | None, projection: int | None
) -> Network:
    """Load a T5, or a CLIP if it has an `end_of_text` token. `projection` is the pooled width."""
    options: dict[str, Any] = {"variant": settings.variant or None}
    kind: Any = transformers.T5EncoderModel if end_of_text is None else transformers.CLIPTextModel
    if projection:
        kind = transformers.CLIPTextModelWithProjection
        # In a full CLIP config, the text config's `projection_dim` may be just the default.
        options["projection_dim"] = projection
    with _loading(files.name):
        model, report = kind.from_pretrained(
            files.weights[0].parent, dtype=torch.float32, output_loading_info=True, **options
        )
    if missing := report["missing_keys"]:
        raise misfit(files.name, f"missing: {abridge(sorted(missing), 3)}")
    body = _Embeddings(model, settings.layer, end_of_text).eval().requires_grad_(False)
    # T5 would clamp what overflows in these layers, and so give finite values that are far off.
    large = [name for name, _ in body.named_modules() if name.endswith(".wo")]
    return Network(
        torch.nn.Identity(), body, cpu_substitutes=[faster_linear], too_large_for_float16=large
    )


def load_tokenizer(files: ModelFiles, family: str) -> Any:
    kind: Any = transformers.T5Tokenizer if family == "t5" else transformers.CLIPTokenizer
    with _loading(files.name):
        return kind.from_pretrained(files.weights[0].parent)


def tokenize(tokenizer: Any, limit: int, is_padded: bool, texts: Sequence[str]) -> list[Tokens]:
    padding = "max_length" if is_padded else False
    batch = tokenizer(list(texts), truncation=True, max_length=limit, padding=padding)
    # CLIP's unknown token also ends and pads a text, so only the text's own tokens count.
    unknown = tokenizer.unk_token_id, 0
    return [
        Tokens(
            each.ids,
            is_truncated=bool(each.overflowing),
            has_unknown_tokens=unknown in zip(each.ids, each.special_tokens_mask, strict=True),
        )
        for each in batch.encodings
    ]


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Wrap failures in ModelError, and silence warnings about unused decoder or vision weights."""
    logs: Any = transformers.logging
    verbosity, has_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield
    except Exception as error:  # Each file format has error types of its own.
        cause = first_line(error)
        raise ModelError(f"transformers cannot load {name} ({cause}). Fetch it again.") from error
    finally:
        logs.set_verbosity(verbosity)
        if has_bars:
            logs.enable_progress_bar()
