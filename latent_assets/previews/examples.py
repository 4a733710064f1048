"""A few stored rows, each with its input and with what the VAE's decoder makes of it."""

import logging
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latent_assets.errors import LatentAssetsError, SourceError
from latent_assets.media import INPUT, Loader, modality_of
from latent_assets.models.contract import Decode
from latent_assets.pipeline.checks import spread
from latent_assets.pipeline.stages.decode import DecodeRequest, load_samples
from latent_assets.pipeline.stored_source import stored_vae
from latent_assets.quantization import as_values
from latent_assets.recipe import Recipe
from latent_assets.sources import ShardSource
from latent_assets.store import Column, Ledger, Receipt, SampleTable, ShardRows

logger = logging.getLogger(__name__)

Pixels = NDArray[np.uint8]
"""(height, width, 3)."""

_ROWS_CHOSEN_FROM = 32
_BEST_PSNR = 99.0


@dataclass
class Example:
    key: str
    is_sound: bool
    original: Pixels | None = None
    reconstruction: Pixels | None = None
    psnr: float | None = None
    features: dict[str, NDArray[Any]] = field(default_factory=dict)
    """By column: (tokens, channels)."""


class PreviewBuilder:
    """It keeps the decoder. What cannot be had is left out with a warning, and stops nothing."""

    def __init__(self, recipe: Recipe, ledger: Ledger, moments: Column) -> None:
        self._recipe = recipe
        self._files = ledger.files
        self._moments = moments
        self._display = modality_of(recipe).display(moments.conventions)

    def examine(
        self,
        table: SampleTable,
        rows: Sequence[int],
        columns: Sequence[tuple[Column, Receipt]],
        source: tuple[ShardSource, Loader] | None,
    ) -> list[Example]:
        """`rows` are of one shard, in rising order."""
        inputs = dict(_inputs(*source, table, rows)) if source else {}
        stored = {c.name: ShardRows(self._files, c, receipt) for c, receipt in columns}
        examples = []
        for row in rows:
            example = Example(table.keys[row], is_sound=self._display.latent_steps is not None)
            original = self._display.of_input(inputs[row]) if row in inputs else None
            decoded = self._reconstruction(stored["moments"], row) if "moments" in stored else None
            example.original, example.reconstruction = map(_as_pixels, (original, decoded))
            if original is not None and decoded is not None:
                example.psnr = _psnr(original, decoded)
            for name in (name for name in stored if name.startswith("features/")):
                example.features[name] = as_values(stored[name].read(row))
            examples.append(example)
        return examples

    @cached_property
    def _decode(self) -> Decode | None:
        try:
            return stored_vae(self._recipe, self._moments).load_decoder()
        except LatentAssetsError as error:
            logger.warning("There are no reconstructions, as %s", error)
            return None

    def _reconstruction(self, moments: ShardRows, row: int) -> NDArray[Any] | None:
        """Decode and draw the posterior's mean, or a tokenizer's codes."""
        if not self._decode:
            return None
        if steps := self._display.latent_steps:
            values = moments.read(row, range(min(moments.shape(row)[-1], steps)))
        else:
            values = moments.read(row)
        latents = values if self._moments.conventions.get("discrete") else np.split(values, 2)[0]
        return self._display.of_decoded(self._decode(latents))


def early_rows(rows: int, count: int) -> list[int]:
    """From a shard's start, since reaching a later one would mean reading most of an archive."""
    return spread(min(rows, _ROWS_CHOSEN_FROM), count)


def median_psnr(examples: Sequence[Example]) -> float | None:
    found = [example.psnr for example in examples if example.psnr is not None]
    return statistics.median(found) if found else None


def _inputs(
    source: ShardSource, loader: Loader, table: SampleTable, rows: Sequence[int]
) -> Iterator[tuple[int, NDArray[Any]]]:
    wanted = {table.keys[row]: row for row in rows}
    try:
        samples = source.samples()
        while wanted and (sample := next(samples, None)):
            if (row := wanted.pop(sample.key, None)) is None:
                continue
            (loaded,) = load_samples([DecodeRequest(sample, None)], loader)
            if loaded.hash != table.hashes[row]:
                logger.warning("%s has changed since it was encoded.", sample.key)
            elif loaded.arrays and INPUT in loaded.arrays:
                yield row, loaded.arrays[INPUT]
    except SourceError as error:
        logger.warning("Some inputs are not shown: %s", error)


def _as_pixels(seen: NDArray[Any] | None) -> Pixels | None:
    if seen is None:
        return None
    levels = (np.nan_to_num(seen) * 255).round().astype(np.uint8)
    return levels if levels.ndim == 3 else np.stack([levels] * 3, axis=-1)


def _psnr(original: NDArray[Any], decoded: NDArray[Any]) -> float:
    # A decoder with odd strides gives a clip back a little shorter.
    width = min(original.shape[1], decoded.shape[1])
    error = float(np.square(np.nan_to_num(decoded[:, :width] - original[:, :width], nan=1)).mean())
    return min(-10 * math.log10(error), _BEST_PSNR) if error else _BEST_PSNR
