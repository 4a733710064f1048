"""This module words what is wrong with a recipe, as one plain line for each fault."""

import reprlib

from pydantic import ValidationError

from latent_assets.errors import Lines, RecipeError, get_logger

logger = get_logger(__name__)

_BRIEFLY = reprlib.Repr()
_BRIEFLY.maxlevel, _BRIEFLY.maxstring = 2, 100


def explain(error: ValidationError, prefix: str = "") -> Lines:
    """Format each pydantic error as one plain line that names the key."""
    lines = []
    for finding in error.errors():
        key = ".".join(map(str, finding["loc"])) or "the recipe"
        found = _BRIEFLY.repr(finding["input"])
        match finding["type"]:
            case "missing":
                fault = "is missing."
            case "value_error":
                fault = finding["ctx"]["error"]
            case "model_type":
                fault = f"is {found}, but should hold keys of its own, indented."
            case _:
                fault = f"is {found}, but {finding['msg'].removeprefix('Input ')}."
        lines.append(f"{prefix}{key} {fault}")
    return Lines(*lines)


def warn_of_null_vae() -> None:
    logger.warning(
        "`vae` is null, which does not turn the VAE off: the recipe's, the preset's or the default "
        "one stays. To store only features or text, write `vae: none`. Otherwise leave `vae` out."
    )


class InvalidRecipeError(RecipeError, ValidationError):
    """`Recipe(...)` raises this error, which is also pydantic's, and thereby a `ValueError`."""

    def __str__(self) -> str:
        return explain(self)
