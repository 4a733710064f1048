"""These producers fill columns with a text encoder's embeddings of the captions, and their masks.

A sample without a caption gets the empty caption's embedding, which is also the column's extra row.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Final

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from latent_assets.conventions import control_input
from latent_assets.errors import ModelError, RecipeError, UnreadableError, get_logger
from latent_assets.media import INPUT, ImageLoader, Modality
from latent_assets.media.images.modality import Images
from latent_assets.media.images.partners import modality_of_control
from latent_assets.media.loading import LoadedSample
from latent_assets.models import TextEncoder
from latent_assets.models.text.prompts import IMAGE_MARK, Caption, CaptionWithImages
from latent_assets.pipeline.columns.contract import (
    Batch,
    ColumnProducer,
    ComputedRows,
    PendingRows,
    describe_column,
    moments_of,
)
from latent_assets.pipeline.columns.model_pool import ModelPool
from latent_assets.recipe import Recipe
from latent_assets.store import ColumnWriter

if TYPE_CHECKING:
    from latent_assets.models.text.runner import Embedding, TextRunner

logger = get_logger(__name__)

_STAGE: Final = "text_embeddings"
_USUAL_TOKENS = 40
_PIXELS_PER_IMAGE_TOKEN = 28**2


@dataclass(frozen=True)
class SeenControls:
    """This record says which control images an encoder sees. The default is none."""

    inputs: tuple[str, ...] = ()
    resizer: ImageLoader | None = None
    """This loader applies the entry's `control_image` to each control's crop."""
    usual_tokens: int = 0
    settings: Mapping[str, Any] | None = None
    """These settings decide the images' pixels, so they enter the fingerprint."""

    def caption_of(self, sample: LoadedSample) -> Caption:
        """Return what the encoder reads for a row. The empty caption's extra row has no image."""
        if not sample.arrays:
            return sample.caption
        images = [sample.arrays[name] for name in self.inputs]
        if self.resizer:
            try:
                images = [self.resizer.load(Image.fromarray(each)).arrays[INPUT] for each in images]
            except UnreadableError as reason:
                raise ModelError(
                    f"a control image of {sample.key} is {reason}. Change `control_image`."
                ) from None
        return CaptionWithImages(sample.caption, images, sample.hash)


@dataclass(frozen=True, eq=False)
class CaptionProducer(ColumnProducer):
    """A caption producer fills one of a text encoder's columns."""

    reads_captions = True
    model: TextEncoder
    controls: SeenControls = SeenControls()

    def usual_length(self) -> int:
        longest = self.model.max_length
        if self.model.settings.padded:
            return longest
        return min(longest, _USUAL_TOKENS + self.controls.usual_tokens)


@dataclass(frozen=True, eq=False)
class TextProducer(CaptionProducer):
    """An encoder with a pooled output has two producers, which share each call of the model."""

    @property
    def model_call(self) -> Hashable:
        return self.model

    def load(self, models: ModelPool) -> None:
        self._runner(models)

    def start(self, batch: Batch, models: ModelPool) -> PendingRows:
        partners = [other for other in batch.earlier if other.model_call is self.model]
        lacking = batch.lacking_in(*partners)
        if not lacking:
            return lambda: ComputedRows(partial(self._append, batch, {}))
        captions = {sample.hash: self.controls.caption_of(sample) for sample in lacking}
        if self.model not in batch.shared:
            keys = {captions[sample.hash]: sample.key for sample in lacking}
            batch.shared[self.model] = cache(self._runner(models).start(keys))
        encoded = batch.shared[self.model]

        def wait() -> ComputedRows:
            embeddings, usage, seconds = encoded()
            new = {content: embeddings[caption] for content, caption in captions.items()}
            return ComputedRows(partial(self._append, batch, new), usage, seconds / len(partners))

        return wait

    def _runner(self, models: ModelPool) -> "TextRunner":
        from latent_assets.models.text.runner import TextRunner

        return models.runner(TextRunner, self.model, self)

    def _append(self, batch: Batch, new: Mapping[str, "Embedding"], writer: ColumnWriter) -> int:
        earlier, computed = batch.earlier[self], 0
        for row, content in zip(batch.rows, batch.hashes, strict=True):
            if embedding := new.get(content):
                values = embedding.states if self.column.kind == "text" else embedding.pooled
                is_truncated, has_unknown = embedding.is_truncated, embedding.has_unknown_tokens
            else:
                values, is_truncated = earlier.read(content), earlier.is_truncated(content)
                has_unknown = earlier.has_unknown_tokens(content)
            assert values is not None
            assert batch.empty_caption_row is not None
            if row == batch.empty_caption_row:
                writer.append_extra(values)
                continue
            stats = self.description.statistics_of(values[None])
            flags = {"is_truncated": is_truncated, "has_unknown_tokens": has_unknown}
            if row < batch.empty_caption_row:
                writer.append(values[None], stats, at=None, **flags)
            else:
                writer.append_extra(values, stats, **flags)
            computed += content in new
        return computed


