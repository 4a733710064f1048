"""The commands `run`, `plan`, `import`, `demo` and `ui` start from a recipe.

`run` and `plan` also take the options of the scripts that they replace, and turn them into keys of
the recipe.
"""

import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from typer import Argument, Option

from latent_assets import api
from latent_assets.api.host import say, stderr
from latent_assets.api.recipe_functions import empty_run_report
from latent_assets.cli.terminal import AsJson, reporting
from latent_assets.cli.views import show_plan, show_status, stdout
from latent_assets.demo import DEFAULT_FOLDER, prepare_demo
from latent_assets.errors import Lines, RecipeError, suggest
from latent_assets.recipe import PRESETS, CacheFormat, Precision, load_recipe

_ATTENTION_NAMES = {"original": "full", "natten": "neighborhood", "null": "none"}
_OLLIN_VAE = "madebyollin/sdxl-vae-fp16-fix"

Split = Annotated[str | None, Option("--split", "--data-split", help="A subfolder of the source.")]
VaePath = Annotated[
    str | None, Option(help="A hub name, a folder, a checkpoint file or builtin:tiny.")
]
NumWorkers = Annotated[int | None, Option(help="The number of decoding processes.")]


def run_or_plan(
    context: typer.Context,
    recipe: Annotated[Path | None, Argument(metavar="[RECIPE]", help="A YAML recipe.")] = None,
    preset: Annotated[str | None, Option(help=f"One of: {', '.join(PRESETS)}.")] = None,
    source: Annotated[
        list[str] | None,
        Option("--source", "--data-path", help="A folder, archive or pattern. It can be repeated."),
    ] = None,
    split: Split = None,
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
        Option(metavar="I/N", help="For run: do share I of N, from 0. The last to end publishes."),
    ] = None,
    rehash: Annotated[
        bool, Option("--rehash", help="Hash every file, whatever its size and time stamp.")
    ] = False,
    time: Annotated[
        bool, Option("--time", help="For plan: time a few real batches, and give the duration.")
    ] = False,
    check_room: Annotated[
        bool | None, Option(help="Refuse a run that would not fit on the disk.")
    ] = None,
    strict: Annotated[
        bool | None, Option(help="Make a warning about the layout or about lost samples an error.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    is_run = context.info_name == "run"
    with reporting(as_json, **(empty_run_report().as_dict() if is_run else {})) as result:
        if recipe is None and not (source and store):
            raise RecipeError("give a recipe file, or both --source and --store.")
        if is_run and time:
            raise RecipeError("--time belongs to `plan`. A run always says where its time went.")
        if not is_run and part is not None:
            raise RecipeError("`plan` shows the work of all parts together. Leave --part out.")
        model = vae_path and _model_path(vae_path)
        if use_ollin_vae:
            model, precision = model or _OLLIN_VAE, precision or "float16"
        overrides = _given(
            preset=preset,
            source=source,
            split=split,
            store=store,
            limit=limit,
            image=_given(size=resolution) or None,
            vae=_given(model=model, attention=vae_attn_impl and _attention(vae_attn_impl)) or None,
            features=None if enc_type is None else _features(enc_type),
            precision=precision or None,
            compile=compile,
            batch_size=batch_size,
            num_workers=num_workers,
            devices=devices,
            ray=ray,
            check_room=check_room,
            strict=strict,
        )
        if is_run:
            _show_run(api.run(recipe, rehash=rehash, part=part, **overrides), result)
            return
        plan = api.plan(recipe, rehash=rehash, time=time, **overrides)
        result |= plan.as_dict()
        if not as_json:
            show_plan(plan)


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
        vae = None if vae_path is None else {"model": _model_path(vae_path)}
        settings = _given(preset=preset, vae=vae, split=split, num_workers=num_workers)
        _show_run(api.import_cache(cache, format, store, **settings), result)


def demo(
    folder: Annotated[Path, Argument(metavar="[DIR]", help="The demo's folder.")] = DEFAULT_FOLDER,
    as_json: AsJson = False,
) -> None:
    """Run the whole pipeline on bundled photos."""
    with reporting(as_json, **empty_run_report().as_dict()) as result:
        path = prepare_demo(folder)
        recipe = load_recipe(path)
        _show_run(api.run(recipe), result)
        if not as_json:
            show_status(api.status(recipe.store))
            say(stdout, _next_steps(path, folder / Path(recipe.store).name))


def ui(
    recipes: Annotated[
        list[Path] | None,
        Argument(metavar="[RECIPE]...", help="The default is LATENT_ASSETS_RECIPE, or the demo."),
    ] = None,
    port: Annotated[int, Option(min=1, max=2**16 - 1, help="The port on 127.0.0.1.")] = 3000,
) -> None:
    """Start Dagster's UI, and the daemon that runs backfills and schedules."""
    from latent_assets.defs import (
        recipe_files,
        serve_ui,
    )  # Dagster takes a second or two to import.

    with reporting():
        serve_ui(recipes or recipe_files(), port)


def _show_run(report: api.RunReport, result: dict[str, Any]) -> None:
    result |= report.as_dict()
    say(stderr, report.summary)


def _given(**settings: Any) -> dict[str, Any]:
    """Return the settings that an option has set."""
    return {key: value for key, value in settings.items() if value is not None}


def _model_path(model: str) -> str:
    """Make a typed path start at the working directory, not the recipe's. A hub name stays."""
    is_path = os.path.exists(model) or model.startswith(".")
    return os.path.join(os.getcwd(), model) if is_path else model


def _attention(name: str) -> str:
    known = _ATTENTION_NAMES | {ours: ours for ours in _ATTENTION_NAMES.values()}
    if name not in known:
        raise RecipeError(f"--vae-attn-impl is {name!r}. {suggest(name, known)}")
    return known[name]


def _features(listed: str) -> list[dict[str, Any]]:
    if listed.strip().lower() in ("", "none"):
        return []
    entries = (entry.strip().partition("=") for entry in listed.split(","))
    return [{"name": name, "weights": _model_path(weights) or None} for name, _, weights in entries]


def _next_steps(recipe: Path, store: Path) -> Lines:
    command = "latent-assets"
    if not shutil.which(command):  # After `make demo`, the environment is not active.
        command = f"{shlex.quote(os.path.dirname(sys.argv[0]))}/{command}"
    text = f"""
Try next:
  Run it again, which encodes nothing:
    {command} run {shlex.quote(str(recipe))}
  See the assets in Dagster's UI:
    {command} ui {shlex.quote(str(recipe))}
  See inputs beside their reconstructions:
    {command} preview {shlex.quote(str(store))} --out preview.png
  Read a training sample, in Python:
    from latent_assets import LatentDataset; LatentDataset({str(store)!r})[0]
  Cache your own images with the SD VAE:
    {command} run --source /data/imagenet/train --store imagenet.zarr"""
    return Lines(*text.split("\n"))
