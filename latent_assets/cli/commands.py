"""This module lists the commands, in the order in which `--help` shows them."""

import typer

from latent_assets.cli.recipe_commands import demo, import_cache, run_or_plan, ui
from latent_assets.cli.store_commands import export, gc, preview, status, verify

_RUN = "Bring a store up to date."
_PLAN = "Show what a run would encode and why, and whether it fits on the disk."
_OPTIONS = "Options override the recipe, or stand in for it."

app = typer.Typer(
    help="Cache VAE moments and encoder features of a dataset in a Zarr store.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(demo)
app.command("run", help=f"{_RUN} {_OPTIONS}")(run_or_plan)
app.command("plan", help=f"{_PLAN} {_OPTIONS}")(run_or_plan)
app.command()(ui)
app.command()(status)
app.command()(preview)
app.command()(verify)
app.command()(gc)
app.command()(export)
app.command("import")(import_cache)
