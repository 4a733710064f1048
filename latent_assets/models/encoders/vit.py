"""A vision transformer's patch tokens as REPA computes them, described from the files alone."""

from latent_assets.errors import RecipeError
from latent_assets.models.contract import Network
from latent_assets.models.encoders.families import Encoder
from latent_assets.models.encoders.tokens import WEIGHT_NAMES, Pixels, describe_tokens
from latent_assets.models.repository import find_files
from latent_assets.models.sizes import require_multiple

# Raise this when a change to the code changes the values.
_CODE_VERSION = 1

_CROP_PIXELS_PER_TOKEN = 16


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
        self._files = find_files(location, WEIGHT_NAMES)
        # REPA does not antialias here, and doing so would move the features by 3%.
        self._pixels = Pixels(grid * family.patch, *family.normalization, antialias=False)
        self.description = describe_tokens(
            self._files,
            self._pixels,
            settings={
                "architecture": encoder.architecture,
                **({"heads": encoder.heads} if encoder.heads else {}),
                **({} if family.final_norm else {"final_norm": False}),
                "code_version": _CODE_VERSION,
            },
            conventions={
                "family": family.name,
                "encoder": name,
                "tokens": "patches in row-major order, "
                f"{'after' if family.final_norm else 'before'} the final norm",
                "grid": [grid, grid],
            },
            shape=(grid * grid, encoder.width),
        )

    def load(self) -> Network:
        from latent_assets.models.encoders.tokens_network import PatchTokens, as_network
        from latent_assets.models.encoders.vit_network import load_vit

        vit = load_vit(self._files, self._encoder, self._pixels.input_side)
        return as_network(self._pixels, PatchTokens(vit))
