"""These rules choose an image's aspect bucket from its size alone. `resizing.py` cuts the pixels.

`kohya` and `musubi` are the rules of the trainers sd-scripts and musubi-tuner, down to how they
round and break ties. All sides here are (width, height).
"""

import json
import math
from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple, TypeVar

from PIL import Image

from latent_assets.conventions import Conventions
from latent_assets.errors import RecipeError, UnreadableError
from latent_assets.media.contract import CropBox
from latent_assets.media.images.resizing import Geometry, Pixels, Sides
from latent_assets.models.contract import require_multiple
from latent_assets.recipe import ImageSettings
from latent_assets.recipe.sections.images import keys_of_other_crops

SettingsT = TypeVar("SettingsT", bound=ImageSettings)

_TRAINERS_CROPS = ("kohya", "musubi")
_USUAL_STEPS = {"kohya": 64, "musubi": 16, "whole": 32}
_KOHYA_MIN_SIDE, _KOHYA_MAX_SIDE = 256, 1024
_COARSEST_STEP = 64
_STEPS_PER_SIDE = 16
# Without a VAE, the buckets are those that most VAEs would get, so that one can be added later.
_USUAL_DOWNSAMPLING = 8


class Buckets(NamedTuple):
    """In aspect buckets, each image keeps about its shape, at about the area of a square crop."""

    size: int
    step: int
    max_aspect: float
    enlarges: bool

    def crop(self, image: Image.Image) -> tuple[Pixels, CropBox]:
        """Resize an RGB image so that it covers its bucket, and cut it to the bucket."""
        bucket = self.bucket_of(*image.size)
        geometry = Geometry(image.size, _covering(image.size, bucket, round), bucket)
        return geometry.cut(image), geometry.box

    def bucket_of(self, width: int, height: int) -> tuple[int, int]:
        """Return the bucket's (width, height). Without `enlarges`, it must fit inside the image."""
        aspect = math.log(width / height)
        for size in range(self.size, 0, -self.step):
            sides = _bucket_list(size, self.step, self.max_aspect)
            nearest = min(sides, key=lambda side: abs(math.log(side[0] / side[1]) - aspect))
            if self.enlarges or (nearest[0] <= width and nearest[1] <= height):
                return nearest
        raise UnreadableError(f"smaller than any bucket: it is {width}x{height} (width x height)")


def bucket_geometry(settings: ImageSettings, original: Sides) -> Geometry:
    """Choose the bucket of an image of these sides, or raise `UnreadableError` if it has none.

    The settings must have a bucket crop, and must come from `with_bucket_defaults`.
    """
    step, area = settings.step, math.prod(settings.sides)
    assert step
    if settings.buckets == "one":
        bucket = settings.sides
    elif settings.crop == "bucket":
        buckets = Buckets(settings.size, step, settings.max_aspect, settings.enlarge)
        bucket = buckets.bucket_of(*original)
    elif settings.crop == "whole":
        width = math.sqrt(area * (original[0] / original[1]))
        height = width / (original[0] / original[1])
        bucket = round(width / step) * step, round(height / step) * step
    elif settings.crop == "musubi":
        bucket = _musubi_bucket(settings, original, area, step)
    elif settings.enlarge:
        assert settings.min_side
        assert settings.max_side
        listed = _kohya_list(area, step, settings.min_side, settings.max_side)
        bucket = original if original in listed else _nearest_in_aspect(listed, original)
    else:
        resized = _kohya_within_area(original, area, step)
        bucket = _nonempty(_floored(resized, step), original)
        return Geometry(original, resized, bucket, shrinks_by_area=True)
    return geometry_into(settings, original, _nonempty(bucket, original))


def geometry_into(settings: ImageSettings, original: Sides, bucket: Sides) -> Geometry:
    """Return how the settings' crop brings an image of any size to a given bucket."""
    if settings.crop == "whole":
        return Geometry(original, bucket, bucket)
    if settings.crop in _TRAINERS_CROPS:
        resized = _covering(original, bucket, _round_half_up)
        return Geometry(original, resized, bucket, shrinks_by_area=True)
    return Geometry(original, _covering(original, bucket, round), bucket)


