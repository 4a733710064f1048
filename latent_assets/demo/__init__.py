"""This package writes the demo: a recipe, and a small dataset of crops of the bundled photos."""

import shutil
from pathlib import Path

from PIL import Image

from latent_assets.errors import RecipeError

__all__ = ["DEFAULT_FOLDER", "prepare_demo"]

DEFAULT_FOLDER = Path("latent-assets-demo")

_BUNDLE = Path(__file__).parent
_FIRST_WORDS_OF_RECIPE = b"# The latent-assets demo."
_DEMO_FILES = ("recipe.yaml", "CREDITS.md", "images", "demo.zarr")
# Each crop has a position in its photo, from 0 to 1 across and down, and a share of each side.
_CROPS = [
    (0.0, 0.0, 1.0),
    (0.5, 0.5, 0.85),
    (0.5, 0.5, 0.6),
    (0.0, 0.0, 0.7),
    (1.0, 0.0, 0.7),
    (0.0, 1.0, 0.7),
    (1.0, 1.0, 0.7),
    (0.4, 0.3, 0.5),
]


def prepare_demo(folder: Path) -> Path:
    """Write the demo's recipe and images, unless they exist, and return the recipe's path."""
    recipe, images = folder / "recipe.yaml", folder / "images"
    if not (recipe.is_file() and recipe.read_bytes().startswith(_FIRST_WORDS_OF_RECIPE)):
        if folder.is_file() or any((folder / name).exists() for name in _DEMO_FILES):
            raise RecipeError(f"{folder} holds files that are not the demo's. Name a new folder.")
        folder.mkdir(parents=True, exist_ok=True)
        for name in ("recipe.yaml", "CREDITS.md"):
            shutil.copyfile(_BUNDLE / name, folder / name)
    if not images.exists():
        # The folder appears only when complete, so an interrupted demo starts over.
        partial = folder / ".images.partial"
        for photo in sorted((_BUNDLE / "photos").glob("*.jpg")):
            _save_crops(photo, partial / photo.stem)
        partial.rename(images)
    return recipe


def _save_crops(photo: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with Image.open(photo) as image:
        for number, (across, down, share) in enumerate(_CROPS):
            width, height = round(image.width * share), round(image.height * share)
            left, top = round((image.width - width) * across), round((image.height - height) * down)
            crop = image.crop((left, top, left + width, top + height))
            crop.save(folder / f"{number}.jpg", quality=92)
