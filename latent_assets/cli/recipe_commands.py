"""`run` and `plan`, with the options of the scripts that they replace."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args

import typer

from latent_assets.cli.forecast_view import show_forecast
from latent_assets.cli.options import (
    AsJson,
    NumWorkers,
    Split,
    VaePath,
    from_here,
    given,
    model_from_here,
)
from latent_assets.cli.progress import SourceProgress
from latent_assets.cli.running import bring_up_to_date, nothing_done
from latent_assets.cli.terminal import reporting
from latent_assets.errors import RecipeError, suggest
from latent_assets.pipeline import Part, forecast, prepare_dry_run, prepare_run
from latent_assets.recipe import PRESETS, Precision, Recipe, load_recipe

_ATTENTION_NAMES = {"original": "full", "natten": "neighborhood", "null": "none"}
_OLLIN_VAE = "madebyollin/sdxl-vae-fp16-fix"


class _Call(NamedTuple):
    """The options that set no key of the recipe."""

    rehash: bool
    part: Part | None
    timed: bool
    as_json: bool


def _taking_a_recipe(
    act: Callable[[Recipe, _Call, dict[str, Any]], None],
    at_first: Callable[[], dict[str, Any]] = dict,
    can_time: bool = False,
) -> Callable[..., None]:
    """A command whose options make a recipe. `act` fills in the result for `--json`."""

    def command(
        recipe: Annotated[
            Path | None, typer.Argument(metavar="[RECIPE]", help="A YAML recipe.")
        ] = None,
        preset: Annotated[str | None, typer.Option(help=f"One of: {', '.join(PRESETS)}.")] = None,
        source: Annotated[
            list[str] | None,
            typer.Option(
                "--source", "--data-path", help="A folder, archive or pattern. Repeatable."
            ),
        ] = None,
        split: Split = None,
        store: Annotated[str | None, typer.Option(help="The store to create or update.")] = None,
        limit: Annotated[
            int | None,
            typer.Option("--limit", "--max-images", help="Make a trial on the first N samples."),
        ] = None,
        resolution: Annotated[
            int | None, typer.Option("--resolution", "--side-length", help="The crop's side.")
        ] = None,
        vae_path: VaePath = None,
        use_ollin_vae: Annotated[
            bool, typer.Option("--use-ollin-vae", help=f"Use {_OLLIN_VAE}, in float16.")
        ] = False,
        vae_attn_impl: Annotated[
            str | None, typer.Option(help="original (full), natten (neighborhood) or null (none).")
        ] = None,
        enc_type: Annotated[
            str | None,
            typer.Option(help="Encoders, comma-joined, each NAME or NAME=WEIGHTS; or none."),
        ] = None,
        precision: Annotated[
            str | None, typer.Option(help=f"One of: {', '.join(get_args(Precision))}.")
        ] = None,
        compiled: Annotated[
            bool | None,
            typer.Option("--compile/--no-compile", help="Always or never use torch.compile."),
        ] = None,
        batch_size: Annotated[int | None, typer.Option(help="Samples in a batch.")] = None,
        num_workers: NumWorkers = None,
        devices: Annotated[
            str | None, typer.Option(help="Such as 0,1 or cpu,cpu. By default all visible GPUs.")
        ] = None,
        ray: Annotated[
            str | None, typer.Option(metavar="ADDRESS", help="Encode on this Ray cluster.")
        ] = None,
        part: Annotated[
            str | None,
            typer.Option(metavar="I/N", help="Do share I of N, from 0. The last to end publishes."),
        ] = None,
        rehash: Annotated[
            bool,
            typer.Option("--rehash", help="Hash every file, whatever its size and time stamp."),
        ] = False,
        timed: Annotated[
            bool,
            typer.Option(
                "--time",
                help="Time a few real batches, and give the duration.",
                hidden=not can_time,
            ),
        ] = False,
        check_room: Annotated[
            bool | None, typer.Option(help="Refuse a run that would not fit on the disk.")
        ] = None,
        strict: Annotated[
            bool | None,
            typer.Option(help="Make a warning about the layout or about lost samples an error."),
        ] = None,
        as_json: AsJson = False,
    ) -> None:
        with reporting(as_json, **at_first()) as result:
            if recipe is None and not (source and store):
                raise RecipeError("give a recipe file, or both --source and --store.")
            model = _OLLIN_VAE if use_ollin_vae else None
            overrides = {
                "preset": preset,
                "source": source and [from_here(location) for location in source],
                "split": split,
                "store": store and from_here(store),
                "limit": limit,
                "image": {"size": resolution},
                "vae": {
                    "model": model if vae_path is None else model_from_here(vae_path),
                    "attention": vae_attn_impl and _attention(vae_attn_impl),
                },
                "features": None if enc_type is None else _features(enc_type),
                "precision": precision or ("float16" if use_ollin_vae else None),
                "compile": compiled,
                "batch_size": batch_size,
                "num_workers": num_workers,
                "check_room": check_room,
                "strict": strict,
            }
            call = _Call(rehash, None if part is None else Part.parse(part), timed, as_json)
            settings = given(overrides)
            # Either replaces the recipe's choice of both.
            if devices is not None or ray is not None:
                settings |= {"devices": devices, "ray": ray}
            act(load_recipe(recipe, settings), call, result)

    command.__doc__ = f"{act.__doc__} Options override the recipe, or stand in for it."
    return command


def _run(recipe: Recipe, call: _Call, result: dict[str, Any]) -> None:
    """Bring a store up to date."""
    if call.timed:
        raise RecipeError("--time belongs to `plan`. A run always says where its time went.")
    bring_up_to_date(prepare_run(recipe), result, call.rehash, call.part)


def _plan(recipe: Recipe, call: _Call, result: dict[str, Any]) -> None:
    """Show what a run would encode and why, and whether it fits on the disk."""
    if call.part:
        raise RecipeError("`plan` shows the work of all parts together. Leave --part out.")
    with SourceProgress() as progress:
        result |= forecast(prepare_dry_run(recipe), progress, rehash=call.rehash, timed=call.timed)
    if not call.as_json:
        show_forecast(result)


run = _taking_a_recipe(_run, nothing_done)
plan = _taking_a_recipe(_plan, can_time=True)


def _attention(name: str) -> str:
    known = _ATTENTION_NAMES | {ours: ours for ours in _ATTENTION_NAMES.values()}
    if name not in known:
        raise RecipeError(f"--vae-attn-impl is {name!r}. {suggest(name, known)}")
    return known[name]


def _features(listed: str) -> list[dict[str, Any]]:
    if listed.strip().lower() in ("", "none"):
        return []
    entries = (entry.strip().partition("=") for entry in listed.split(","))
    return [
        {"name": name, "weights": model_from_here(weights) if weights else None}
        for name, _, weights in entries
    ]