def with_bucket_defaults(settings: SettingsT, vae: Conventions) -> SettingsT:
    """Fill in the keys of the buckets that the recipe leaves out, and check them against the VAE.

    Settings that give the same buckets become equal, so that they get one fingerprint.
    """
    if not settings.has_buckets:
        return settings
    step = settings.step or _USUAL_STEPS.get(settings.crop) or _own_step(settings.size, vae)
    needed = vae.get("downsampling", 1) * vae.get("fold", 1)
    if step % needed:
        raise RecipeError(f"image.step is {step}, but this VAE needs a multiple of {needed}.")
    changes: dict[str, Any] = {"step": step}
    if settings.resolution == (settings.size, settings.size):
        changes["resolution"] = None
    if settings.crop == "bucket":
        reason = f"the buckets' sides are multiples of {step} (image.step)"
        require_multiple(settings.size, step, reason)
    elif settings.buckets == "one":
        changes["enlarge"] = True
        if any(side % needed for side in settings.sides):
            raise RecipeError(
                f"the one bucket is {_named(settings.sides)}, but this VAE needs sides that are "
                f"multiples of {needed}. Change image.resolution."
            )
    elif min(settings.sides) < 2 * step:
        raise RecipeError(
            f"image.step is {step}, which is too coarse for buckets of about "
            f"{_named(settings.sides)}. Lower it, or raise image.size."
        )
    if settings.crop in _TRAINERS_CROPS:
        changes["buckets"] = settings.buckets or "list"
    if settings.crop == "kohya":
        changes |= _kohya_limits(settings, step)
    return settings.model_copy(update=changes)


def require_resizer(settings: ImageSettings) -> None:
    """Raise `RecipeError` if the crop needs OpenCV, and OpenCV is not installed."""
    if settings.crop in _TRAINERS_CROPS and not find_spec("cv2"):
        raise RecipeError(
            f"`crop: {settings.crop}` needs the extra latent-assets[opencv]. Install it."
        )


def crop_settings(settings: ImageSettings) -> dict[str, Any]:
    """Return as JSON the keys of `image` that decide the pixels of the unmirrored crop."""
    unused = {"flip", *keys_of_other_crops(settings.crop)}
    return settings.model_dump(mode="json", include=ImageSettings.model_fields.keys() - unused)


def describe_buckets(settings: ImageSettings) -> str:
    """Return a text that changes with the buckets. Sample tables hold it, in their criteria."""
    if settings.crop == "bucket":
        return (
            f"Buckets(size={settings.size}, step={settings.step}, "
            f"max_aspect={settings.max_aspect}, enlarges={settings.enlarge})"
        )
    return json.dumps(crop_settings(settings), sort_keys=True)


def _own_step(size: int, vae: Conventions) -> int:
    # Denoisers take patches of 2x2 latents. A coarser step gives fewer and fuller buckets.
    step = 2 * vae.get("downsampling", _USUAL_DOWNSAMPLING)
    while 2 * step <= min(_COARSEST_STEP, size / _STEPS_PER_SIDE) and size % (2 * step) == 0:
        step *= 2
    return step


