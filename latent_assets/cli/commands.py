"""This module defines the commands. Each calls a function of the library and prints its report.

`run` and `plan` also take the options of the scripts that they replace, and turn them into keys of
the recipe.
"""

import os
import shlex
from pathlib import Path
from typing import Annotated, Any, cast, get_args

import typer
from typer import Argument, Option
from typer.core import TyperCommand, TyperOption

import latent_assets as la
from latent_assets.api.host import say, stderr
from latent_assets.api.recipe_functions import empty_run_report
from latent_assets.cli import views
from latent_assets.cli.terminal import FAILED, reporting, sigterm_as_interrupt
from latent_assets.demo import DEFAULT_FOLDER, prepare_demo
from latent_assets.errors import DamagedStoreError, RecipeError, suggest
from latent_assets.formats import FORMATS
from latent_assets.recipe import PRESETS, CacheFormat, Precision, load_recipe
from latent_assets.store import Ledger

_ATTENTION_NAMES = {"original": "full", "natten": "neighborhood", "null": "none"}
_OLLIN_VAE = "madebyollin/sdxl-vae-fp16-fix"
_OVERRIDING = "Options override the recipe, or stand in for it."
_PLAN = "Show what a run would encode and why, and whether it fits on the disk."

AsJson = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
StorePath = Annotated[str, Argument(metavar="STORE", help="The store's folder or s3:// URL.")]
MovedSource = Annotated[list[str] | None, Option(help="Where the source is, if it has moved.")]
Split = Annotated[
    str | None, Option("--split", "--data-split", help="The split's name or subfolder.")
]
VaePath = Annotated[
    str | None, Option(help="A hub name, a folder, a checkpoint file, builtin:tiny or none.")
]
NumWorkers = Annotated[int | None, Option(help="The number of decoding processes.")]

