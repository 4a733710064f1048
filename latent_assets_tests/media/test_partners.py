"""The loader cuts each control and the mask to fit their target, or says what is wrong."""

import pickle

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from latent_assets import Recipe
from latent_assets.conventions import MAIN_VIEW, MASK
from latent_assets.errors import UnreadableError
from latent_assets.media import INPUT
from latent_assets.media.images.crops import CROP_METHODS
from latent_assets.media.images.partners import PartnersLoader
from latent_assets_tests.datasets import encoded, picture

CONTROL = "controls/control"
PHOTO = picture(0).resize((96, 64))
GREY = PHOTO.getchannel("R")
SHAPE = Image.new("L", PHOTO.size)
SHAPE.paste(255, (21, 13, 70, 50))
UNCHANGED = {"crop": "musubi", "buckets": "trim"}
"""This crop leaves the pixels of `PHOTO` as they are."""


def png(image, **options):
    return encoded(image, "PNG", **options)


def sideways(image):
    """Return a file that stores the image on its side, with the orientation that undoes that."""
    exif = Image.Exif()
    exif[0x0112] = 6
    return png(image.transpose(Image.ROTATE_90), exif=exif)


def loader_of(image=UNCHANGED, **partners):
    recipe = Recipe(source="s", store="s.zarr", image=image, **partners)
    return pickle.loads(pickle.dumps(PartnersLoader.of(recipe, {"downsampling": 8})))


def cut(*files, **settings):
    views = loader_of(**settings).load_views(*files)
    return {name: decoded.arrays[INPUT] for name, decoded in views.items()}


@pytest.mark.parametrize("crop", CROP_METHODS)
@pytest.mark.parametrize("sides", [(701, 413), (150, 211)])
def test_aligned_partners_get_the_targets_crop(crop, sides):
    photo = picture(1).resize(sides)
    swapped = Image.merge("RGB", photo.split()[::-1])
    found = cut(
        *map(png, [photo, swapped, photo.getchannel("G")]),
        image={"crop": crop},
        controls="c",
        mask="m",
    )
    np.testing.assert_array_equal(found[CONTROL], found[MAIN_VIEW][..., ::-1])
    np.testing.assert_array_equal(found[MASK], found[MAIN_VIEW][..., 1])


def test_a_reduced_jpeg_is_compared_by_its_full_size():
    photo, settings = picture(1).resize((701, 413)), {"image": {"size": 32, "crop": "fast"}}
    found = cut(encoded(photo, quality=98), png(photo), controls="c", **settings)
    assert np.abs(found[CONTROL].astype(int) - found[MAIN_VIEW]).mean() < 2
    with pytest.raises(UnreadableError, match="is 700x413, but its target is 701x413"):
        cut(encoded(photo), encoded(photo.resize((700, 413))), controls="c", **settings)


def test_a_control_of_any_size_can_fit_its_target():
    control, image = picture(2).resize((60, 60)), {"size": 64, "crop": "bucket", "step": 16}
    found = cut(png(PHOTO), png(control), image=image, controls={"folder": "c", "fit": "target"})
    assert found[MAIN_VIEW].shape == (48, 80, 3)
    expected = np.asarray(control.resize((80, 80), Image.LANCZOS))[16:64]
    np.testing.assert_array_equal(found[CONTROL], expected)


def test_a_control_can_have_a_crop_of_its_own():
    control = picture(2).resize((50, 200))
    own = {"folder": "c", "fit": "own", "image": {"crop": "whole", "size": 64}}
    found = cut(png(PHOTO), png(control), controls=own)
    np.testing.assert_array_equal(found[CONTROL], control.resize((32, 128), Image.LANCZOS))


def test_a_16_bit_depth_map_is_scaled_unless_decoding_is_plain():
    depth = png(Image.fromarray(np.asarray(GREY, np.uint16) * 257))
    np.testing.assert_array_equal(
        cut(png(PHOTO), depth, controls="c")[CONTROL], GREY.convert("RGB")
    )
    plain = loader_of(UNCHANGED | {"decode": "plain"}, controls="c").load_views(png(PHOTO), depth)
    assert plain[CONTROL].would_differ == "grey of more than 8 bits, in a control"


def with_palette(grey):
    image = Image.fromarray(255 - np.asarray(grey))
    image.putpalette([value for red in range(255, -1, -1) for value in (red, 7, 7)])
    return image


