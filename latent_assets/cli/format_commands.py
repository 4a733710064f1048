"""`export` and `import`."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, get_args

import typer

from latent_assets.cli.options import (
    AsJson,
    NumWorkers,
    Split,
    StorePath,
    VaePath,
    from_here,
    given,
    local_path,
    model_from_here,
)
from latent_assets.cli.progress import ProgressBar
from latent_assets.cli.running import bring_up_to_date, nothing_done
from latent_assets.cli.terminal import reporting, say, stderr
from latent_assets.errors import ExportError
from latent_assets.formats import FORMATS, ExportOptions, export_store, open_import
from latent_assets.recipe import CacheFormat
from latent_assets.remote import as_path_or_url
from latent_assets.store import open_store


def export(
    store: StorePath,
    format_name: Annotated[str, typer.Option("--format", help=f"One of: {', '.join(FORMATS)}.")],
    out: Annotated[
        str, typer.Option("--out", "--output-dir", "--out-root", help="The output folder.")
    ],
    seed: Annotated[int, typer.Option(min=0, help="Decides the noise and the order.")] = 0,
    default_label: Annotated[
        int | None, typer.Option(min=0, max=2**62, help="The label of samples that have none.")
    ] = None,
    source: Annotated[
        list[str] | None, typer.Option(help="For repa: where the source is, if it has moved.")
    ] = None,
    split: Annotated[
        str | None, typer.Option("--split", "--data-split", help="Names the split's folder.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a store in the format of another tool's trainer."""
    with reporting(as_json) as result:
        moved = source and [str(as_path_or_url(location)) for location in source]
        options = ExportOptions(seed, default_label, moved, split)
        opened = open_store(store)
        with _cleaning_up_when_stopped(), ProgressBar() as bar:
            report = export_store(
                opened,
                format_name,
                local_path(out, "--out"),
                options,
                lambda _, total: bar.advance_toward(1, total),
            )
        result |= report._asdict() | {"path": str(report.path)}
        say(stderr, f"Wrote {report.samples:,} samples to {report.path}.")


@contextmanager
def _cleaning_up_when_stopped() -> Iterator[None]:
    """A scheduler's SIGTERM must remove the unfinished files, as Ctrl-C does."""

    def stop(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second one would end the removal
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    except KeyboardInterrupt:
        raise ExportError("interrupted, so nothing was exported.") from None
    finally:
        signal.signal(signal.SIGTERM, previous)


def import_cache(
    cache: Annotated[str, typer.Argument(metavar="DIR", help="The cache: a folder or a zip.")],
    format_name: Annotated[
        str, typer.Option("--format", help=f"One of: {', '.join(get_args(CacheFormat))}.")
    ],
    store: Annotated[str, typer.Option(help="The store to create or update.")],
    preset: Annotated[
        str | None, typer.Option(help="The preset of the script that made it.")
    ] = None,
    vae_path: VaePath = None,
    split: Split = None,
    num_workers: NumWorkers = None,
    as_json: AsJson = False,
) -> None:
    """Turn another tool's cache of moments into a store, without encoding."""
    with reporting(as_json, **nothing_done()) as totals:
        declared = {
            "store": from_here(store),
            "preset": preset,
            "vae": {"model": vae_path and model_from_here(vae_path)},
            "split": split,
            "num_workers": num_workers,
        }
        prepared = open_import(local_path(cache, "DIR"), format_name, given(declared))
        bring_up_to_date(prepared, totals)
