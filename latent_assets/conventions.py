"""A column's conventions are what a reader must know in order to interpret its values.

They are plain JSON in the store, so their keys are part of the format. docs/format.md says which
keys each kind of column has.
"""

from typing import Any, TypedDict


class ImageConventions(TypedDict, total=False):
    """These keys say how an image was prepared for the model."""

    size: int
    crop: str
    decode: str
    mirrored: bool
    pixel_range: list[int]
    step: int
    """The sides of the buckets are multiples of this number."""
    max_aspect: float
    enlarge: bool


class AudioConventions(TypedDict, total=False):
    """These keys say how a clip was prepared for the model."""

    sampling_rate: int
    audio_channels: int


class LatentConventions(TypedDict, total=False):
    """These keys describe a VAE's output, and how a trainer should scale it."""

    subfolder: str | None
    latent_channels: int
    downsampling: int
    first_half: str
    second_half: str
    scaling_factor: float | None
    """This is None if the model's scale is not known."""
    shift_factor: float | None
    latents_mean: list[float] | None
    latents_std: list[float] | None
    fold: int
    """Patches with this side become channels before `latents_mean` and `latents_std` apply."""
    attention: str
    demo_model: bool
    deterministic: bool
    """If this is set, the model has no posterior, and the means are the latents."""
    discrete: bool
    """If this is set, the column holds a tokenizer's integer codes in the place of moments."""
    single_frame: bool
    """If this is set, a video VAE encoded each image as a clip of one frame."""


class FeatureConventions(TypedDict, total=False):
    """These keys describe a vision encoder's tokens."""

    encoder: str
    pixels: dict[str, Any]
    """This gives the size and the normalisation of the encoder's input."""
    tokens: str
    grid: list[int]


class TextConventions(TypedDict, total=False):
    """These keys describe a text encoder's embeddings."""

    max_length: int
    layer: int | None
    padded: bool
    projection: bool


class Conventions(
    ImageConventions,
    AudioConventions,
    LatentConventions,
    FeatureConventions,
    TextConventions,
    total=False,
):
    """A column has `model`, and the keys that concern its input and its kind of model."""

    model: str
    revision: str | None
    family: str
    imported: str
    """This names the format of the cache that the column was imported from."""
