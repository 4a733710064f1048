"""This module says in words what one recipe's assets hold. A description is Markdown."""

from collections.abc import Iterable

from latent_assets.defs.formatting import code
from latent_assets.defs.names import Names
from latent_assets.errors import abridge
from latent_assets.recipe import ImageSettings, Recipe


def of_assets(recipe: Recipe, names: Names) -> dict[str, str]:
    """Return the description of every asset that a recipe can have. Only the recipe is read."""
    split = f", in its split {code(recipe.split)}" if recipe.split else ""
    limit = f" A trial takes only the first {recipe.limit:,} samples." if recipe.limit else ""
    stored = f"as {recipe.storage}"
    encoders = (
        f"{code(f.model or f.name)} as {f.storage or recipe.storage}" for f in recipe.features
    )
    return {
        "source": f"The samples are read from {_listed(recipe.source_names)}{split}, which is "
        f"never changed.{limit}",
        "raw_shards": "This asset holds each shard's keys, labels, captions and rejects. A shard "
        f"is one archive, or up to {recipe.shard_size:,} loose files. Up to "
        f"{recipe.max_rejected * 100:g}% of all inputs may be rejected.",
        "vae_moments": f"This asset holds {_of_moments(recipe)}, unscaled and {stored}. "
        f"{of_input(recipe)}",
        "encoder_features": f"This asset holds each image's features from {', '.join(encoders)}. "
        f"{of_input(recipe)}",
        "text_embeddings": "This asset holds each caption's embeddings from "
        f"{_listed(text.model for text in recipe.text)}, {stored}.",
        "control_moments": "This asset holds the VAE's moments of each sample's control images, "
        f"unscaled and {stored}.",
        "loss_masks": "This asset holds each sample's loss mask, cropped as the sample is.",
        "channel_stats": f"This asset publishes the store {code(recipe.store)} once every shard is "
        "in it, and sums up the dataset. To encode what is out of date and then publish, launch "
        f"the job {code(names.of('update'))}.",
    }


def of_input(recipe: Recipe) -> str:
    """Say in plain text how a sample is prepared for the models."""
    if recipe.cache_format:
        return "Another tool has prepared and encoded the samples."
    if recipe.audio:
        return f"Each clip is encoded whole, up to {recipe.audio.max_seconds:g} seconds."
    sentences = []
    for view, own in recipe.by_view().items():
        subject = f"For the view {view}, each image" if view else "Each image"
        sentences.append(f"{subject} {_of_image(own.image)}.")
    return " ".join(sentences)


def _of_image(image: ImageSettings) -> str:
    if image.crop == "bucket":
        crop = f"fitted to an aspect bucket of about {image.size} x {image.size} px"
    else:
        crop = f"cropped to {image.size} x {image.size} px with the {image.crop} crop"
    mirror = ", and its mirror image is encoded too" if image.flip else ""
    return f"gets {image.decode} decoding and is {crop}{mirror}"


def _of_moments(recipe: Recipe) -> str:
    if recipe.vae is None:
        return "nothing"
    if recipe.cache_format:
        return f"the moments that are imported from a cache in the format {recipe.cache_format}"
    if recipe.vae.factory:
        return f"what {code(recipe.vae.factory)} makes of each sample"
    return f"the mean and the log-variance that {code(recipe.vae.model)} gives each sample"


def _listed(texts: Iterable[str]) -> str:
    return abridge(map(code, texts))
