"""Runs a job through the assets, with progress and a summary."""

from typing import Any

from latent_assets.cli.progress import RunProgress
from latent_assets.cli.terminal import say, stderr
from latent_assets.errors import RunError, abridge
from latent_assets.pipeline import Job, Part, one_sample, stages_shown


def nothing_done() -> dict[str, Any]:
    encoded = {"vae_moments": 0, "encoder_features": 0}
    return {"samples": 0, "rejected": 0, "complete": False, "snapshot": None, "encoded": encoded}


def bring_up_to_date(
    job: Job, totals: dict[str, Any], rehash: bool = False, part: Part | None = None
) -> None:
    from latent_assets.defs import materialize_all  # Dagster takes a second or two to import

    totals["encoded"] = dict.fromkeys(stages_shown(job.recipe), 0)
    with RunProgress(totals, one_sample(job.recipe)) as progress:
        materialize_all(job, progress, rehash, part)
    assert progress.coverage
    missing = progress.coverage.missing
    own = [s for s in missing if s in job.shards and part.has(s)] if part else missing
    if own:
        raise RunError(f"{progress.coverage.describe()} The source changed meanwhile; run again.")
    if time_spent := job.timings.describe(job.recipe):
        totals |= {"seconds": job.timings.seconds, "bottleneck": job.timings.bottleneck}
        say(stderr, time_spent)
    encoded = ", ".join(
        f"{count:,} for {stage}" for stage, count in totals["encoded"].items() if count
    )
    state = f"Part {part} is done" if missing else f"{job.recipe.store} is up to date"
    say(
        stderr,
        f"{state}: {totals['samples']:,} samples, {totals['rejected']:,} rejected. "
        f"Encoded {encoded or 'nothing'}."
        + (_left_to_others(missing, part) if missing and part else ""),
    )


def _left_to_others(shards: list[str], part: Part) -> str:
    owners = abridge(map(str, sorted(set(map(part.owner_of, shards)))), 10)
    return (
        f" Shards left to other parts: {len(shards):,}. Publishing waits for the parts {owners}; "
        "run again any that has ended."
    )
