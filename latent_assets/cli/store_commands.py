"""`status`, `verify` and `gc`, which need only a store."""

from dataclasses import asdict
from typing import Annotated

import typer
from rich.filesize import decimal

from latent_assets.cli.options import AsJson, StorePath
from latent_assets.cli.progress import ProgressBar
from latent_assets.cli.status_view import list_rejects, show_status
from latent_assets.cli.terminal import FAILED, reporting, say, stderr
from latent_assets.pipeline import store_status
from latent_assets.remote import as_path_or_url
from latent_assets.store import GcReport, Ledger, collect_garbage, verify_store


def status(
    store: StorePath,
    rejects: Annotated[
        bool, typer.Option("--rejects", help="List only the rejects, all of them, one a line.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show a store's coverage, columns, rejects and statistics."""
    with reporting(as_json) as result:
        result |= store_status(as_path_or_url(store))
        if not as_json:
            (list_rejects if rejects else show_status)(result)


def verify(
    store: StorePath,
    repair: Annotated[bool, typer.Option("--repair", help="Mark damage for the next run.")] = False,
    as_json: AsJson = False,
) -> None:
    """Check every stored byte."""
    with reporting(as_json) as result:
        with ProgressBar() as bar:
            damage = verify_store(store, repair=repair, progress=bar.advance_toward)
        result["damage"] = damage
        for message in damage:
            say(stderr, message, "red")
        if not damage:
            is_published = Ledger(store).published_version()
            say(
                stderr, f"The store is whole{'' if is_published else ', but nothing is published'}."
            )
            return
        say(
            stderr,
            "The damage is marked. Run the recipe to mend it."
            if repair
            else "To mend it, add --repair, and then run the recipe.",
        )
        raise typer.Exit(FAILED)


def gc(
    store: StorePath,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    keep: Annotated[
        int, typer.Option(min=1, help="Snapshots to keep. A trainer may be on an older one.")
    ] = 2,
    unpublished: Annotated[
        bool, typer.Option("--unpublished", help="Also remove the work of unfinished runs.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Remove superseded results and the debris of crashes. Safe beside a run."""
    with reporting(as_json) as result:
        ledger = Ledger(store)
        collection = collect_garbage(ledger, keep=keep, unpublished=unpublished, dry_run=dry_run)
        result |= asdict(collection) | {"dry_run": dry_run}
        _describe(collection, "Would remove" if dry_run else "Removed")


def _describe(collection: GcReport, verb: str) -> None:
    snapshots = ", ".join(map(str, sorted(collection.kept_snapshots))) or "none"
    say(
        stderr,
        f"{verb} {collection.removed_files:,} files, {decimal(collection.removed_bytes)}. "
        f"Snapshots kept: {snapshots}.",
    )
    if collection.unpublished_bytes:
        say(
            stderr,
            f"{decimal(collection.unpublished_bytes)} of finished work is not published yet, and "
            "is kept for the next run. --unpublished removes it.",
        )
    if collection.running_writers:
        say(stderr, "A run is at work on this store, so its columns are left as they are.")
