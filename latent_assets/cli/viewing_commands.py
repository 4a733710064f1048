"""`ui` and `preview`."""

from pathlib import Path
from typing import Annotated

import typer

from latent_assets.cli.options import AsJson, StorePath, local_path
from latent_assets.cli.terminal import reporting, say, stderr
from latent_assets.errors import RecipeError
from latent_assets.formats import require_outside
from latent_assets.previews import median_psnr, preview_store
from latent_assets.recipe.file_names import with_paths_as_system_names
from latent_assets.remote import as_path_or_url
from latent_assets.store import open_store


def ui(
    recipes: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[RECIPE]...", help="By default LATENT_ASSETS_RECIPE, or the demo."),
    ] = None,
    port: Annotated[int, typer.Option(min=1, max=2**16 - 1, help="On 127.0.0.1.")] = 3000,
) -> None:
    """Start Dagster's UI, and the daemon that runs backfills and schedules."""
    from latent_assets.defs import recipe_files, serve_ui  # Dagster takes a second or two to import

    with reporting():
        serve_ui(recipes or recipe_files(), port)


def preview(
    store: StorePath,
    out: Annotated[str, typer.Option(metavar="PNG", help="The picture to write.")],
    samples: Annotated[int, typer.Option(min=1, max=64, help="How many to show.")] = 6,
    source: Annotated[
        list[str] | None, typer.Option(help="Where the source is, if it has moved.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Draw inputs beside their reconstructions and feature maps, and the channels' statistics."""
    with reporting(as_json) as result:
        path, opened = local_path(out, "--out"), open_store(store)
        moved = source and [str(as_path_or_url(location)) for location in source]
        if path.suffix.lower() != ".png":
            raise RecipeError(f"--out is {path}, but the picture is a PNG. End its name in .png.")
        recorded = with_paths_as_system_names(opened.snapshot.recipe)["source"]
        require_outside(path, [opened.path, *(moved or recorded)])
        picture, examples = preview_store(opened, samples, moved)
        path.parent.mkdir(parents=True, exist_ok=True)
        picture.save(path, "PNG")
        result |= {"path": str(path), "psnr": {example.key: example.psnr for example in examples}}
        psnr = median_psnr(examples)
        say(stderr, f"Wrote {path}." + (f" The median PSNR is {psnr:.1f} dB." if psnr else ""))
