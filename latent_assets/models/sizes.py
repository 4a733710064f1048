"""The check that a crop's side suits a model."""

from latent_assets.errors import RecipeError


def require_multiple(size: int, step: int, reason: str) -> None:
    if size % step:
        below = size - size % step
        nearest = " or ".join(str(side) for side in (below, below + step) if side)
        raise RecipeError(f"image.size is {size}, but {reason}. Use {nearest}.")
