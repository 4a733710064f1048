"""A vision transformer's patch tokens as REPA computes them, described from the files alone."""

from latent_assets.errors import RecipeError
from latent_assets.models.contract import Description, Network
from latent_assets.models.encoders.families import Encoder
from latent_assets.models.repository import find_files
from latent_assets.models.sizes import require_multiple

# Raise this when a change to the code changes the values.
_CODE_VERSION = 1

_CROP_PIXELS_PER_TOKEN = 16
WEIGHT_NAMES = ("model.safetensors", "open_clip_model.safetensors", "pytorch_model.bin")


class RepaVit:
    def __init__(self, name: str, encoder: Encoder, weights: str | None, image_size: int) -> None:
        step, family = _CROP_PIXELS_PER_TOKEN, encoder.family
        require_multiple(image_size, step, f"{name} gives a token for every {step} pixels")
        if not (location := weights or encoder.published):
            raise RecipeError(
                f"{name} has no weights on the hub. Download its authors' checkpoint, and name "
                f"it: `features: [{{name: {name}, weights: FILE}}]`, or `--enc-type {name}=FILE`."
            )
        grid = image_size // step
        self._encoder = encoder
        self._input_side = grid * family.patch
        self._files = find_files(location, WEIGHT_NAMES)
        pixels = {"input_side": self._input_side, **family.normalization._asdict()}
        self.description = Description(
            settings={
                "architecture": encoder.architecture,
                **({"heads": encoder.heads} if encoder.heads else {}),
                **({} if family.final_norm else {"final_norm": False}),
                "weights": self._files.digest(),
                "pixels": pixels,
                "code_version": _CODE_VERSION,
            },
            conventions={
                "model": self._files.name,
                "revision": self._files.commit,
                "family": family.name,
                "encoder": name,
                "pixel_range": [0, 1],
                "pixels": pixels,
                "tokens": "patches in row-major order, "
                f"{'after' if family.final_norm else 'before'} the final norm",
                "grid": [grid, grid],
            },
            dimensions=("token", "channel"),
        )

    def load(self) -> Network:
        from latent_assets.models.encoders.tokens_network import NormalizeAndResize, PatchTokens
        from latent_assets.models.encoders.vit_network import load_vit

        # REPA does not antialias here, and doing so would move the features by 3%.
        mean, std = self._encoder.family.normalization
        return Network(
            NormalizeAndResize(mean, std, self._input_side, antialias=False),
            PatchTokens(load_vit(self._files, self._encoder, self._input_side)),
        )
