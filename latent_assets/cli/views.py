"""This module lays out what `plan`, `status`, `preview`, `gc` and `demo` print for people."""

import os
import shlex
import shutil
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from latent_assets.api.host import say, stderr
from latent_assets.api.reports import GcReport, PlanReport, PreviewReport, StatusReport
from latent_assets.errors import Lines, abridge, counted, printable
from latent_assets.pipeline.row_counts import clip_rows, describe_samples
from latent_assets.pipeline.status import describe_model, describe_shapes
from latent_assets.previews import histogram
from latent_assets.store import file_of

stdout = Console(markup=False, emoji=False, highlight=False)

_MAX_CHANNELS_LISTED = 16
_MAX_REJECTS_LISTED, _MAX_FILES_WITHOUT_CLIPS_LISTED = 10, 50


def show_plan(plan: PlanReport) -> None:
    say(stdout, plan.store, "bold")
    for topic, text in plan.source.items():
        say(stdout, f"{topic}: {text}.")
    if plan.limit:
        inputs = "files" if plan.clips else "samples"
        say(stdout, f"This is a trial on the first {plan.limit:,} {inputs}.")
    if plan.withheld:
        say(stdout, plan.withheld, "yellow")
    if plan.changes:
        say(stdout, f"In the source: {', '.join(plan.changes)}.")
    for loss in plan.losses:
        say(stdout, loss, "yellow")
    if plan.shards_to_write:
        _show_work(plan)
        if plan.timing:
            _show_duration(plan.seconds or 0, plan.timing)
    elif not plan.failures:
        text = "Nothing to encode."
        reasons = dict.fromkeys(why for column in plan.columns.values() for why in column["why"])
        if reasons and not plan.withheld:
            text += f" A run would publish what the store has ({'; '.join(reasons)})."
        say(stdout, text)
    _show_row_counts(plan, "about " if plan.buckets_are_estimate else "")
    _show_buckets(plan, is_estimate=plan.buckets_are_estimate)
    _show_files_without_clips(plan)
    for failure in plan.failures:
        say(stdout, failure, "red")


def _show_work(plan: PlanReport) -> None:
    rows = []
    for name, column in plan.columns.items():
        counts = f"{column['encoded']:,}", f"{column['carried_over']:,}", decimal(column["bytes"])
        rows.append([name, *counts, "; ".join(column["why"]) or "up to date"])
    _show_table(["column", "encode", "carry over", "write", "why"], rows)
    size = f"about {decimal(plan.bytes)}" if plan.is_estimate else decimal(plan.bytes)
    free = plan.free_bytes
    room = "does not say how much is free" if free is None else f"has {decimal(free)} free"
    if not plan.fits:
        room += ", which is too little"
    shards = f"{plan.shards_to_write:,} of {plan.shards:,} shards"
    stdout.print()
    text = f"A run would write {size}, to {shards}. The disk {room}."
    say(stdout, text, "" if plan.fits else "red")


def _show_files_without_clips(plan: PlanReport) -> None:
    listed = list(islice(plan.without_clips.items(), _MAX_FILES_WITHOUT_CLIPS_LISTED))
    _show_table(["gives no clip", "reason"], listed)
    if len(plan.without_clips) > len(listed):
        say(stdout, f"`--json` lists all {len(plan.without_clips):,}, under `without_clips`.")
    if plan.files_probed is not None:
        say(
            stdout,
            f"The counts are extrapolated from {plan.files_probed:,} of the new files. Some of the "
            "others may give no clip either.",
        )


def _show_row_counts(report: PlanReport | StatusReport, about: str = "") -> None:
    lines = []
    if report.clips:
        clips = describe_samples(report.clips, vars(report))
        lines.append(f"Video: {about}{clips}, with {counted(report.frames, 'frame')} in all")
    if report.further_captions:
        lines.append(f"Captions besides each sample's first: {about}{report.further_captions:,}")
    if report.samples_per_epoch:
        lines.append(f"Samples in an epoch, with repeats: {about}{report.samples_per_epoch:,}")
    for line in lines:
        say(stdout, line)


def _show_duration(seconds: float, timing: dict[str, Any]) -> None:
    text = (
        f"It would take about {_duration(seconds)}, of which {_duration(timing['start_up'])} go to "
        "start-up and the first batch."
    )
    if timing["samples_timed"]:
        place = f" on {timing['device']}" if timing["device"] else ""
        text += f" That is judged by {counted(timing['samples_timed'], 'sample')}{place}."
    if timing["devices"] > 1:
        text += f" It assumes that all {timing['devices']} devices are as fast."
    say(stdout, text)


def show_status(status: StatusReport) -> None:
    say(stdout, status.store, "bold")
    if status.snapshot is None:
        _show_unpublished(status)
    else:
        _show_counts(status)
        _show_contents(status)
    rejects = status.rejects | status.unpublished_rejects
    _show_table(["rejected", "reason"], list(islice(rejects.items(), _MAX_REJECTS_LISTED)))
    if len(rejects) > _MAX_REJECTS_LISTED:
        say(stdout, f"`latent-assets status --rejects` lists all {len(rejects):,}.")


def list_rejects(status: StatusReport) -> None:
    """Print a key, a tab and a reason on each line. Tabs and line breaks become escapes."""
    for key, reason in (status.rejects | status.unpublished_rejects).items():
        print(printable(key), printable(reason), sep="\t")