@pytest.mark.parametrize("decode", ["corrected", "plain"])
@pytest.mark.parametrize(
    "file",
    [
        png(GREY),
        png(PHOTO),
        png(with_palette(GREY)),
        png(Image.fromarray(np.asarray(GREY, np.uint16) * 257)),
        png(Image.merge("LA", [GREY, GREY.rotate(180)])),
        png(GREY, icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB")).tobytes()),
    ],
    ids=["grey", "colour", "palette", "16 bits", "transparent", "profile"],
)
def test_a_mask_is_its_files_red_channel(file, decode):
    found = cut(png(PHOTO), file, image=UNCHANGED | {"decode": decode}, mask="m")
    np.testing.assert_array_equal(found[MASK], GREY)


@pytest.mark.parametrize("mask", [GREY.convert("1"), Image.new("L", GREY.size, 0)])
def test_a_mask_may_be_of_one_bit_or_empty(mask):
    np.testing.assert_array_equal(cut(png(PHOTO), png(mask), mask="m")[MASK], mask.convert("L"))


def test_an_alpha_mask_is_the_alpha_channel_or_all_white():
    cutout = Image.merge("RGBA", [*PHOTO.split(), GREY])
    np.testing.assert_array_equal(cut(png(cutout), mask="alpha")[MASK], GREY)
    np.testing.assert_array_equal(cut(sideways(cutout), mask="alpha")[MASK], GREY)
    key = GREY.getpixel((0, 0))
    keyed = cut(png(GREY, transparency=key), mask="alpha")[MASK]
    np.testing.assert_array_equal(keyed, np.where(np.asarray(GREY) == key, 0, 255))
    np.testing.assert_array_equal(cut(encoded(PHOTO), mask="alpha")[MASK], np.full((64, 96), 255))


def test_each_file_is_turned_by_its_own_orientation():
    for files in [
        (sideways(PHOTO), png(PHOTO), png(GREY)),
        (png(PHOTO), sideways(PHOTO), sideways(GREY)),
    ]:
        found = cut(*files, controls="c", mask="m")
        np.testing.assert_equal(list(found.values()), [*map(np.asarray, [PHOTO, PHOTO, GREY])])
    plain = cut(sideways(PHOTO), sideways(GREY), image=UNCHANGED | {"decode": "plain"}, mask="m")
    np.testing.assert_array_equal(plain[MASK], GREY.transpose(Image.ROTATE_90))


@pytest.mark.parametrize(
    ("settings", "target", "partner", "reason"),
    [
        (
            {"controls": {"folder": "c", "name": "depth"}},
            png(PHOTO),
            png(PHOTO.resize((48, 32))),
            r"its control depth is unusable: it is 48x32, but its target is 96x64 .*`fit: target`",
        ),
        ({"mask": "m"}, png(PHOTO), png(GREY.resize((96, 63))), "its mask .* 96x63, .* 96x64"),
        ({"mask": "m"}, sideways(PHOTO), png(GREY.transpose(Image.ROTATE_90)), "`decode: plain`"),
        ({"controls": "c"}, png(PHOTO), png(PHOTO)[:500], "control is unusable: .* cut short"),
        ({"controls": "c"}, b"", png(PHOTO), "^the file is empty"),
        ({"mask": "m"}, png(PHOTO), png(GREY.point(lambda v: v > 99)), "highest value is 1,"),
        (
            {"mask": "m"},
            png(PHOTO),
            png(Image.fromarray(np.asarray(GREY.point(lambda v: 3 * (v > 99)), np.uint16))),
            "highest value is 3,",
        ),
        (
            {"mask": "m"},
            png(PHOTO),
            png(Image.merge("LA", [Image.new("L", GREY.size, 255), GREY])),
            "only in its alpha channel",
        ),
        ({"mask": "m"}, png(PHOTO), png(Image.merge("RGBA", [*PHOTO.split(), SHAPE])), "its alpha"),
        ({"mask": "m"}, png(PHOTO), encoded(ImageOps.colorize(SHAPE, "black", "lime")), "green"),
        ({"mask": "m"}, png(PHOTO), png(ImageOps.colorize(SHAPE, "black", "blue")), "its blue"),
    ],
    ids=[
        *("size", "mask size", "turned", "damaged", "target", "0 and 1", "dark", "in alpha"),
        *("photo with a hole", "green", "blue"),
    ],
)
def test_an_unusable_partner_is_named(settings, target, partner, reason):
    with pytest.raises(UnreadableError, match=reason):
        cut(target, partner, **settings)


def test_partners_that_no_column_lacks_are_not_decoded():
    loader = loader_of(controls="c", mask="m")
    assert MASK in loader.load_views(png(PHOTO), b"not decoded", png(GREY), views={MASK})
