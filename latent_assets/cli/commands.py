"""The commands and their options."""

import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from latent_assets.cli.progress import RunProgress
from latent_assets.cli.status_view import show_status
from latent_assets.cli.terminal import FAILED, reporting, say, stderr, stdout
from latent_assets.demo import DEFAULT_FOLDER, prepare_demo
from latent_assets.errors import RecipeError, RunError
from latent_assets.pipeline import STAGES, open_job, store_status, verify_store
from latent_assets.recipe import Recipe, load_recipe

app = typer.Typer(
    help="Cache VAE moments and encoder features of a dataset in a Zarr store.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
StorePath = Annotated[Path, typer.Argument(metavar="STORE", help="The store's folder.")]


def main() -> None:
    app()


@app.command()
def demo(
    folder: Annotated[
        Path, typer.Argument(metavar="[DIR]", help="Where to put it.")
    ] = DEFAULT_FOLDER,
    as_json: AsJson = False,
) -> None:
    """Run the whole pipeline on bundled photos."""
    with reporting(as_json, **_nothing_done()) as totals:
        path = prepare_demo(folder)
        recipe = load_recipe(path)
        _bring_up_to_date(recipe, totals)
        if not as_json:
            show_status(store_status(Path(recipe.store)))
            say(stdout, _next_steps(path, folder / Path(recipe.store).name))


@app.command()
def run(
    recipe: Annotated[
        Path | None, typer.Argument(metavar="[RECIPE]", help="A YAML recipe.")
    ] = None,
    source: Annotated[
        list[str] | None, typer.Option(help="A folder, an archive or a pattern. Repeatable.")
    ] = None,
    store: Annotated[str | None, typer.Option(help="The store to create or update.")] = None,
    vae_path: Annotated[
        str | None, typer.Option(help="A hub name, a folder or builtin:tiny.")
    ] = None,
    enc_type: Annotated[str | None, typer.Option(help="Feature encoders, comma-joined.")] = None,
    batch_size: Annotated[int | None, typer.Option(help="Images in a batch.")] = None,
    num_workers: Annotated[int | None, typer.Option(help="Decoding processes.")] = None,
    as_json: AsJson = False,
) -> None:
    """Bring a store up to date. Options override the recipe, or stand in for it."""
    with reporting(as_json, **_nothing_done()) as totals:
        if recipe is None and not (source and store):
            raise RecipeError("give a recipe file, or both --source and --store.")
        overrides = {
            "source": source and [_from_here(location) for location in source],
            "store": store and _from_here(store),
            "vae": vae_path
            and {"model": _from_here(vae_path) if os.path.exists(vae_path) else vae_path},
            "features": enc_type and [name.strip() for name in enc_type.split(",")],
            "batch_size": batch_size,
            "num_workers": num_workers,
        }
        given = {key: value for key, value in overrides.items() if value is not None}
        _bring_up_to_date(load_recipe(recipe, given), totals)


@app.command()
def status(store: StorePath, as_json: AsJson = False) -> None:
    """Show a store's coverage, columns, rejects and statistics."""
    with reporting(as_json) as result:
        result |= store_status(store.expanduser())
        if not as_json:
            show_status(result)


@app.command()
def verify(
    store: StorePath,
    repair: Annotated[bool, typer.Option("--repair", help="Mark damage for the next run.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check every byte of the published snapshot."""
    with reporting(as_json) as result:
        damage = result["damage"] = verify_store(store.expanduser(), repair=repair)
        for message in damage:
            say(stderr, message, "red")
        if damage and repair:
            say(stderr, "The damage is marked. Run the recipe to mend it.")
        if damage:
            raise typer.Exit(FAILED)
        say(stderr, "The published snapshot is whole.")


def _nothing_done() -> dict[str, Any]:
    encoded = dict.fromkeys(STAGES, 0)
    return {"samples": 0, "rejected": 0, "complete": False, "snapshot": None, "encoded": encoded}


def _bring_up_to_date(recipe: Recipe, totals: dict[str, Any]) -> None:
    job = open_job(recipe)
    from latent_assets.defs import materialize_all  # Dagster takes a second or two to import

    with RunProgress(totals) as progress:
        materialize_all(job, progress)
    if progress.coverage and not progress.coverage.complete:
        raise RunError(f"{progress.coverage.describe()} The source changed meanwhile; run again.")
    encoded = ", ".join(
        f"{count:,} for {stage}" for stage, count in totals["encoded"].items() if count
    )
    say(
        stderr,
        f"{recipe.store} is up to date: {totals['samples']:,} samples, "
        f"{totals['rejected']:,} rejected. Encoded {encoded or 'nothing'}.",
    )


def _from_here(location: str) -> str:
    """A path typed on the command line starts at the working directory, not at the recipe."""
    is_relative = location and "://" not in location and not location.startswith(("~", "${"))
    return os.path.join(os.getcwd(), location) if is_relative else location


def _next_steps(recipe: Path, store: Path) -> str:
    # After `make demo` the environment is not active, and the commands are not on the PATH.
    tools = "" if shutil.which("latent-assets") else f"{shlex.quote(os.path.dirname(sys.argv[0]))}/"
    named = shlex.quote(str(recipe))
    return f"""
Try next:
  Run it again, which encodes nothing:
    {tools}latent-assets run {named}
  See the assets in Dagster's UI:
    LATENT_ASSETS_RECIPE={named} DAGSTER_DISABLE_TELEMETRY=1 \\
      {tools}dagster dev -m latent_assets.defs.ui
  Read a training sample, in Python:
    from latent_assets import LatentDataset; LatentDataset({str(store)!r})[0]
  Cache your own images with the SD VAE:
    {tools}latent-assets run --source /data/imagenet/train --store imagenet.zarr"""
