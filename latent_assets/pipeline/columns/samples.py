"""These producers fill a column from a view of each sample.

`ModelProducer` runs a VAE or a vision encoder. `ImportedProducer` copies the moments that the
source already holds.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, cast

import numpy as np

from latent_assets.errors import ModelError, abridge
from latent_assets.media import Modality, View
from latent_assets.media.loading import LoadedSample
from latent_assets.models import (
    Description,
    EncodedBatch,
    Model,
    Usage,
    declared_vae,
    find_feature_models,
    find_vae,
    find_video_vae,
    moments_shape,
)
from latent_assets.pipeline.columns.contract import (
    Batch,
    ColumnProducer,
    ComputedRows,
    PendingRows,
    Stage,
    describe_column,
    moments_of,
)
from latent_assets.pipeline.columns.model_pool import ModelPool
from latent_assets.pipeline.columns.video import FIRST_FRAMES, Excerpt, first_frame_as_image
from latent_assets.recipe import Recipe, StoredType
from latent_assets.recipe.sections.video import naming_the_section
from latent_assets.store import ColumnWriter

if TYPE_CHECKING:
    from torch import Tensor

    from latent_assets.models.runner import Runner

# Raise this version when a change to the reading of caches changes the values.
_IMPORT_CODE_VERSION = 1

Wait = Callable[[], EncodedBatch]


class SampleProducer(ColumnProducer):
    """A subclass computes the missing rows, and this class interleaves them with carried ones."""

    @abstractmethod
    def compute(self, samples: list[LoadedSample], batch: Batch, models: ModelPool) -> list[Wait]:
        """Queue the rows of these samples, in one or more parts. There is at least one sample."""

    def start(self, batch: Batch, models: ModelPool) -> PendingRows:
        if not (samples := batch.lacking_in(self)):
            return lambda: ComputedRows(partial(self._append, batch, None))
        parts = self.compute(samples, batch, models)

        def wait_for_all() -> ComputedRows:
            new = EncodedBatch.joined([wait() for wait in parts])
            return ComputedRows(partial(self._append, batch, new), new.usage, new.seconds)

        return wait_for_all

    def _append(self, batch: Batch, new: EncodedBatch | None, writer: ColumnWriter) -> int:
        earlier, rows, used = batch.earlier[self], zip(batch.rows, batch.hashes, strict=True), 0
        for is_carried, run in groupby(rows, lambda row: row[1] in earlier):
            if is_carried:
                for number, content in run:
                    values = earlier.read(content)[None]
                    writer.append(values, self.description.statistics_of(values), [number])
            else:
                assert new
                numbers = [number for number, _ in run]
                # The statistics cover all new rows, so they are counted with the first of them.
                stats = None if used else new.stats
                writer.append(new.values[used : used + len(numbers)], stats, numbers)
                used += len(numbers)
        return used


@dataclass(frozen=True, eq=False)
class ModelProducer(SampleProducer):
    model: Model
    view: View
    shares_its_model: bool = False
    """Another entry of `features` takes its column from the same model."""
    excerpt: Excerpt | None = None
    """If the model is not to see whole clips, this function gives its part of a batch."""

    @property
    def model_call(self) -> Hashable:
        return id(self.model), self.precision, self.column.input, self.view.name, self.excerpt

    def load(self, models: ModelPool) -> "Runner":
        from latent_assets.models.runner import Runner

        return models.runner(Runner, self.model, self)

    def sample_shape(self, models: ModelPool) -> tuple[int | None, ...]:
        if self.description.shape:
            return self.description.shape
        side = models.modalities[self.column.input].image_size
        assert side
        blank = np.zeros((side, side, 3), np.uint8)
        inputs = models.device.upload([blank])
        return self.load(models).output_shape(inputs, self.description.output_index)

    def compute(self, samples: list[LoadedSample], batch: Batch, models: ModelPool) -> list[Wait]:
        keys = [sample.key for sample in samples]
        arrays = [sample.arrays[self.view.array] for sample in samples]

        def start_part(part: slice) -> Wait:
            # Indexing on the GPU would synchronise, so each subset of rows is uploaded separately.
            choice = self.view.array, *map(id, samples[part])
            inputs = batch.shared.pop(choice, None)
            if inputs is None:
                inputs = models.device.upload(arrays[part])
            shown = self.view.of_batch(self.excerpt(inputs) if self.excerpt else inputs)
            wait = self._start(shown, keys[part], batch, models)
            batch.shared[choice] = inputs  # This comes last, so that an OOM error frees the copy.
            return wait

        return models.batch_limits[self.column.input].in_parts(start_part, keys)

    def _start(self, inputs: "Tensor", keys: list[str], batch: Batch, models: ModelPool) -> Wait:
        """Queue the rows, with one call of the model for all columns that lack these samples."""
        from latent_assets.models.runner import Target

        runner = self.load(models)
        if not self.shares_its_model:
            return runner.start(inputs, keys)
        call = self.model_call, *keys
        if call not in batch.shared:
            batch.shared[call] = runner.forward(inputs, keys)
        target = Target(self.description, cast(StoredType, self.column.dtype))
        return runner.start_storing(batch.shared[call], target)


class ImportedProducer(SampleProducer):
    runs_a_model = False

    def compute(self, samples: list[LoadedSample], batch: Batch, models: ModelPool) -> list[Wait]:
        return [partial(self._take_over, samples)]

    def _take_over(self, samples: Sequence[LoadedSample]) -> EncodedBatch:
        storage = self.column.dtype
        with np.errstate(over="ignore"):
            values = np.array([each.arrays[self.column.name] for each in samples], storage)
        if large := [s.key for s, row in zip(samples, values, strict=True) if np.isinf(row).any()]:
            raise ModelError(
                f"{abridge(large)} hold values too large for {storage}. Set `storage: float32`."
            )
        usage = Usage(precisions=frozenset(["as imported"]))
        return EncodedBatch(values, self.description.statistics_of(values), usage)


def vae_producers(
    recipe: Recipe, modality: Modality, earlier: list[ColumnProducer]
) -> list[ColumnProducer]:
    """Return a producer of the moments for each view."""
    assert recipe.vae
    if modality.is_imported:
        return _imported_producers(recipe, modality)
    if recipe.video:
        with naming_the_section():
            return _video_producers(recipe, modality)
    vae = find_vae(recipe.vae, modality.image_size, recipe.image.step, strict=recipe.strict)
    storage = "int32" if vae.description.is_discrete else recipe.storage
    views = {v.column_name("moments"): v for v in modality.views(vae.description.conventions)}
    return _model_producers(recipe, "vae_moments", vae, vae.description, views, "latents", storage)


def _video_producers(recipe: Recipe, modality: Modality) -> list[ColumnProducer]:
    """Return the producers of the clips' moments, and then those of their first frames'."""
    assert recipe.vae
    assert recipe.video
    vae = find_video_vae(recipe.vae, recipe.video, recipe.strict)
    views = modality.views(vae.description.conventions)

    def producers(stem: str, described: Description, statistics: str) -> list[ColumnProducer]:
        named = {view.column_name(stem): view for view in views}
        return _model_producers(
            recipe, "vae_moments", vae, described, named, statistics, recipe.storage
        )

    of_clips = producers("moments", vae.description, "latents")
    if not recipe.video.first_frame:
        return of_clips
    described = vae.first_frame_description
    excerpt = FIRST_FRAMES[described.conventions["first_frame"]]
    return of_clips + _showing(excerpt, producers("first_frame", described, "first_frame"))


def _showing(excerpt: Excerpt, producers: list[ColumnProducer]) -> list[ColumnProducer]:
    return [replace(cast(ModelProducer, producer), excerpt=excerpt) for producer in producers]


def feature_producers(
    recipe: Recipe, modality: Modality, earlier: list[ColumnProducer]
) -> list[ColumnProducer]:
    """Return a producer for each vision encoder and each view."""
    moments = moments_of(earlier)  # The VAE decides the step of the buckets.
    with naming_the_section(is_video=bool(recipe.video)):
        views = modality.views(moments.conventions if moments else {})
        step = views[0].conventions.get("step")
        found = find_feature_models(recipe.features, recipe.cropping.size, recipe.strict, step)
    entries_of = Counter(model for model, _ in found)
    producers = []
    for feature, (model, described) in zip(recipe.features, found, strict=True):
        statistics, storage = f"features/{feature.name}", feature.storage or recipe.storage
        named = {f"{v.column_name('features')}/{feature.name}": v for v in views}
        is_shared = entries_of[model] > 1
        producers += _model_producers(
            recipe, "encoder_features", model, described, named, statistics, storage, is_shared
        )
    return _showing(first_frame_as_image, producers) if recipe.video else producers


def _model_producers(
    recipe: Recipe,
    stage: Stage,
    model: Model,
    described: Description,
    views: dict[str, View],
    statistics: str,
    storage: str,
    is_shared: bool = False,
) -> list[ColumnProducer]:
    """Return the model's producers. `views` has the view of each column, by the column's name."""
    producers: list[ColumnProducer] = []
    settings = {"storage": storage, "model": described.settings, "precision": recipe.precision}
    for name, view in views.items():
        column = describe_column(name, statistics, settings | view.settings, described, view)
        producers.append(
            ModelProducer(column, stage, described, recipe.precision, model, view, is_shared)
        )
    return producers


def _imported_producers(recipe: Recipe, modality: Modality) -> list[ColumnProducer]:
    # What the user declares about the VAE changes no value, so it is not in the fingerprint.
    assert recipe.vae
    is_sequence = modality.image_size is None
    declared = declared_vae(recipe.vae, is_sequence)
    described = Description(
        settings={"format": recipe.cache_format, "code_version": _IMPORT_CODE_VERSION},
        conventions={**declared, "imported": str(recipe.cache_format)},
        dimensions=("channel", "time") if is_sequence else ("channel", "height", "width"),
        shape=moments_shape(declared, modality.image_size),
        is_posterior=True,
    )
    producers: list[ColumnProducer] = []
    for view in modality.views(declared):
        imported = described.settings | {"mirrored": view.is_mirrored}
        settings = {"storage": recipe.storage, "imported": imported}
        column = describe_column(view.column_name("moments"), "latents", settings, described, view)
        producers.append(ImportedProducer(column, "vae_moments", described, recipe.precision))
    return producers