@dataclass(frozen=True, eq=False)
class TextMaskProducer(CaptionProducer):
    """A mask comes from the tokenizer alone, so adding one to a store loads no weights."""

    runs_a_model = False

    def start(self, batch: Batch, models: ModelPool) -> PendingRows:
        new = {}
        for sample in batch.lacking_in(self):
            tokenizer = self.model.load_tokenizer()
            (tokens,) = tokenizer([self.controls.caption_of(sample)])
            tokenizer.check(tokens, sample.key)
            new[sample.hash] = tokenizer.stored_mask(tokens)
        return lambda: ComputedRows(partial(self._append, batch, new))

    def _append(self, batch: Batch, new: Mapping[str, NDArray[np.uint8]], to: ColumnWriter) -> int:
        assert batch.empty_caption_row is not None
        computed = 0
        for row, content in zip(batch.rows, batch.hashes, strict=True):
            mask = new[content] if content in new else batch.earlier[self].read(content)
            if row < batch.empty_caption_row:
                to.append(mask[None], None)
            else:
                to.append_extra(mask)
            computed += content in new and row != batch.empty_caption_row
        return computed


def text_producers(
    recipe: Recipe, modality: Modality, earlier: list[ColumnProducer]
) -> list[ColumnProducer]:
    """Return producers for each text encoder's hidden states, its pooled output and its mask."""
    producers: list[ColumnProducer] = []
    for text in recipe.text:
        model, controls = TextEncoder(text, recipe.strict), SeenControls()
        if text.sees_controls:
            controls = _seen_controls(recipe, model, earlier)
        computed = {"storage": recipe.storage, "precision": recipe.precision}
        for kind, described, producer, settings in (
            ("text", model.description, TextProducer, computed),
            ("text_pooled", model.pooled_description, TextProducer, computed),
            ("text_mask", model.mask_description, TextMaskProducer, {"storage": "uint8"}),
        ):
            if described:
                name = f"{kind}/{text.name}"
                covered = {**settings, "model": described.settings, **(controls.settings or {})}
                column = describe_column(name, name, covered, described, view=None)
                producers.append(
                    producer(column, _STAGE, described, recipe.precision, model, controls)
                )
    return producers


def _seen_controls(
    recipe: Recipe, model: TextEncoder, earlier: list[ColumnProducer]
) -> SeenControls:
    text, moments = model.settings, moments_of(earlier)
    assert moments
    places = model.prompt.template.count(IMAGE_MARK)
    if places and places != len(recipe.controls):
        raise RecipeError(
            f"the template of {text.name} has places for {places} of the {len(recipe.controls)} "
            "`controls`. The style `qwen-image-edit-plus` takes any number."
        )
    if model.prompt.image_positions == "sequence" and not text.image_positions:
        logger.warning(
            "%s numbers an image's tokens one by one, as diffusers' pipeline does with this "
            "version of transformers. With transformers 4, it numbers them by rows and columns. "
            "Choose with `image_positions: sequence` or `image_positions: grid`.",
            text.name,
        )

    vae = moments.conventions
    settings: dict[str, Any] = {"controls": []}
    for control in recipe.controls:
        view = modality_of_control(recipe, control).views(vae)[0]
        settings["controls"].append({"name": control.name, "fit": control.fit, **view.settings})
    resizer = None
    if text.control_image:
        resizing = Images(recipe.model_copy(update={"image": text.control_image, "mask": None}))
        settings["control_image"] = resizing.views(vae)[0].settings
        resizer = resizing.loader(None, vae)
    sizes = ((text.control_image or recipe.image_of(each)).size for each in recipe.controls)
    tokens = sum(size**2 for size in sizes) // _PIXELS_PER_IMAGE_TOKEN
    inputs = tuple(control_input(control.name) for control in recipe.controls)
    return SeenControls(inputs, resizer, tokens, settings)