@cache
def _bucket_list(size: int, step: int, max_aspect: float) -> list[Sides]:
    """List the buckets, pairing each short side with the longest side within the area `size**2`."""
    wide = [(size**2 // short // step * step, short) for short in range(size, 0, -step)]
    return [side for w, h in wide if w / h <= max_aspect for side in ((w, h), (h, w))]


def _kohya_limits(settings: ImageSettings, step: int) -> dict[str, int | None]:
    """Return `min_side` and `max_side` as multiples of the step, or as None without a list."""
    if settings.buckets == "one" or not settings.enlarge:
        return {"min_side": None, "max_side": None}
    shortest = (settings.min_side or _KOHYA_MIN_SIDE) // step * step
    longest = math.ceil((settings.max_side or _KOHYA_MAX_SIDE) / step) * step
    if not 0 < shortest <= min(settings.sides):
        raise RecipeError(
            f"image.min_side is {settings.min_side or _KOHYA_MIN_SIDE}, but buckets of about "
            f"{_named(settings.sides)} need one from {step} to {min(settings.sides)}. Set it."
        )
    if longest < max(settings.sides):
        raise RecipeError(
            f"image.max_side is {settings.max_side or _KOHYA_MAX_SIDE}, but buckets of about "
            f"{_named(settings.sides)} need one of at least {max(settings.sides)}. Set it."
        )
    return {"min_side": shortest, "max_side": longest}


@cache
def _kohya_list(area: int, step: int, min_side: int, max_side: int) -> list[Sides]:
    square = math.isqrt(area) // step * step
    firsts = range(min_side, max_side + 1, step)
    pairs = [(first, min(area // first // step * step, max_side)) for first in firsts]
    return _both_ways([(square, square), *(pair for pair in pairs if pair[1] >= min_side)])


def _kohya_within_area(original: Sides, area: int, step: int) -> Sides:
    """Return the sides to which sd-scripts resizes an image under `bucket_no_upscale`."""
    if math.prod(original) <= area:
        return original

    def stepped(side: float) -> int:
        return _round_half_up(side) // step * step

    aspect = original[0] / original[1]
    ideal_width = math.sqrt(area * aspect)
    width, height = stepped(ideal_width), stepped(area / ideal_width)
    derived_width, derived_height = stepped(height * aspect), stepped(width / aspect)
    if not (height and derived_height):
        raise _has_no_bucket(original)
    if abs(width / derived_height - aspect) < abs(derived_width / height - aspect):
        return width, _round_half_up(width / aspect)
    return _round_half_up(height * aspect), height


def _musubi_bucket(settings: ImageSettings, original: Sides, area: int, step: int) -> Sides:
    if settings.buckets == "trim" or (not settings.enlarge and math.prod(original) <= area):
        return _floored(original, step)
    if settings.buckets == "list":
        return _nearest_in_aspect(_musubi_list(area, step), original)
    # A control image chooses among the five widths around the one that would keep its shape.
    middle = int(math.sqrt(area * (original[0] / original[1]))) // step * step
    widths = range(max(middle - 2 * step, step), middle + 3 * step, step)
    pairs = [(width, area // width // step * step) for width in widths if width * step <= area]
    if not pairs:
        raise _has_no_bucket(original)
    return _nearest_in_aspect(pairs, original)


@cache
def _musubi_list(area: int, step: int) -> list[Sides]:
    root = math.isqrt(area)
    firsts = range(root // 2 // step * step, root + step, step)
    return _both_ways([(first, area // first // step * step) for first in firsts])


def _both_ways(buckets: list[Sides]) -> list[Sides]:
    return sorted({*buckets, *((height, width) for width, height in buckets)})


def _nearest_in_aspect(buckets: Sequence[Sides], original: Sides) -> Sides:
    """Return the first bucket whose width over height differs least from the image's."""
    aspect = original[0] / original[1]
    return min(buckets, key=lambda bucket: abs(bucket[0] / bucket[1] - aspect))


def _covering(original: Sides, bucket: Sides, rounded: Callable[[float], int]) -> Sides:
    """Return the least sides in the image's proportions that cover the bucket."""
    factor = max(bucket[0] / original[0], bucket[1] / original[1])
    return rounded(original[0] * factor), rounded(original[1] * factor)


def _round_half_up(length: float) -> int:
    return int(length + 0.5)


def _floored(sides: Sides, step: int) -> Sides:
    return sides[0] // step * step, sides[1] // step * step


def _nonempty(bucket: Sides, original: Sides) -> Sides:
    if not all(bucket):
        raise _has_no_bucket(original)
    return bucket


def _has_no_bucket(original: Sides) -> UnreadableError:
    return UnreadableError(
        f"too small or too thin for a bucket: it is {_named(original)} (width x height)"
    )


def _named(sides: Sides) -> str:
    return f"{sides[0]}x{sides[1]}"
