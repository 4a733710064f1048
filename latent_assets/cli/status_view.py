"""A store's status, laid out for people."""

from itertools import islice
from typing import Any

from rich.filesize import decimal
from rich.table import Table

from latent_assets.cli.terminal import say, stdout
from latent_assets.errors import abridge, printable

_MAX_CHANNELS_LISTED = 16
_MAX_REJECTS_LISTED = 10


def show_status(status: dict[str, Any]) -> None:
    shards = status["shards"]
    say(stdout, status["store"], "bold")
    if status["snapshot"] is None:
        say(
            stdout,
            f"Nothing is published; {shards['read']:,} of {shards['planned']:,} shards are read.",
        )
        return
    say(
        stdout,
        f"Snapshot {status['snapshot']}: {shards['published']:,} of {shards['planned']:,} shards, "
        f"{status['samples']:,} samples, {status['labelled']:,} labelled, "
        f"{status['rejected']:,} rejected",
    )
    if not status["complete"]:
        say(stdout, "A run has planned newer shards, and has not published them yet.")
    if classes := status["classes"]:
        say(stdout, f"Classes: {abridge(classes)}")
    _show_table(["column", "shape", "type", "size", "model"], _column_rows(status["columns"]))
    _show_table(["statistics", "channel", "mean", "std"], _statistics_rows(status["statistics"]))
    if rejects := status["rejects"]:
        listed = islice(rejects.items(), _MAX_REJECTS_LISTED)
        _show_table(["rejected", "reason"], [list(row) for row in listed])
        if len(rejects) > _MAX_REJECTS_LISTED:
            say(stdout, f"`latent-assets status --json` lists all {len(rejects):,}.")


def _column_rows(columns: dict[str, Any]) -> list[list[str]]:
    rows = []
    for name, column in columns.items():
        shapes = abridge(("x".join(str(n or "T") for n in shape) for shape in column["shapes"]), 3)
        conventions = column["conventions"]
        model = conventions["model"] + (" (demo model)" if conventions.get("demo_model") else "")
        model += f" (as declared; imported from {f})" if (f := conventions.get("imported")) else ""
        rows.append([name, shapes, column["dtype"], decimal(column["bytes"]), model])
    return rows


def _statistics_rows(statistics: dict[str, Any]) -> list[list[str]]:
    rows = []
    for name, stats in statistics.items():
        means, stds = stats["mean"], stats["std"]
        if len(means) > _MAX_CHANNELS_LISTED:
            rows.append([name, f"all {len(means)}", _span(means), _span(stds)])
            continue
        for channel, (mean, std) in enumerate(zip(means, stds, strict=True)):
            rows.append(["" if channel else name, str(channel), f"{mean: .4f}", f"{std: .4f}"])
    return rows


def _span(values: list[float]) -> str:
    return f"{min(values): .4f} to {max(values):.4f}"


def _show_table(headings: list[str], rows: list[list[str]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold", no_wrap=heading == "column")
    for row in rows:
        table.add_row(*map(printable, row))
    stdout.print()
    stdout.print(table)
