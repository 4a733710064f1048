"""What several commands take, and how a typed path or model is read."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from latent_assets.errors import RecipeError
from latent_assets.remote import is_url

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
StorePath = Annotated[str, typer.Argument(metavar="STORE", help="The store's folder or s3:// URL.")]
Split = Annotated[
    str | None, typer.Option("--split", "--data-split", help="A subfolder of the source.")
]
VaePath = Annotated[
    str | None, typer.Option(help="A hub name, a folder, a checkpoint file or builtin:tiny.")
]
NumWorkers = Annotated[int | None, typer.Option(help="Decoding processes.")]


def from_here(location: str) -> str:
    """A path typed on the command line starts at the working directory, not at the recipe."""
    is_relative = location and "://" not in location and not location.startswith(("~", "${"))
    return os.path.join(os.getcwd(), location) if is_relative else location


def local_path(location: str, option: str) -> Path:
    """As a `Path`, a URL would pass for a folder called `s3:`."""
    if is_url(location):
        raise RecipeError(f"{option} is a URL, but must be a local path. Copy the files.")
    return Path(location).expanduser().absolute()


def model_from_here(model: str) -> str:
    return from_here(model) if os.path.exists(model) or model.startswith(".") else model


def given(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings without those that no option has set."""
    nested = {k: given(v) or None if isinstance(v, dict) else v for k, v in settings.items()}
    return {key: value for key, value in nested.items() if value is not None}
