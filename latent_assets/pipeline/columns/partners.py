"""These producers fill the columns of a sample's partners: its controls and its loss mask."""

from dataclasses import replace
from functools import partial

from latent_assets.media import INPUT, Modality
from latent_assets.media.images.partners import modality_of_control, naming_the_control
from latent_assets.media.loading import LoadedSample
from latent_assets.models import Description
from latent_assets.models.contract import require_multiple
from latent_assets.pipeline.columns.contract import (
    Batch,
    ColumnProducer,
    ComputedRows,
    PendingRows,
    describe_column,
    moments_of,
)
from latent_assets.pipeline.columns.model_pool import ModelPool
from latent_assets.pipeline.columns.samples import ModelProducer
from latent_assets.recipe import Recipe
from latent_assets.store import ColumnWriter

# Raise this version when a change to the reading of masks changes the values.
_MASK_CODE_VERSION = 1


class MaskProducer(ColumnProducer):
    """This producer stores the masks as the loader has cut them."""

    runs_a_model = False

    def start(self, batch: Batch, models: ModelPool) -> PendingRows:
        append = partial(self._append, batch, batch.lacking_in(self))
        return lambda: ComputedRows(append)

    def _append(self, batch: Batch, lacking: list[LoadedSample], writer: ColumnWriter) -> int:
        new = {sample.hash: sample.arrays[INPUT] for sample in lacking}
        for row, content in zip(batch.rows, batch.hashes, strict=True):
            mask = new[content] if content in new else batch.earlier[self].read(content)
            writer.append(mask[None], None, [row])
        return len(lacking)


def control_producers(
    recipe: Recipe, modality: Modality, earlier: list[ColumnProducer]
) -> list[ColumnProducer]:
    """Return a producer for each control in each orientation. All use the targets' loaded VAE."""
    of_targets = next(each for each in earlier if each.column.kind == "moments")
    assert isinstance(of_targets, ModelProducer)
    vae = of_targets.description
    producers: list[ColumnProducer] = []
    for control in recipe.controls:
        size, downsampling = recipe.image_of(control).size, vae.conventions["downsampling"]
        with naming_the_control(control):
            require_multiple(size, downsampling, f"this VAE downsamples by {downsampling}")
            views = modality_of_control(recipe, control).views(vae.conventions)
        described = _scaled(vae, size / recipe.image.size)
        for view in views:
            column = describe_column(
                f"{view.column_name('controls')}/{control.name}",
                f"controls/{control.name}",
                of_targets.column.settings | view.settings | {"fit": control.fit},
                described,
                view._replace(conventions=view.conventions | {"fit": control.fit}),
            )
            producers.append(
                replace(
                    of_targets,
                    column=column,
                    stage="control_moments",
                    description=described,
                    view=view,
                )
            )
    return producers


def mask_producers(
    recipe: Recipe, modality: Modality, earlier: list[ColumnProducer]
) -> list[ColumnProducer]:
    """Return the mask's one producer. A reader mirrors the mask, so no mirrored one is stored."""
    assert recipe.mask
    moments = moments_of(earlier)  # The VAE decides the step of the buckets.
    view = modality.views(moments.conventions if moments else {})[0]
    channel = "alpha" if recipe.mask.alpha else "red"
    described = Description(
        settings={"channel": channel, "code_version": _MASK_CODE_VERSION},
        conventions={"model": "none"},
        dimensions=("height", "width"),
        shape=recipe.image.sides[::-1],
    )
    settings = {"storage": "uint8", "mask": described.settings} | view.settings
    column = describe_column("mask", "mask", settings, described, view)
    return [MaskProducer(column, "loss_masks", described, recipe.precision)]


def _scaled(vae: Description, factor: float) -> Description:
    """Return the VAE's description for crops whose sides are larger by this factor."""
    if not vae.shape:
        return vae
    shape = [
        round(length * factor) if length and axis in ("height", "width") else length
        for axis, length in zip(vae.dimensions, vae.shape, strict=True)
    ]
    return replace(vae, shape=tuple(shape))
