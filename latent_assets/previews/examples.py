"""This module reads and decodes the few samples that a preview or a Dagster check shows."""

import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from latent_assets.conventions import MAIN_VIEW, control_input
from latent_assets.errors import (
    FactoryError,
    LatentAssetsError,
    Lines,
    ModelError,
    SourceError,
    get_logger,
)
from latent_assets.media import INPUT, Loader, modality_of
from latent_assets.media.contract import CropBox
from latent_assets.media.loading import DecodeRequest, LoadedSample, load_in_parts
from latent_assets.pipeline.checks import spread
from latent_assets.pipeline.stored_source import stored_vae
from latent_assets.previews.clips import Excerpt
from latent_assets.quantization import as_values
from latent_assets.recipe import Recipe
from latent_assets.sources import ShardSource
from latent_assets.store import Column, Ledger, Receipt, SampleTable, ShardRows, clip_key
from latent_assets.token_grids import Grid, stored_grid

if TYPE_CHECKING:
    from latent_assets.models.decoder import Decoder

logger = get_logger(__name__)

Pixels = NDArray[np.uint8]
"""Pixels have the shape (height, width, 3)."""

_BEST_PSNR = 99.0
_FRAMES_IN_A_STRIP, _MAX_SIDE_OF_A_FRAME = 4, 256


@dataclass
class Example:
    """An example is a stored row, with its input and the VAE's reconstruction of it.

    For a video clip, `original` and `reconstruction` are the first frames.
    """

    key: str
    is_sound: bool
    original: Pixels | None = None
    reconstruction: Pixels | None = None
    psnr: float | None = None
    features: dict[str, NDArray[Any]] = field(default_factory=dict)
    """This maps each encoder to its (tokens, channels) array. Pooled features are left out."""
    grids: dict[str, Grid | None] = field(default_factory=dict)
    """With buckets, this maps each encoder to the grid of its patches."""
    captions: list[str] = field(default_factory=list)
    controls: dict[str, "Example"] = field(default_factory=dict)
    """Each control image has an example of its own, under its column's name."""
    mask: Pixels | None = None
    clip_frames: int | None = None
    """A video recipe's sample has this many frames."""
    strip: dict[int, "Example"] = field(default_factory=dict)
    """A few of the clip's decoded frames each have an example here, under their numbers from 0."""
    whole_frames: dict[int, Pixels] = field(default_factory=dict)
    """If only a part of the clip was decoded, these small frames show all of its input."""

    @property
    def caption_line(self) -> str:
        """Return the first caption, after the number of captions if there are several."""
        count = f"(1 of {len(self.captions):,} captions) " if len(self.captions) > 1 else ""
        return count + " ".join("".join(self.captions[:1]).split())


class PreviewBuilder:
    """A builder turns rows into examples. If an input or the decoder is missing, it only warns.

    The examples are of one `view`, whose moments are `moments`. Without a VAE, those are None.
    """

    def __init__(
        self, recipe: Recipe, ledger: Ledger, moments: Column | None, view: str = MAIN_VIEW
    ) -> None:
        self._recipe, self._view = recipe.by_view()[view], view
        self._files = ledger.files
        self._moments = moments
        self._display = modality_of(self._recipe).display(moments.conventions if moments else {})

    def examine(
        self,
        table: SampleTable,
        rows: Sequence[int],
        columns: Sequence[tuple[Column, Receipt]],
        source: tuple[ShardSource, Loader] | None,
    ) -> list[Example]:
        """Return an example for each of these rows of one shard, which must be in rising order."""
        stored = {
            column.name: (column, ShardRows(self._files, column, receipt))
            for column, receipt in columns
            if column.view == self._view and not column.is_of_captions
        }
        # A clip is large, so each input is turned into an example before the next one is read.
        inputs = _inputs(*source, table, rows, self._view) if source else ()
        examples = {row: self._example(table, row, stored, sample) for row, sample in inputs}
        return [examples.get(row) or self._example(table, row, stored, None) for row in rows]

    def _example(
        self,
        table: SampleTable,
        row: int,
        stored: dict[str, tuple[Column, ShardRows]],
        sample: LoadedSample | None,
    ) -> Example:
        def pixels_of(name: str) -> NDArray[Any] | None:
            return sample.in_view(name).arrays.get(INPUT) if sample else None

        key, moments = table.keys[row], None
        if self._moments and self._moments.name in stored:
            moments = self._read_moments(stored[self._moments.name][1], row)
        if self._recipe.video:
            example = self._of_clip(key, pixels_of(self._view), moments)
            example.clip_frames = table.clip_frames[row]
        else:
            example = self._of_picture(key, pixels_of(self._view), moments)
        if caption := table.all_captions[row]:
            further = table.further_captions[row] if table.further_captions else []
            example.captions = [caption, *further]
        for control in (control_input(each.name) for each in self._recipe.controls):
            if control in stored:
                moments = stored[control][1].read(row)
                example.controls[control] = self._of_picture(key, pixels_of(control), moments)
        boxes = table.frames if self._view == MAIN_VIEW else table.view_frames.get(self._view)
        for name, (column, values) in stored.items():
            if column.kind == "mask":
                example.mask = np.stack([values.read(row)] * 3, axis=-1)
            elif _has_feature_maps(column):
                tokens = example.features[name] = as_values(values.read(row))
                if boxes:
                    box = CropBox(*boxes[row])
                    grid = stored_grid(column.conventions, len(tokens), box.height, box.width)
                    example.grids[name] = grid
        return example

    def _of_picture(
        self, key: str, sample: NDArray[Any] | None, moments: NDArray[Any] | None
    ) -> Example:
        """Compare an image, or the spectrogram of a sound, with its reconstruction."""
        original = None if sample is None else self._display.of_input(sample)
        decoded = None if moments is None else self._decode(moments)
        shown = None if decoded is None else self._display.of_decoded(decoded)
        return _compared(key, original, shown, is_sound=self._display.latent_steps is not None)

    def _of_clip(self, key: str, clip: Pixels | None, moments: NDArray[Any] | None) -> Example:
        """Compare an excerpt of a clip, which is (frames, height, width, 3), with its decoding."""
        example = Example(key, is_sound=False)
        if clip is not None:
            example.original = clip[0].copy()
            numbers = spread(len(clip), _FRAMES_IN_A_STRIP)
            example.whole_frames = {number: _reduced(clip[number]) for number in numbers}
        if moments is None:
            return example
        assert self._moments
        excerpt = Excerpt.of_moments(moments, self._moments.conventions)
        if (decoded := self._decode(moments[..., *excerpt.of_latents])) is None:
            return example
        decoded, original = np.moveaxis(decoded, 0, -1).clip(0, 1), None
        if clip is not None:
            original = clip[excerpt.of_pixels].astype(np.float32) / 255
            if original.shape == clip.shape:
                example.whole_frames = {}
        for number in spread(len(decoded), _FRAMES_IN_A_STRIP):
            frame = None if original is None or number >= len(original) else original[number]
            example.strip[number] = _compared(key, frame, decoded[number])
        example.reconstruction = example.strip[0].reconstruction
        example.psnr = _psnr(original, decoded)
        return example

    def _read_moments(self, moments: ShardRows, row: int) -> NDArray[Any]:
        if steps := self._display.latent_steps:
            return moments.read(row, range(min(moments.shape(row)[-1], steps)))
        return moments.read(row)

    @cached_property
    def _decoder(self) -> "Decoder | None":
        assert self._moments
        try:
            return stored_vae(self._recipe, self._moments).load_decoder()
        except LatentAssetsError as error:
            logger.warning("There are no reconstructions, as %s", error)
            return None

    def _decode(self, moments: NDArray[Any]) -> NDArray[Any] | None:
        """Decode the posterior's mean, or a tokenizer's codes."""
        assert self._moments
        if not self._decoder:
            return None
        try:
            return self._decoder(moments if self._moments.is_discrete else np.split(moments, 2)[0])
        except (FactoryError, ModelError) as error:
            logger.warning(Lines("There are no reconstructions.", *str(error).splitlines()))
            self._decoder = None
            return None


