"""This module loads a T5 or a CLIP in float32, and holds what all text networks share."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from latent_assets.errors import abridge
from latent_assets.models.contract import NO_TOKEN, Network
from latent_assets.models.cpu.linear import faster_linear
from latent_assets.models.text.loading import loading
from latent_assets.models.weights import misfit

if TYPE_CHECKING:
    from latent_assets.models.text.encoder import TextEncoder


class TextNetwork(torch.nn.Module):
    """A text network turns (B, T) token ids into (B, stored tokens, channels).

    The id `NO_TOKEN` marks the padding that is hidden from the attention.
    """

    def __init__(self, encoder: "TextEncoder") -> None:
        super().__init__()
        tokenizer = encoder.load_tokenizer()
        self.stored_layers, self.dropped = encoder.stored_layers, tokenizer.dropped
        self.stores_hidden_padding = encoder.masks_padding
        self.pad_token = tokenizer.tokenizer.pad_token_id if encoder.masks_padding else 0

    def unmarked(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return the ids that the model reads, and the attention mask."""
        mask = ids != NO_TOKEN
        return ids.masked_fill(~mask, self.pad_token), mask

    def stored_states(self, layers: Sequence[Tensor], mask: Tensor) -> Tensor:
        """Join the layers' states, zero those that only fill the batch, and drop the prefix."""
        states = torch.cat(list(layers), -1)
        if not self.stores_hidden_padding:
            states = states.masked_fill(~mask[..., None], 0)
        if not self.dropped:
            return states
        return torch.cat([states[:, : self.dropped.start], states[:, self.dropped.stop :]], 1)


class _T5OrClip(TextNetwork):
    """A CLIP's pooled output follows its states, as one more row."""

    def __init__(self, encoder: "TextEncoder", model: Any) -> None:
        super().__init__(encoder)
        self.model, self.end_of_text = model, encoder.load_tokenizer().tokenizer.eos_token_id
        self.is_clip, self.is_projected = encoder.family == "clip", encoder.is_projected
        # The last of a CLIP's `hidden_states` lacks the final norm, so `layer: -1` is not None.
        self.has_layers = encoder.settings.layer is not None

    def forward(self, ids: Tensor) -> Tensor:
        ids, mask = self.unmarked(ids)
        # CLIP's attention is causal, so the padding that only fills the batch needs no mask.
        needs_mask = self.stores_hidden_padding or not self.is_clip
        output = self.model(
            ids, attention_mask=mask if needs_mask else None, output_hidden_states=self.has_layers
        )
        layers = [output.last_hidden_state]
        if self.has_layers:
            layers = [output.hidden_states[layer] for layer in self.stored_layers]
        parts = [self.stored_states(layers, mask)]
        if self.is_clip:
            parts.append(self._pool(ids, mask, output.last_hidden_state))
        width = max(part.shape[-1] for part in parts)
        return torch.cat([functional.pad(part, (0, width - part.shape[-1])) for part in parts], 1)

    def _pool(self, ids: Tensor, mask: Tensor, states: Tensor) -> Tensor:
        """Pool at the first end-of-text token, which the padding may repeat.

        With most configs, transformers pools at the highest id, which is wrong for added tokens.
        """
        ends = (ids.eq(self.end_of_text) & mask).int().argmax(1)
        pooled = states.take_along_dim(ends[:, None, None], 1)
        return self.model.text_projection(pooled) if self.is_projected else pooled


def overflowing_layers(model: torch.nn.Module) -> list[str]:
    """Return the names of a T5's or a UMT5's layers whose outputs pass the range of float16."""
    return [name for name, _ in model.named_modules() if name.endswith(".wo")]


def load_t5_or_clip(encoder: "TextEncoder") -> Network:
    files = encoder.files
    options: dict[str, Any] = {"variant": encoder.settings.variant or None}
    kind: Any = (
        transformers.T5EncoderModel if encoder.family == "t5" else transformers.CLIPTextModel
    )
    if encoder.is_projected:
        kind = transformers.CLIPTextModelWithProjection
        # In a full CLIP config, the text config's `projection_dim` may be just the default.
        options["projection_dim"] = encoder.pooled_width
    with loading(files.name):
        model, report = kind.from_pretrained(
            files.weights[0].parent, dtype=torch.float32, output_loading_info=True, **options
        )
    if missing := report["missing_keys"]:
        raise misfit(files.name, f"missing: {abridge(sorted(missing), 3)}")
    body = _T5OrClip(encoder, model).eval().requires_grad_(False)
    # T5 would clamp what overflows in these layers, and so give finite values that are far off.
    large = overflowing_layers(body)
    return Network(
        torch.nn.Identity(), body, cpu_substitutes=[faster_linear], too_large_for_float16=large
    )
