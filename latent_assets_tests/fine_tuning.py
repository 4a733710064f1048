"""These functions give a project a source of videos, or one of images with controls and masks."""

from PIL import Image, ImageOps

from latent_assets_tests.datasets import encoded, jpeg, picture, write_files
from latent_assets_tests.videos import mp4

DEMO_VAE = {"model": "builtin:tiny"}
VIDEO = {"size": 64, "step": 16, "frames": [5, 9], "fps": 8, "clips": "consecutive"}
CLIPS_BY_LENGTH = {"1": {"64x64": 1}, "5": {"48x80": 1}, "9": {"80x48": 3}}
PAIR_SIDES = [(96, 64), (64, 96), (96, 64), (80, 80)]


def with_videos(project, **video):
    """Write files that give `CLIPS_BY_LENGTH`, with 33 frames, and two that give no clip."""
    files = {
        "long.mp4": mp4(3.5, size="160x96"),
        "long.txt": b"colour bars\nbars that change their hue",
        "short.mp4": mp4(0.25),
        "still.png": encoded(picture(0).resize((70, 70)), "PNG"),
        "upright.mp4": mp4(0.75, size="96x160"),
        "wrong.mp4": jpeg(1)[:50],
    }
    write_files(project.folder / "videos", files)
    project.settings |= {"source": "videos", "image": None, "video": VIDEO | video}
    project.settings |= {"vae": DEMO_VAE, "max_rejected": 0.5, "captions": {"several": "all"}}
    return project


def mask_of(sides):
    """Return a mask whose left half trains."""
    mask = Image.new("L", sides)
    mask.paste(255, (0, 0, sides[0] // 2, sides[1]))
    return mask


def with_pairs(project):
    """Write four images, each with an aligned control, a larger one of its own shape, and a mask.

    The image `N.png` has N + 1 captions, and the folder `3_cat` repeats each three times.
    """
    files = {}
    for number, sides in enumerate(PAIR_SIDES):
        target, name = picture(number).resize(sides), f"3_cat/{number}"
        files[f"targets/{name}.png"] = encoded(target, "PNG")
        files[f"targets/{name}.txt"] = "\n".join(
            "a cat " * n for n in range(1, number + 2)
        ).encode()
        files[f"negatives/{name}.png"] = encoded(ImageOps.invert(target), "PNG")
        files[f"references/{name}.png"] = encoded(picture(9 - number).resize((200, 50)), "PNG")
        files[f"masks/{name}.png"] = encoded(mask_of(sides), "PNG")
    write_files(project.folder, files)
    own = {"fit": "own", "image": {"size": 128, "crop": "whole", "step": 32}}
    project.settings |= {
        "source": "targets",
        "image": {"size": 64, "crop": "bucket", "step": 16},
        "vae": DEMO_VAE,
        "controls": [
            {"name": "negative", "folder": "negatives"},
            {"name": "reference", "folder": "references", **own},
        ],
        "mask": "masks",
        "repeats": True,
        "captions": {"several": "all"},
    }
    return project