def median_psnr(examples: Sequence[Example]) -> float | None:
    found = [example.psnr for example in examples if example.psnr is not None]
    return statistics.median(found) if found else None


def _has_feature_maps(column: Column) -> bool:
    is_of_tokens = column.kind == "features" and len(column.dimensions) == 2
    if column.has_buckets and column.conventions.get("family") == "factory":
        return False  # Only the factory's author knows which grid its tokens form on a bucket.
    return is_of_tokens and not column.conventions.get("mirrored")


def _inputs(
    source: ShardSource, loader: Loader, table: SampleTable, rows: Sequence[int], view: str
) -> Iterator[tuple[int, LoadedSample]]:
    """Yield each of these rows with its cropped inputs, unless its files have changed or gone."""
    files, hashes = table.files, table.file_hashes or table.hashes
    inputs = [view, *table.partner_hashes]
    partners = ", or one of its partners," if table.partner_hashes else ""
    wanted: dict[str, dict[str, int]] = {}
    for row in rows:
        wanted.setdefault(files[row], {})[table.keys[row]] = row
    try:
        samples = source.samples()
        while wanted and (sample := next(samples, None)):
            if not (rows_by_key := wanted.pop(sample.key, None)):
                continue
            content = hashes[next(iter(rows_by_key.values()))]
            parts = load_in_parts([DecodeRequest(sample, content, inputs)], loader)
            with closing(each for part in parts for each in part) as loading:
                # A video is decoded no further than its last wanted clip.
                while rows_by_key and (loaded := next(loading, None)):
                    if (loaded.file_hash or loaded.hash) != content:
                        logger.warning(
                            "%s%s has changed since it was encoded.", sample.key, partners
                        )
                        break
                    key = clip_key(loaded.key, loaded.start)
                    if key in rows_by_key:
                        yield rows_by_key.pop(key), loaded
    except SourceError as error:
        logger.warning("Some inputs are not shown: %s", error)


def _compared(
    key: str, original: NDArray[Any] | None, decoded: NDArray[Any] | None, is_sound: bool = False
) -> Example:
    """Return the example of two pictures whose values go from 0 to 1."""
    pictures = _as_pixels(original), _as_pixels(decoded)
    return Example(key, is_sound, *pictures, _psnr(original, decoded))


def _reduced(frame: Pixels) -> Pixels:
    image = Image.fromarray(frame)
    image.thumbnail((_MAX_SIDE_OF_A_FRAME, _MAX_SIDE_OF_A_FRAME))
    return np.array(image)


def _as_pixels(values: NDArray[Any] | None) -> Pixels | None:
    if values is None:
        return None
    levels = (np.nan_to_num(values) * 255).round().astype(np.uint8)
    return levels if levels.ndim == 3 else np.stack([levels] * 3, axis=-1)


def _psnr(original: NDArray[Any] | None, decoded: NDArray[Any] | None) -> float | None:
    # A user's own decoder may give another resolution, which cannot be compared.
    if original is None or decoded is None or len(original) != len(decoded):
        return None
    # A decoder with odd strides returns a slightly shorter clip.
    width = min(original.shape[1], decoded.shape[1])
    error = float(np.square(np.nan_to_num(decoded[:, :width] - original[:, :width], nan=1)).mean())
    return min(-10 * math.log10(error), _BEST_PSNR) if error else _BEST_PSNR
