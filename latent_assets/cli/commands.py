"""The application, and its demo."""

import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from latent_assets.cli.format_commands import export, import_cache
from latent_assets.cli.options import AsJson
from latent_assets.cli.recipe_commands import plan, run
from latent_assets.cli.running import bring_up_to_date, nothing_done
from latent_assets.cli.status_view import show_status
from latent_assets.cli.store_commands import gc, status, verify
from latent_assets.cli.terminal import reporting, say, stdout
from latent_assets.cli.viewing_commands import preview, ui
from latent_assets.demo import DEFAULT_FOLDER, prepare_demo
from latent_assets.errors import Lines
from latent_assets.pipeline import prepare_run, store_status
from latent_assets.recipe import load_recipe

app = typer.Typer(
    help="Cache VAE moments and encoder features of a dataset in a Zarr store.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
def demo(
    folder: Annotated[
        Path, typer.Argument(metavar="[DIR]", help="Where to put it.")
    ] = DEFAULT_FOLDER,
    as_json: AsJson = False,
) -> None:
    """Run the whole pipeline on bundled photos."""
    with reporting(as_json, **nothing_done()) as totals:
        path = prepare_demo(folder)
        recipe = load_recipe(path)
        bring_up_to_date(prepare_run(recipe), totals)
        if not as_json:
            show_status(store_status(recipe.store))
            steps = _next_steps(path, folder / Path(recipe.store).name)
            say(stdout, Lines(*steps.split("\n")))


app.command("run")(run)
app.command("plan")(plan)
app.command()(ui)
app.command()(status)
app.command()(preview)
app.command()(verify)
app.command()(gc)
app.command()(export)
app.command("import")(import_cache)


def _next_steps(recipe: Path, store: Path) -> str:
    # After `make demo` the environment is not active, and the commands are not on the PATH.
    tools = "" if shutil.which("latent-assets") else f"{shlex.quote(os.path.dirname(sys.argv[0]))}/"
    named = shlex.quote(str(recipe))
    return f"""
Try next:
  Run it again, which encodes nothing:
    {tools}latent-assets run {named}
  See the assets in Dagster's UI:
    {tools}latent-assets ui {named}
  See inputs beside their reconstructions:
    {tools}latent-assets preview {shlex.quote(str(store))} --out preview.png
  Read a training sample, in Python:
    from latent_assets import LatentDataset; LatentDataset({str(store)!r})[0]
  Cache your own images with the SD VAE:
    {tools}latent-assets run --source /data/imagenet/train --store imagenet.zarr"""
