"""What all encoders share: their files' names, how they are fed, and how they are described."""

from typing import Any, NamedTuple

from latent_assets.conventions import Conventions
from latent_assets.models.contract import Description
from latent_assets.models.repository import ModelFiles

WEIGHT_NAMES = ("model.safetensors", "open_clip_model.safetensors", "pytorch_model.bin")


class Pixels(NamedTuple):
    """How the crop becomes an encoder's input."""

    input_side: int
    mean: list[float]
    std: list[float]
    antialias: bool = False


def describe_tokens(
    files: ModelFiles,
    pixels: Pixels,
    settings: dict[str, Any],
    conventions: Conventions,
    shape: tuple[int, int] | None = None,
) -> Description:
    """`settings` and `conventions` are the encoder's own."""
    fed = {name: value for name, value in pixels._asdict().items() if value is not False}
    return Description(
        settings={**settings, "weights": files.digest(), "pixels": fed},
        conventions={
            "model": files.name,
            "revision": files.commit,
            "pixel_range": [0, 1],
            "pixels": fed,
            **conventions,
        },
        dimensions=("token", "channel"),
        shape=shape,
    )