app = typer.Typer(
    help="Cache VAE moments and encoder features of a dataset in a Zarr store.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
def demo(
    folder: Annotated[Path, Argument(metavar="[DIR]", help="The demo's folder.")] = DEFAULT_FOLDER,
    as_json: AsJson = False,
) -> None:
    """Run the whole pipeline on bundled photos."""
    with reporting(as_json, **empty_run_report().as_dict()) as result:
        path = prepare_demo(folder)
        recipe = load_recipe(path)
        _show_run(la.run(recipe), result)
        if not as_json:
            views.show_status(la.status(recipe.store))
            views.show_next_steps(path, folder / Path(recipe.store).name)


class _RunOrPlan(TyperCommand):
    """`run` and `plan` share a function, so each command's help hides the other's option."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        for option in self.params:
            if option.name == ("time" if self.name == "run" else "part"):
                cast(TyperOption, option).hidden = True
        super().format_help(ctx, formatter)


@app.command("plan", cls=_RunOrPlan, help=f"{_PLAN} {_OVERRIDING}")
@app.command("run", cls=_RunOrPlan, help=f"Bring a store up to date. {_OVERRIDING}")
def run_or_plan(
    context: typer.Context,
    recipe: Annotated[Path | None, Argument(metavar="[RECIPE]", help="A YAML recipe.")] = None,
    preset: Annotated[str | None, Option(help=f"One of: {', '.join(PRESETS)}.")] = None,
    source: Annotated[
        list[str] | None,
        Option("--source", "--data-path", help="A folder, archive or pattern. It can be repeated."),
    ] = None,
    split: Split = None,
    exclude: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", help="Keys to leave out, as in gitignore. It can be repeated."),
    ] = None,
    store: Annotated[str | None, Option(help="The store to create or update.")] = None,
    limit: Annotated[
        int | None, Option("--limit", "--max-images", help="Make a trial on the first N samples.")
    ] = None,
    resolution: Annotated[
        int | None, Option("--resolution", "--side-length", help="The side of the crop, in pixels.")
    ] = None,
    vae_path: VaePath = None,
    use_ollin_vae: Annotated[
        bool, Option("--use-ollin-vae", help=f"Use {_OLLIN_VAE}, in float16.")
    ] = False,
    vae_attn_impl: Annotated[
        str | None, Option(help="One of: original (full), natten (neighborhood), null (none).")
    ] = None,
    enc_type: Annotated[
        str | None, Option(help="Encoders joined by commas, each NAME or NAME=WEIGHTS; or none.")
    ] = None,
    precision: Annotated[
        str | None, Option(help=f"One of: {', '.join(get_args(Precision))}.")
    ] = None,
    compile: Annotated[bool | None, Option(help="Always or never use torch.compile.")] = None,
    batch_size: Annotated[int | None, Option(help="The number of samples in a batch.")] = None,
    num_workers: NumWorkers = None,
    devices: Annotated[
        str | None, Option(help="Devices such as 0,1 or cpu,cpu. The default is all visible GPUs.")
    ] = None,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Encode on this Ray cluster.")
    ] = None,
    part: Annotated[
        str | None,
        Option(metavar="I/N", help="Do share I of N, from 0. The last to end publishes."),
    ] = None,
    rehash: Annotated[
        bool, Option("--rehash", help="Hash every file, whatever its size and time stamp.")
    ] = False,
    time: Annotated[
        bool, Option("--time", help="Time a few real batches, and give the duration.")
    ] = False,
    check_room: Annotated[
        bool | None, Option(help="Refuse a run that would not fit on the disk.")
    ] = None,
    strict: Annotated[
        bool | None, Option(help="Make a warning about the layout or about lost samples an error.")
    ] = None,
    accept: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A warning about the source to drop. It can be repeated."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    is_run = context.info_name == "run"
    with reporting(as_json, **(empty_run_report().as_dict() if is_run else {})) as result:
        if recipe is None and not (source and store):
            raise RecipeError("give a recipe file, or both --source and --store.")
        if is_run and time:
            raise RecipeError("--time belongs to `plan`. A run always says where its time went.")
        if use_ollin_vae:
            vae_path, precision = vae_path or _OLLIN_VAE, precision or "float16"
        attention = vae_attn_impl and _attention(vae_attn_impl)
        # An option that has the name of a recipe's key sets that key.
        options = {key: context.params.get(key) for key in la.Recipe.model_fields} | {
            "source": source,
            "exclude": exclude or None,
            "accept": accept or None,
            "precision": precision or None,
            "image": _given(size=resolution) or None,
            "vae": _vae(vae_path, attention),
            "features": None if enc_type is None else _features(enc_type),
        }
        keywords = _given(**options, rehash=rehash, part=part)
        if is_run:
            _show_run(la.run(recipe, **keywords), result)
            return
        plan = la.plan(recipe, time=time, **keywords)
        result |= plan.as_dict()
        if not as_json:
            views.show_plan(plan)


@app.command()
def ui(
    recipes: Annotated[
        list[Path] | None,
        Argument(metavar="[RECIPE]...", help="The default is LATENT_ASSETS_RECIPE, or the demo."),
    ] = None,
    port: Annotated[int, Option(min=1, max=2**16 - 1, help="The port on 127.0.0.1.")] = 3000,
) -> None:
    """Start Dagster's UI, and the daemon that runs backfills and schedules."""
    from latent_assets.defs import recipe_files, serve_ui  # Dagster is slow to import.

    with reporting():
        serve_ui(recipes or recipe_files(), port)


@app.command()
def status(
    store: StorePath,
    rejects: Annotated[
        bool, Option("--rejects", help="List only the rejects, all of them, one a line.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show a store's coverage, columns, rejects and statistics."""
    with reporting(as_json) as result:
        report = la.status(store)
        if as_json:
            result |= report.as_dict()
        elif rejects:
            views.list_rejects(report)
        else:
            views.show_status(report)


@app.command()
def preview(
    store: StorePath,
    out: Annotated[str, Option(metavar="PNG", help="The picture to write.")],
    samples: Annotated[int, Option(help="The number of samples to show, up to 64.")] = 6,
    source: MovedSource = None,
    view: Annotated[str | None, Option(help="The only view to draw. The default is all.")] = None,
    as_json: AsJson = False,
) -> None:
    """Draw inputs beside their reconstructions and feature maps, and the channels' statistics."""
    with reporting(as_json) as result:
        report = la.preview(store, out, samples=samples, source=source, view=view)
        result |= report.as_dict()
        if not as_json:
            views.show_preview(report)
        psnr = f" The median PSNR is {report.median_psnr:.1f} dB." if report.median_psnr else ""
        say(stderr, f"Wrote {report.path}.{psnr}")


@app.command()
def verify(
    store: StorePath,
    repair: Annotated[bool, Option("--repair", help="Mark the damage for the next run.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check every stored byte."""
    with reporting(as_json) as result:
        try:
            report = la.verify(store, repair=repair)
        except DamagedStoreError as error:
            if error.report is None:
                raise
            report = error.report
        result |= report.as_dict()
        if report.ok:
            caveat = "" if Ledger(store).published_version() else ", but nothing is published"
            say(stderr, f"The store is whole{caveat}.")
            return
        for message in report.damage:
            say(stderr, message, "red")
        if not repair:
            say(stderr, "To mend it, add --repair, and then run the recipe.")
        raise typer.Exit(FAILED)


@app.command()
def gc(
    store: StorePath,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would be removed.")] = False,
    keep: Annotated[
        int, Option(help="The snapshots to keep. A trainer may be reading an older one.")
    ] = 2,
    unpublished: Annotated[
        bool, Option("--unpublished", help="Also remove the work of unfinished runs.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Remove superseded results and what crashes left behind. A run may be at work meanwhile."""
    with reporting(as_json) as result:
        report = la.gc(store, keep=keep, unpublished=unpublished, dry_run=dry_run)
        result |= report.as_dict()
        views.show_gc(report)


@app.command()
def export(
    store: StorePath,
    format: Annotated[str, Option(help=f"One of: {', '.join(FORMATS)}.")],
    out: Annotated[str, Option("--out", "--output-dir", "--out-root", help="The output folder.")],
    seed: Annotated[int, Option(help="The seed of the noise and the order.")] = 0,
    default_label: Annotated[
        int | None, Option(help="The label of samples that have none.")
    ] = None,
    source: MovedSource = None,
    split: Split = None,
    view: Annotated[str | None, Option(help="The view to export, in the place of `image`.")] = None,
    as_json: AsJson = False,
) -> None:
    """Write a store in the format of another tool's trainer."""
    with reporting(as_json) as result, sigterm_as_interrupt():
        report = la.export(
            store,
            format,
            out,
            seed=seed,
            default_label=default_label,
            source=source,
            split=split,
            view=view,
        )
        result |= report.as_dict()
        say(stderr, f"Wrote {report.samples:,} samples to {report.path}.")
        if report.flags:
            say(stderr, "Give the trainer these flags:")
            # An escape in the place of a character would give the trainer another path.
            typer.echo(os.fsencode(shlex.join(report.flags)))


@app.command("import")
def import_cache(
    cache: Annotated[str, Argument(metavar="DIR", help="The cache's folder or zip file.")],
    format: Annotated[str, Option(help=f"One of: {', '.join(get_args(CacheFormat))}.")],
    store: Annotated[str, Option(help="The store to create or update.")],
    preset: Annotated[str | None, Option(help="The preset of the script that made it.")] = None,
    vae_path: VaePath = None,
    split: Split = None,
    num_workers: NumWorkers = None,
    as_json: AsJson = False,
) -> None:
    """Turn another tool's cache of moments into a store, without encoding."""
    with reporting(as_json, **empty_run_report().as_dict()) as result:
        vae = _vae(vae_path, attention=None)
        settings = _given(preset=preset, vae=vae, split=split, num_workers=num_workers)
        _show_run(la.import_cache(cache, format, store, **settings), result)


def _show_run(report: la.RunReport, result: dict[str, Any]) -> None:
    result |= report.as_dict()
    say(stderr, report.summary)


def _given(**settings: Any) -> dict[str, Any]:
    """Return the settings that an option has set."""
    return {key: value for key, value in settings.items() if value is not None}


def _vae(path: str | None, attention: str | None) -> str | dict[str, Any] | None:
    """Turn `--vae-path` and `--vae-attn-impl` into the recipe's `vae`, if either is given."""
    if path and path.lower() == "none" and not os.path.exists(path):
        if attention:
            raise RecipeError("--vae-attn-impl needs a VAE, but --vae-path is none.")
        return "none"
    return _given(model=path and _model_path(path), attention=attention) or None


def _model_path(model: str) -> str:
    """Resolve a path against the working directory, not the recipe's. A hub name is unchanged."""
    is_path = os.path.exists(model) or model.startswith(".")
    return str(Path(model).absolute()) if is_path else model


def _attention(name: str) -> str:
    known = _ATTENTION_NAMES | {ours: ours for ours in _ATTENTION_NAMES.values()}
    if name not in known:
        raise RecipeError(f"--vae-attn-impl is {name!r}. {suggest(name, known)}")
    return known[name]


def _features(listed: str) -> list[dict[str, Any]]:
    """Turn the value of `--enc-type` into the recipe's `features`."""
    if listed.strip().lower() in ("", "none"):
        return []
    entries = (entry.strip().partition("=") for entry in listed.split(","))
    return [{"name": name, "weights": _model_path(weights) or None} for name, _, weights in entries]
