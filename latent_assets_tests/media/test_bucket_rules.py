"""The crops `kohya`, `musubi` and `whole` follow their rules. The expected sides are worked out."""

import cv2
import numpy as np
import pytest
from PIL import Image

from latent_assets import Recipe
from latent_assets.errors import RecipeError, UnreadableError
from latent_assets.media import INPUT, modality_of
from latent_assets.media.images import buckets
from latent_assets_tests.datasets import encoded, picture

KOHYA = {"crop": "kohya", "size": 1024}
MUSUBI = {"crop": "musubi", "size": 1024}


def recipe_of(image, **settings):
    return Recipe(source="s", store="s.zarr", image=image, **settings)


def loader_of(image, **settings):
    return modality_of(recipe_of(image, **settings)).loader(None, {"downsampling": 8})


def geometry_of(image, original):
    return buckets.bucket_geometry(loader_of(image).settings, original)


@pytest.mark.parametrize(
    ("image", "original", "resized", "bucket"),
    [
        (KOHYA | {"max_side": 2048}, (1920, 1080), (1365, 768), (1344, 768)),
        (KOHYA | {"max_side": 2048}, (3000, 2000), (1248, 832), (1216, 832)),
        (KOHYA, (1920, 1080), (1024, 576), (1024, 576)),
        (KOHYA, (2000, 3000), (704, 1056), (704, 1024)),
        # 2.243 is nearer to 1472/704 than to 1536/640, but its logarithm is not.
        (KOHYA | {"max_side": 2048}, (2243, 1000), (1579, 704), (1472, 704)),
        # The limit of 1999 is rounded up to 2048.
        (KOHYA | {"max_side": 1999}, (4100, 1000), (2099, 512), (2048, 512)),
        (KOHYA | {"resolution": [768, 512]}, (500, 500), (576, 576), (576, 576)),
        (KOHYA | {"resolution": [768, 512], "buckets": "one"}, (50, 50), (768, 768), (768, 512)),
        # 1025 * 1024 / 2048 is 512.5, which is rounded up and not to the even number.
        (KOHYA | {"resolution": [1024, 512], "buckets": "one"}, (2048, 1025), (1024, 513), None),
        (KOHYA | {"enlarge": False}, (700, 500), (700, 500), (640, 448)),
        # The ideal 1365x768 gives 1344x704 from the width, and the nearer 1344x768 from the height.
        (KOHYA | {"enlarge": False}, (1920, 1080), (1365, 768), (1344, 768)),
        # The ideal 1254x836 gives 1216x768 from the width, and the nearer 1216x832 from the height.
        (KOHYA | {"enlarge": False}, (3000, 2000), (1248, 832), (1216, 832)),
        (KOHYA | {"enlarge": False}, (2000, 3000), (832, 1248), (832, 1216)),
        (MUSUBI, (1920, 1080), (1365, 768), (1360, 768)),
        (MUSUBI, (9000, 1000), (4608, 512), (2048, 512)),
        (MUSUBI | {"enlarge": False}, (700, 500), (694, 496), (688, 496)),
        (MUSUBI | {"enlarge": False}, (1920, 1080), (1365, 768), (1360, 768)),
        (MUSUBI | {"resolution": [960, 544], "buckets": "one"}, (96, 96), (960, 960), (960, 544)),
        (MUSUBI | {"buckets": "trim"}, (3000, 2000), (3000, 2000), (2992, 2000)),
        # The widths 3040 to 3104 all have the height 336, and 3040/336 is the nearest to 9.
        (MUSUBI | {"buckets": "control"}, (9000, 1000), (3040, 338), (3040, 336)),
        ({"crop": "whole", "size": 1024}, (1920, 1080), (1376, 768), (1376, 768)),
        ({"crop": "whole", "size": 384, "step": 16}, (100, 300), (224, 672), (224, 672)),
    ],
)
def test_an_image_gets_its_bucket(image, original, resized, bucket):
    geometry = geometry_of(image, original)
    assert (geometry.resized, geometry.bucket) == (resized, bucket or tuple(image["resolution"]))


@pytest.mark.parametrize(("image", "count"), [(KOHYA, 25), (KOHYA | {"max_side": 2048}, 41)])
def test_kohyas_list_has_as_many_buckets_as_the_trainer_prints(image, count):
    settings = loader_of(image).settings
    shapes = [(side, 1000) for side in range(1000, 8100, 10)]
    wide = {buckets.bucket_geometry(settings, shape).bucket for shape in shapes}
    assert 2 * len(wide) - 1 == count


