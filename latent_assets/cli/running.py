"""Runs a job through the assets, with progress and a summary."""

from typing import Any

from latent_assets.cli.progress import RunProgress
from latent_assets.cli.terminal import say, stderr
from latent_assets.errors import RunError, abridge
from latent_assets.pipeline import (
    Coverage,
    Part,
    PreparedRecipe,
    UsageTally,
    Withheld,
    stages_shown,
)


def nothing_done() -> dict[str, Any]:
    encoded = {"vae_moments": 0, "encoder_features": 0}
    counts = {"samples": 0, "rejected": 0, "complete": False, "snapshot": None, "encoded": encoded}
    changes = {"added": 0, "removed": 0, "dropped_columns": []}
    return counts | changes | UsageTally().as_data()


def bring_up_to_date(
    prepared: PreparedRecipe, totals: dict[str, Any], rehash: bool = False, part: Part | None = None
) -> None:
    from latent_assets.defs import materialize_all  # Dagster takes a second or two to import

    totals["encoded"] = dict.fromkeys(stages_shown(prepared.recipe), 0)
    with RunProgress(totals, prepared.modality.one_sample) as progress:
        materialize_all(prepared, progress, rehash, part)
    coverage = progress.coverage
    assert coverage
    missing = coverage.missing
    own = [s for s in missing if s in prepared.shards and part.has(s)] if part else missing
    if own:
        raise RunError(
            f"{coverage.describe()} The source changed meanwhile, or rows were found to be "
            "damaged. Run again."
        )
    if forms := progress.usage.describe():
        say(stderr, forms)
    if time_spent := prepared.timings.describe(prepared.recipe):
        totals |= {"seconds": prepared.timings.seconds, "bottleneck": prepared.timings.bottleneck}
        say(stderr, time_spent)
    encoded = ", ".join(
        f"{count:,} for {stage}" for stage, count in totals["encoded"].items() if count
    )
    state = f"{prepared.recipe.store} is up to date"
    if prepared.is_trial:
        totals["limit"] = prepared.recipe.limit
        state = (
            f"{prepared.recipe.store} holds a trial on the first {prepared.recipe.limit:,} samples"
        )
    if isinstance(coverage, Withheld):
        totals |= _published_counts(prepared) | {"withheld": coverage.reason}
        say(stderr, f"warning: {coverage.reason}", "yellow")
        state = f"{prepared.recipe.store} stays as it was published"
    if missing:
        state = f"Part {part} is done"
    say(
        stderr,
        f"{state}: {totals['samples']:,} samples, {totals['rejected']:,} rejected. "
        f"{_added_and_removed(coverage)}Encoded {encoded or 'nothing'}."
        + (_left_to_others(missing, part) if missing and part else ""),
    )


def _added_and_removed(coverage: Coverage) -> str:
    is_news = coverage.removed or 0 < coverage.added < coverage.samples
    return f"Added {coverage.added:,} and removed {coverage.removed:,}. " if is_news else ""


def _published_counts(prepared: PreparedRecipe) -> dict[str, int]:
    newest = prepared.ledger.snapshots.newest()
    assert newest
    rejected = sum(shard.rejected for shard in newest.record.shards)
    return {"samples": newest.record.rows, "rejected": rejected}


def _left_to_others(shards: list[str], part: Part) -> str:
    owners = abridge(map(str, sorted(set(map(part.owner_of, shards)))), 10)
    return (
        f" Shards left to other parts: {len(shards):,}. Publishing waits for the parts {owners}; "
        "run again any that has ended."
    )
