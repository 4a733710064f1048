"""DINOv2's patch tokens as REPA computes them, described from the files alone."""

from latent_assets.models.contract import Description, Network
from latent_assets.models.repository import find_files
from latent_assets.models.sizes import require_multiple

# Raise this when a change to the code changes the values.
_CODE_VERSION = 1

_PATCH_SIDE = 14
_CROP_PIXELS_PER_TOKEN = 16
_IMAGENET_MEAN = [0.485, 0.456, 0.406]
_IMAGENET_STD = [0.229, 0.224, 0.225]


class Dinov2:
    def __init__(
        self, architecture: str, published: str, weights: str | None, image_size: int
    ) -> None:
        step = _CROP_PIXELS_PER_TOKEN
        require_multiple(image_size, step, f"DINOv2 gives a token for every {step} pixels")
        grid = image_size // step
        self._architecture = architecture
        self._input_side = grid * _PATCH_SIDE
        self._files = find_files(weights or published, ["model.safetensors", "pytorch_model.bin"])
        pixels = {"input_side": self._input_side, "mean": _IMAGENET_MEAN, "std": _IMAGENET_STD}
        self.description = Description(
            settings={
                "architecture": architecture,
                "weights": self._files.digest(),
                "pixels": pixels,
                "code_version": _CODE_VERSION,
            },
            conventions={
                "model": self._files.name,
                "revision": self._files.commit,
                "pixel_range": [0, 1],
                "pixels": pixels,
                "tokens": "patches in row-major order, after the final norm",
                "grid": [grid, grid],
            },
            dimensions=("token", "channel"),
        )

    def load(self) -> Network:
        from latent_assets.models.dinov2_network import NormalizeAndResize, load_patch_tokens

        return Network(
            NormalizeAndResize(_IMAGENET_MEAN, _IMAGENET_STD, self._input_side),
            load_patch_tokens(self._files, self._architecture, self._input_side),
        )
