"""The commands `status`, `preview`, `verify`, `gc` and `export` work on a store."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer
from typer import Argument, Option

from latent_assets import api
from latent_assets.api.host import say, stderr
from latent_assets.api.store_functions import MAX_LABEL, MAX_PREVIEW_SAMPLES
from latent_assets.cli.terminal import FAILED, AsJson, reporting
from latent_assets.cli.views import list_rejects, show_gc, show_status
from latent_assets.errors import DamagedStoreError, ExportError
from latent_assets.formats import FORMATS
from latent_assets.store import Ledger

StorePath = Annotated[str, Argument(metavar="STORE", help="The store's folder or s3:// URL.")]
MovedSource = Annotated[list[str] | None, Option(help="Where the source is, if it has moved.")]


def status(
    store: StorePath,
    rejects: Annotated[
        bool, Option("--rejects", help="List only the rejects, all of them, one a line.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show a store's coverage, columns, rejects and statistics."""
    with reporting(as_json) as result:
        report = api.status(store)
        if as_json:
            result |= report.as_dict()
        elif rejects:
            list_rejects(report)
        else:
            show_status(report)


def preview(
    store: StorePath,
    out: Annotated[str, Option(metavar="PNG", help="The picture to write.")],
    samples: Annotated[
        int, Option(min=1, max=MAX_PREVIEW_SAMPLES, help="The number of samples to show.")
    ] = 6,
    source: MovedSource = None,
    as_json: AsJson = False,
) -> None:
    """Draw inputs beside their reconstructions and feature maps, and the channels' statistics."""
    with reporting(as_json) as result:
        report = api.preview(store, out, samples=samples, source=source)
        result |= report.as_dict()
        psnr = f" The median PSNR is {report.median_psnr:.1f} dB." if report.median_psnr else ""
        say(stderr, f"Wrote {report.path}.{psnr}")


def verify(
    store: StorePath,
    repair: Annotated[bool, Option("--repair", help="Mark the damage for the next run.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check every stored byte."""
    with reporting(as_json) as result:
        try:
            report = api.verify(store, repair=repair)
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


def gc(
    store: StorePath,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would be removed.")] = False,
    keep: Annotated[
        int, Option(min=1, help="The snapshots to keep. A trainer may be reading an older one.")
    ] = 2,
    unpublished: Annotated[
        bool, Option("--unpublished", help="Also remove the work of unfinished runs.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Remove superseded results and what crashes left behind. A run may be at work meanwhile."""
    with reporting(as_json) as result:
        report = api.gc(store, keep=keep, unpublished=unpublished, dry_run=dry_run)
        result |= report.as_dict()
        show_gc(report)


def export(
    store: StorePath,
    format: Annotated[str, Option(help=f"One of: {', '.join(FORMATS)}.")],
    out: Annotated[str, Option("--out", "--output-dir", "--out-root", help="The output folder.")],
    seed: Annotated[int, Option(min=0, help="The seed of the noise and the order.")] = 0,
    default_label: Annotated[
        int | None, Option(min=0, max=MAX_LABEL, help="The label of samples that have none.")
    ] = None,
    source: MovedSource = None,
    split: Annotated[
        str | None, Option("--split", "--data-split", help="The name of the split's folder.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a store in the format of another tool's trainer."""
    with reporting(as_json) as result, _sigterm_as_interrupt():
        report = api.export(
            store, format, out, seed=seed, default_label=default_label, source=source, split=split
        )
        result |= report.as_dict()
        say(stderr, f"Wrote {report.samples:,} samples to {report.path}.")


@contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    """Let a scheduler's SIGTERM remove an unfinished export, as Ctrl-C does."""

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second signal would stop the removal.
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    except KeyboardInterrupt:
        raise ExportError("interrupted, so nothing was exported.") from None
    finally:
        signal.signal(signal.SIGTERM, previous)
