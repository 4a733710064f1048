"""This script writes a wide, a square and a tall crop of each bundled photo, with two captions."""

from importlib.resources import files
from pathlib import Path

from PIL import Image, ImageOps

CAPTIONS = {
    "chelsea": ["a tabby cat, close up", "the face of a ginger cat with green eyes"],
    "coffee": ["an espresso on a wooden table", "a cup of coffee on a red saucer"],
    "hubble_deep_field": ["galaxies in the night sky", "deep space through a telescope"],
    "rocket": ["a rocket on its pad at dusk", "a launch site under a blue sky"],
}
SHAPES = {"wide": (320, 192), "square": (256, 256), "tall": (192, 320)}

images = Path(__file__).with_name("images")
images.mkdir(exist_ok=True)
for subject, captions in CAPTIONS.items():
    photo = Image.open(str(files("latent_assets.demo") / "photos" / f"{subject}.jpg"))
    for shape, size in SHAPES.items():
        ImageOps.fit(photo, size).save(images / f"{subject}-{shape}.jpg", quality=92)
        (images / f"{subject}-{shape}.txt").write_text("\n".join(captions))