def _show_unpublished(status: StatusReport) -> None:
    read, planned = status.shards["read"], status.shards["planned"]
    say(stdout, f"Nothing is published; {read:,} of {planned:,} shards are read.")
    if status.statistics:
        say(stdout, "These statistics are partial, as they cover only the finished shards:")
    for name, stats in status.statistics.items():
        shards = counted(stats["shards"], "shard")
        say(stdout, f"  {name}: {stats['samples']:,} samples in {shards}")
    _show_statistics("partial statistics", status.statistics)


def _show_counts(status: StatusReport) -> None:
    shards = f"{status.shards['published']:,} of {status.shards['planned']:,} shards"
    counts = f"{status.samples:,} samples, {status.labelled:,} labelled"
    say(stdout, f"Snapshot {status.snapshot}: {shards}, {counts}, {status.rejected:,} rejected")
    if limit := status.limit:
        first = f"{limit:,} files" if status.clips else f"{limit:,}"
        say(stdout, f"This snapshot is a trial: `limit` leaves out all but the first {first}.")
    elif not status.complete:
        say(stdout, "A run has planned newer shards, and has not published them yet.")
    if captioned := status.captioned:
        say(stdout, f"Captions: {captioned:,}, and {status.samples - captioned:,} missing")
    _show_row_counts(status)
    for name, column in status.columns.items():
        if column.get("truncated") and name.startswith("text/"):
            say(stdout, f"Cut to the max_length of {name}: {column['truncated']:,}")
    if status.classes:
        say(stdout, f"Classes: {abridge(status.classes)}")
    for view, image in status.views.items():
        say(stdout, f"View {view}: {image['size']} px, crop {image['crop']}")


def _show_contents(status: StatusReport) -> None:
    rows = []
    for name, column in status.columns.items():
        dtype = column["dtype"] + (" codes" if column["conventions"].get("discrete") else "")
        size = decimal(column["bytes"])
        rows.append([name, describe_shapes(column), dtype, size, describe_model(column)])
    _show_table(["column", "shape", "type", "size", "model"], rows)
    if status.buckets:
        say(stdout, "A shape lists an array's axes, so its height comes before its width.")
    _show_statistics("statistics", status.statistics)
    _show_buckets(status)
    reasons = Counter(status.would_differ.values()).most_common()
    rows = [[reason, f"{count:,}"] for reason, count in reasons]
    if any("sampling_rate" in column["conventions"] for column in status.columns.values()):
        _show_table(["`downmix: true` would differ for", "clips"], rows)
    else:
        _show_table(["`decode: corrected` would differ for", "images"], rows)


def _show_statistics(heading: str, statistics: dict[str, Any]) -> None:
    rows = []
    for name, stats in statistics.items():
        means, stds = stats["mean"], stats["std"]
        if len(means) > _MAX_CHANNELS_LISTED:
            ranges = [f"{min(values): .4f} to {max(values):.4f}" for values in (means, stds)]
            rows.append([name, f"all {len(means)}", *ranges])
            continue
        for channel, (mean, std) in enumerate(zip(means, stds, strict=True)):
            rows.append(["" if channel else name, str(channel), f"{mean: .4f}", f"{std: .4f}"])
    _show_table([heading, "channel", "mean", "std"], rows)


def show_preview(report: PreviewReport) -> None:
    """List the picture's samples, whose keys the picture may have had to cut or escape."""
    has_clips = any(file_of(key) != key for key in report.psnr)
    for number, (key, psnr) in enumerate(report.psnr.items(), 1):
        quality = "" if psnr is None else f" ({psnr:.1f} dB)"
        say(stdout, f"{'Strip' if has_clips else 'Column'} {number}: {key}{quality}")


def show_gc(report: GcReport) -> None:
    verb = "Would remove" if report.dry_run else "Removed"
    removed = f"{report.removed_files:,} files, {decimal(report.removed_bytes)}"
    snapshots = ", ".join(map(str, sorted(report.kept_snapshots))) or "none"
    say(stderr, f"{verb} {removed}. Snapshots kept: {snapshots}.")
    if report.unpublished_bytes:
        work = f"{decimal(report.unpublished_bytes)} of finished work is not published yet"
        say(stderr, f"{work}, and is kept for the next run. --unpublished removes it.")
    if report.running_writers:
        say(stderr, "A run is at work on this store, so its columns are left as they are.")


def show_next_steps(recipe: Path, store: Path) -> None:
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
    say(stdout, Lines(*text.split("\n")))


def _show_buckets(report: PlanReport | StatusReport, is_estimate: bool = False) -> None:
    about = ", about" if is_estimate else ""
    tables = {f"bucket of {view}": buckets for view, buckets in report.view_buckets.items()}
    if clips := clip_rows(report.clips_by_length):
        rows = [[str(frames), bucket, f"{count:,}"] for frames, bucket, count in clips]
        _show_table(["frames", "bucket", f"clips{about}"], rows)
    else:
        tables = {"bucket": report.buckets} | tables
    for title, buckets in tables.items():
        rows = [[bucket, f"{count:,}", bar] for bucket, count, bar in histogram(dict(buckets))]
        _show_table([title, f"samples{about}", ""], rows)
    if report.buckets or report.view_buckets:
        say(stdout, "A bucket is width x height, in pixels.")


def _show_table(headings: Iterable[str], rows: Sequence[Iterable[str]]) -> None:
    """Print a table after an empty line, unless it has no rows."""
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold", no_wrap=heading == "column")
    for row in rows:
        table.add_row(*map(printable, row))
    if rows:
        stdout.print()
        stdout.print(table)


def _duration(seconds: float) -> str:
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours:
        return f"{hours:,} h {minutes} min"
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.1f} min"
