"""A column's conventions are what a reader must know in order to interpret its values.

The conventions are plain JSON in the store, so their keys are part of the format. docs/format.md
says which keys each kind of column has. This module also says how a view's columns are named.
"""

from typing import Any, Literal, TypedDict

Compression = Literal["none", "zstd"]
"""The store takes this type from here, so that opening a store need not import `recipe`."""

MAIN_VIEW = ""
"""The view that a recipe's `image` or `audio` describes has this name in the code."""


BUCKET_CROPS = ("bucket", "kohya", "musubi", "whole")
"""These values of `crop` give each picture a shape of its own."""

# A column's input is what its rows are computed from: a view, a partner, or the captions. The names
# of the inputs that are not views have a slash, which no view's name may have.
MASK = "mask/"
CAPTIONS = "captions/"
CAPTIONS_WITH_CONTROLS = "captions/controls"


def control_input(name: str) -> str:
    return f"controls/{name}"


def is_control(input_name: str) -> bool:
    return input_name.startswith(control_input(""))


def is_partner(input_name: str) -> bool:
    return input_name == MASK or is_control(input_name)


def partner_name(input_name: str) -> str:
    """Return what a message calls a partner: `mask`, `control depth`, or by default `control`."""
    if input_name == MASK:
        return "mask"
    name = input_name.partition("/")[2]
    return name if name == "control" else f"control {name}"


def in_view(view: str, name: str) -> str:
    """Return the name that a column, or statistics, have in a view: `views/large/moments`."""
    return name if view == MAIN_VIEW else f"views/{view}/{name}"


def split_view(name: str) -> tuple[str, str]:
    """Undo `in_view`, which gives the view and the name within that view."""
    if not name.startswith("views/"):
        return MAIN_VIEW, name
    view, _, rest = name.removeprefix("views/").partition("/")
    return view, rest


class Conventions(TypedDict, total=False):
    """A column has `model`, and the keys that concern its input and its kind of model."""

    model: str
    revision: str | None
    family: str
    imported: str
    """This key names the format of the cache that the column was imported from."""

    # These keys say how an image or a clip was prepared for the model.
    size: int
    crop: str
    decode: str
    mirrored: bool
    pixel_range: list[int]
    step: int
    """The sides of the buckets are multiples of this number."""
    max_aspect: float
    enlarge: bool
    resolution: list[int]
    """This width and height take the place of `size` squared."""
    buckets: str
    """This key names the rule by which a trainer's crop chooses the bucket."""
    min_side: int
    max_side: int
    fit: str
    """This key says how a control image was fitted to its target."""
    fps: float
    """Only the columns of a recipe for video have a frame rate."""
    sampling_rate: int
    audio_channels: int

    # These keys describe a VAE's output, and how a trainer should scale it.
    subfolder: str | None
    latent_channels: int
    downsampling: int
    temporal_downsampling: int
    """A clip of 1 + n times this many frames has 1 + n latent frames."""
    first_half: str
    second_half: str
    scaling_factor: float | None
    """The factor is None if the model's scale is not known."""
    shift_factor: float | None
    latents_mean: list[float] | None
    latents_std: list[float] | None
    fold: int
    """Patches with this side become channels before `latents_mean` and `latents_std` apply."""
    attention: str
    demo_model: bool
    deterministic: bool
    """A deterministic model has no posterior, and its means are the latents."""
    discrete: bool
    """A discrete column holds a tokenizer's integer codes in the place of moments."""
    single_frame: bool
    """This key says that a video VAE encoded each image as a clip of one frame."""
    tiling: bool
    """This key says that a video VAE encoded large frames in overlapping tiles."""
    first_frame: str
    """A clip's first frame was encoded "alone", or "padded" with mid-grey frames to its length."""

    # These keys describe a vision encoder's tokens.
    encoder: str
    pixels: dict[str, Any]
    """This key gives the size and the normalisation of the encoder's input."""
    tokens: str
    output: str
    """This key has the recipe's `output`, unless that is the default, `patches`."""
    grid: list[int]

    # These keys describe a text encoder's embeddings.
    max_length: int
    layer: int | list[int] | None
    """The states of several layers are joined along the channels."""
    style: str
    prompt: dict[str, Any]
    """This key says how a caption became a prompt, and how many of its tokens were dropped."""
    padded: bool
    mask_padding: bool
    """The stored padding was hidden from the encoder's attention."""
    padding_side: str
    projection: bool
    sees_controls: bool
    """The encoder was given the row's control images with each caption."""