@pytest.mark.parametrize("crop", ["kohya", "musubi"])
def test_shrinking_averages_areas_and_enlarging_is_lanczos(crop):
    loader = loader_of({"crop": crop, "resolution": [48, 32], "buckets": "one"})
    photo = picture(0).resize((153, 96))
    blocks = np.asarray(photo).reshape(32, 3, 51, 3, 3).mean((1, 3))
    shrunk = loader.load(encoded(photo, "PNG"))
    np.testing.assert_array_equal(shrunk.arrays[INPUT], np.rint(blocks)[:, 1:49])
    assert shrunk.frame == (96, 153, 32, 48, 0, 1, 2)

    uneven = photo.resize((100, 70))
    by_opencv = cv2.resize(np.asarray(uneven), (48, 34), interpolation=cv2.INTER_AREA)
    np.testing.assert_array_equal(loader.load(uneven).arrays[INPUT], by_opencv[1:33])

    small = photo.resize((24, 20))
    enlarged = np.asarray(small.resize((48, 40), Image.LANCZOS))
    np.testing.assert_array_equal(loader.load(small).arrays[INPUT], enlarged[4:36])


def test_whole_cuts_nothing():
    photo = picture(1).resize((190, 108))
    found = loader_of({"crop": "whole", "size": 128}).load(photo)
    np.testing.assert_array_equal(found.arrays[INPUT], photo.resize((160, 96), Image.LANCZOS))
    assert found.frame == (108, 190, 96, 160, 0, 0, 0)


@pytest.mark.parametrize(
    ("crop", "mask", "is_weighed"),
    [("musubi", None, True), ("kohya", None, False), ("kohya", "alpha", True)],
)
def test_plain_decoding_enlarges_with_the_alpha_channel_where_the_trainer_does(
    crop, mask, is_weighed
):
    cutout = picture(2).resize((16, 16))
    cutout.putalpha(Image.linear_gradient("L").resize((16, 16)))
    image = {"crop": crop, "size": 32, "buckets": "one", "decode": "plain"}
    found = loader_of(image, mask=mask).load(encoded(cutout, "PNG")).arrays[INPUT]
    expected = (cutout if is_weighed else cutout.convert("RGB")).resize((32, 32), Image.LANCZOS)
    np.testing.assert_array_equal(found, np.asarray(expected)[..., :3])


@pytest.mark.parametrize(
    ("image", "original"),
    [
        (KOHYA | {"enlarge": False}, (63, 500)),
        (KOHYA | {"enlarge": False}, (60000, 100)),
        (MUSUBI | {"buckets": "trim"}, (500, 15)),
        (MUSUBI | {"buckets": "control"}, (60000, 1)),
        ({"crop": "whole"}, (20000, 3)),
    ],
)
def test_an_image_without_a_bucket_is_rejected(image, original):
    with pytest.raises(
        UnreadableError, match="too thin for a bucket: it is {}x{}".format(*original)
    ):
        geometry_of(image, original)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ({"crop": "kohya", "size": 128}, "image.min_side is 256, .* from 64 to 128"),
        ({"crop": "kohya", "size": 1536}, "image.max_side is 1024, .* at least 1536"),
        ({"crop": "kohya", "buckets": "trim"}, "for `crop: musubi` only"),
        ({"crop": "kohya", "max_aspect": 2}, "max_aspect, which is for `crop: bucket` only"),
        ({"crop": "musubi", "min_side": 64}, "min_side, which is for `crop: kohya` only"),
        ({"crop": "bucket", "resolution": [64, 32]}, "resolution, which is for `crop: kohya` or"),
        ({"crop": "musubi", "resolution": "960,544"}, r"such as \[960, 544\]"),
        ({"crop": "musubi", "resolution": [100, 64], "buckets": "one"}, "multiples of 8"),
        ({"crop": "musubi", "step": 12}, "needs a multiple of 8"),
        ({"crop": "musubi", "size": 16}, "too coarse"),
    ],
)
def test_unfit_settings_are_refused(image, message):
    with pytest.raises(RecipeError, match=message):
        loader_of(image)


def test_a_missing_opencv_is_named(monkeypatch):
    monkeypatch.setattr(buckets, "find_spec", lambda name: None)
    with pytest.raises(RecipeError, match=r"latent-assets\[opencv\]"):
        loader_of(MUSUBI)


def test_only_settings_that_give_other_buckets_give_another_fingerprint():
    def settings_of(image):
        return modality_of(recipe_of(image)).views({})[0].settings, loader_of(image).criteria

    spelled_out = {"step": 64, "min_side": 300, "max_side": 1024, "buckets": "list"}
    assert settings_of(KOHYA | spelled_out | {"resolution": [1024, 1024]}) == settings_of(KOHYA)
    for change in [{"max_side": 2048}, {"enlarge": False}, {"resolution": [1024, 1000]}]:
        assert all(map(lambda a, b: a != b, settings_of(KOHYA | change), settings_of(KOHYA)))


def test_a_view_inherits_only_what_its_crop_uses():
    image = {"crop": "kohya", "resolution": [960, 544], "max_side": 2048}
    views = {"square": {"crop": "adm"}, "small": {"size": 512}, "own": {"crop": "musubi"}}
    found = {name: own.image for name, own in recipe_of(image, views=views).by_view().items()}
    assert (found["square"].sides, found["square"].max_side) == ((704, 704), None)
    assert (found["small"].sides, found["small"].max_side) == ((512, 512), 2048)
    assert (found["own"].sides, found["own"].max_side) == ((960, 544), None)
