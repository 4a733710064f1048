"""This module decodes a target image together with its partners: its controls and its loss mask."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from latent_assets.conventions import MAIN_VIEW, MASK, Conventions, control_input, partner_name
from latent_assets.errors import RecipeError, UnreadableError
from latent_assets.media.contract import INPUT, Decoded, Loader, naming_the_partner
from latent_assets.media.images.corrections import is_deep_grey, to_eight_bits, turn_to_upright
from latent_assets.media.images.decoding import Picture, decode_image
from latent_assets.media.images.modality import ImageLoader, Images
from latent_assets.recipe import ControlSettings, MaskSettings, Recipe

_WHITE = 255


class _Control(NamedTuple):
    fit: str
    loader: ImageLoader


@dataclass(frozen=True)
class PartnersLoader(Loader):
    """This loader gives the target's crop, each control's crop, and the mask as (height, width).

    A sample with an unusable partner is rejected as a whole, so the columns stay aligned.
    """

    target: ImageLoader
    controls: Mapping[str, _Control]
    """The controls are in the recipe's order, under the names of their inputs."""
    mask: MaskSettings | None

    @classmethod
    def of(cls, recipe: Recipe, vae: Conventions) -> Self:
        target, controls = Images(recipe).loader(None, vae), {}
        for control in recipe.controls:
            with naming_the_control(control):
                loader = modality_of_control(recipe, control).loader(None, vae)
            controls[control_input(control.name)] = _Control(control.fit, loader)
        return cls(target, controls, recipe.mask)

    @property
    def partners(self) -> tuple[str, ...]:
        if self.mask and self.mask.has_files:
            return *self.controls, MASK
        return tuple(self.controls)

    @property
    def samples_per_call(self) -> int:
        return max(self.target.samples_per_call // (1 + len(self.controls)), 1)

    @property
    def criteria(self) -> str:
        # The sizes of square crops count too, since a partner's hash covers the shape of its crop.
        parts = [self.target.criteria]
        for name, (fit, loader) in sorted(self.controls.items()):
            parts.append(f"{name}: {fit}, {loader.settings.size} px, {loader.criteria}")
        if self.mask:
            channel = "alpha" if self.mask.alpha else "red"
            parts.append(f"{MASK}: {channel}, {self.target.settings.size} px")
        return "; ".join(parts)

    def decoders(self) -> str:
        return self.target.decoders()

    def load(self, *files: bytes) -> Decoded:
        return self.target.load(files[0])

    def load_views(self, *files: bytes, views: Collection[str] | None = None) -> dict[str, Decoded]:
        file_of = dict(zip(self.partners, files[1:], strict=True))
        target = self.target.picture_of(files[0])
        decoded = {MAIN_VIEW: self.target.cut(target)}
        for name in self.controls:
            if views is None or name in views:
                with naming_the_partner(name):
                    decoded[name] = self._control(name, file_of[name], target, decoded[MAIN_VIEW])
        if self.mask and (views is None or MASK in views):
            with naming_the_partner(MASK):
                decoded[MASK] = self._mask(file_of.get(MASK), target, decoded[MAIN_VIEW])
        return decoded

    def _control(self, name: str, file: bytes, target: Picture, crop: Decoded) -> Decoded:
        fit, loader = self.controls[name]
        picture = loader.picture_of(file)
        if fit == "aligned":
            self._require_equal_sizes(picture, target, "Resize it, or set `fit: target`.")
        if fit == "target" and crop.frame:
            control = loader.cut_into(picture, (crop.frame.width, crop.frame.height))
        else:  # A crop's geometry follows from the size alone, so equal sizes are cut alike.
            control = loader.cut(picture)
        if control.would_differ:
            return control._replace(would_differ=f"{control.would_differ}, in a control")
        return control

    def _mask(self, file: bytes | None, target: Picture, crop: Decoded) -> Decoded:
        is_corrected = self.target.settings.decode == "corrected"
        picture = target if file is None else decode_image(file, corrected=is_corrected)
        stored = picture.stored
        assert stored
        if file is not None:
            self._require_equal_sizes(picture, target, "Resize it.")
            weights = _red_channel(stored)
        elif stored.has_transparency_data:
            weights = to_eight_bits(stored).convert("RGBA").getchannel("A")
        else:
            whole = np.full(crop.arrays[INPUT].shape[:2], _WHITE, np.uint8)
            return Decoded({INPUT: whole}, frame=crop.frame)
        if is_corrected and (turn := turn_to_upright(stored)) is not None:
            weights = weights.transpose(turn)
        return self.target.cut(Picture(weights))

    def _require_equal_sizes(self, partner: Picture, target: Picture, fix: str) -> None:
        (width, height), (across, down) = partner.full_size, target.full_size
        if (width, height) == (across, down):
            return
        is_corrected = self.target.settings.decode == "corrected"
        has_orientation = any(
            each.stored and turn_to_upright(each.stored) is not None for each in (partner, target)
        )
        if has_orientation and (height, width) == (across, down):
            other = "plain" if is_corrected else "corrected"
            fix = f"Their EXIF orientations differ. Save both upright, or set `decode: {other}`."
        raise UnreadableError(
            f"it is {width}x{height}, but its target is {across}x{down} (width x height). {fix}"
        )


def modality_of_control(recipe: Recipe, control: ControlSettings) -> Images:
    """Return the modality that decodes and crops a control, on which the mask has no bearing."""
    return Images(recipe.model_copy(update={"image": recipe.image_of(control), "mask": None}))


@contextmanager
def naming_the_control(control: ControlSettings) -> Iterator[None]:
    """Add the control to an error about `image`, whose keys the control may have overridden."""
    try:
        yield
    except RecipeError as error:
        name = partner_name(control_input(control.name))
        raise RecipeError(f"for the {name}, {error}") from None


def _red_channel(stored: Image.Image) -> Image.Image:
    """Return a mask file's weights. They are no colours, so no profile or background applies."""
    image = to_eight_bits(stored).convert("RGBA")
    if channel := _other_channel_with_the_shape(image):
        raise UnreadableError(
            f"its shape is only in its {channel} channel, but the red channel is read. Save it as "
            "white on black."
        )
    red = image.getchannel("R")
    weights = np.asarray(red)
    # A mask of class numbers looks black, and would silently train next to nothing.
    values = np.asarray(stored) if is_deep_grey(stored) else weights
    if weights.max() <= 1 <= values.max():
        raise UnreadableError(
            f"its highest value is {values.max():g}, which is nearly black, but white is what "
            "trains. Scale its values up."
        )
    return red


def _other_channel_with_the_shape(image: Image.Image) -> str | None:
    """Name the channel of an RGBA mask that has its shape, if the red channel does not."""
    red, green, blue, alpha = (int(np.ptp(np.asarray(channel))) for channel in image.split())
    # A photo with a transparent hole has more colours than any grey mask.
    if alpha and (not red or image.convert("RGB").getcolors(_WHITE + 1) is None):
        return "alpha"
    # A JPEG's noise gives the red channel some range, though nothing was drawn in it.
    if max(green, blue) > max(2 * red, _WHITE // 2):
        return "green" if green >= blue else "blue"
    return None
