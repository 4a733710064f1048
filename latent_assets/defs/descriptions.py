"""This module says in words what one recipe's assets hold. A description is Markdown."""

from collections.abc import Iterable

from latent_assets.defs.formatting import code
from latent_assets.defs.names import Names
from latent_assets.errors import abridge
from latent_assets.recipe import ImageSettings, Recipe, VideoSettings
from latent_assets.recipe.sections.partners import PartnerSettings


def of_assets(recipe: Recipe, names: Names) -> dict[str, str]:
    """Return the description of every asset that a recipe can have. Only the recipe is read."""
    split = f", in its split {code(recipe.split)}" if recipe.split else ""
    inputs = "files" if recipe.video else "samples"
    limit = f" A trial takes only the first {recipe.limit:,} {inputs}." if recipe.limit else ""
    stored = f"as {recipe.storage}"
    encoders = (
        f"{code(f.model or f.name)} as {f.storage or recipe.storage}" for f in recipe.features
    )
    repeats = " A folder such as `10_dog` repeats its samples ten times." if recipe.repeats else ""
    first_frames = ""
    if recipe.video and recipe.video.first_frame:
        first_frames = " The first frame of each clip is encoded too, for image-to-video models."
    seen = "the features of each clip's first frame" if recipe.video else "each image's features"
    return {
        "source": f"The samples are read from {_listed(recipe.source_names)}{split}, which is "
        f"never changed.{limit}",
        "raw_shards": "This asset holds each shard's keys, labels, captions and rejects. A shard "
        f"is one archive, or up to {recipe.shard_size:,} loose files. Up to "
        f"{recipe.max_rejected * 100:g}% of all inputs may be rejected.{repeats}",
        "vae_moments": f"This asset holds {_of_moments(recipe)}, unscaled and {stored}. "
        f"{of_input(recipe)}{first_frames}",
        "encoder_features": f"This asset holds {seen} from {', '.join(encoders)}. "
        f"{of_input(recipe)}",
        "text_embeddings": "This asset holds each caption's embeddings from "
        f"{_listed(text.model for text in recipe.text)}, {stored}.{_of_texts(recipe)}",
        "control_moments": "This asset holds the VAE's moments of each sample's control images, "
        f"unscaled and {stored}. {_of_controls(recipe)}",
        "loss_masks": f"This asset holds each sample's loss mask, from {_of_mask(recipe)}. A mask "
        "is cropped as its sample is, and its value 255 trains fully.",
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
    if recipe.video:
        return f"{_of_clips(recipe.video)} Each frame {_of_image(recipe.video)}."
    sentences = []
    for view, own in recipe.by_view().items():
        subject = f"For the view {view}, each image" if view else "Each image"
        sentences.append(f"{subject} {_of_image(own.image)}.")
    return " ".join(sentences)


def _of_image(image: ImageSettings) -> str:
    area = "{} x {} px".format(*image.sides)
    if image.crop == "bucket":
        crop = f"fitted to an aspect bucket of about {area}"
    elif image.crop == "whole":
        crop = f"resized to the area of {area}, without being cut"
    elif image.buckets == "one":
        crop = f"cropped to {area} as {image.crop} does it"
    elif image.has_buckets:
        crop = f"fitted to one of {image.crop}'s aspect buckets for {area}"
    else:
        crop = f"cropped to {area} with the {image.crop} crop"
    mirror = ", and its mirror image is encoded too" if image.flip else ""
    return f"gets {image.decode} decoding and is {crop}{mirror}"


def _of_clips(video: VideoSettings) -> str:
    clips = {
        "first": "its first clip",
        "consecutive": "consecutive clips",
        "sliding": f"clips that start {video.stride} frames apart",
        "spread": f"up to {video.count} evenly spread clips",
    }[video.clips]
    length = f"{' or '.join(map(str, video.frames))} frames"
    if len(video.frames) > 1:
        length += ", as many as its video fills"
    return (
        f"Each video gives {clips} at {video.fps:g} fps. A clip has {length}. An image is a clip "
        "of one frame."
    )


def _of_controls(recipe: Recipe) -> str:
    sentences = []
    for control in recipe.controls:
        fit = {
            "aligned": "has its target's size, and gets the target's crop and mirror",
            "target": "is cut to the shape of its target's crop, and is mirrored with the target",
            "own": _of_image(recipe.image_of(control)),
        }[control.fit]
        sentences.append(f"The image {code(control.name)}, from {_place_of(control)}, {fit}.")
    return " ".join(sentences)


def _of_texts(recipe: Recipe) -> str:
    """Return any further sentences on the text encoders, each after a space."""
    sentences = ""
    if recipe.keeps_all_captions:
        sentences += " A sample with several captions has the embeddings of each."
    if seeing := [text.name for text in recipe.text if text.sees_controls]:
        sentences += f" The control images are given to {_listed(seeing)} with each caption."
    if masked := [text.name for text in recipe.text if text.text_mask]:
        sentences += f" A mask tells the real tokens of {_listed(masked)} from the padding."
    return sentences


def _of_mask(recipe: Recipe) -> str:
    if recipe.mask and recipe.mask.has_files:
        return _place_of(recipe.mask)
    return "the sample's alpha channel"


def _place_of(partner: PartnerSettings) -> str:
    return code(partner.folder) if partner.folder else f"the column {code(partner.column or '')}"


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
