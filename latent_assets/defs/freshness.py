"""This module judges `store_complete` and `up_to_date` by the dry run that `plan` makes."""

import math
from collections import defaultdict
from collections.abc import Callable

from latent_assets.defs.checks import COMPLETE, UP_TO_DATE, Verdict
from latent_assets.defs.formatting import shard_ranges
from latent_assets.defs.history import History
from latent_assets.defs.names import Names
from latent_assets.errors import counted
from latent_assets.pipeline import PreparedRecipe
from latent_assets.pipeline.estimate.dry_run import DryRun, DryRunPool
from latent_assets.pipeline.shard_state import ShardState
from latent_assets.recipe import Recipe

SECONDS_FOR_HASHING = 3
"""A check that the user has not asked for hashes the files that look changed for this long."""


def compare(
    prepared: PreparedRecipe,
    history: History,
    max_seconds_hashing: float = math.inf,
    visit: Callable[[ShardState, bool], None] | None = None,
) -> DryRun:
    """Compare the source and the recipe with the store, on one core.

    The history remembers which files were only touched, so that each is hashed once.
    """
    with DryRunPool(prepared.loader, workers=0) as pool:
        dry_run = DryRun(prepared, pool, visit=visit)
        proofs = history.read_note("only_touched") or {}
        dry_run.assess_shards(max_seconds_hashing=max_seconds_hashing, proofs=proofs)
    if dry_run.only_touched != proofs:
        history.write_note("only_touched", dry_run.only_touched)
    return dry_run


def of_dry_run(dry_run: DryRun, names: Names) -> tuple[Verdict, Verdict]:
    """Return the verdicts of `store_complete` and `up_to_date`."""
    prepared = dry_run.prepared
    if withheld := prepared.why_withheld():
        return of_fault(withheld)
    if version := prepared.ledger.published_version():
        prepared.ledger.read_snapshot(version)  # Readers could not open a damaged snapshot either.

    missing = {task.shard for task in dry_run.tasks} | dry_run.broken.keys() | dry_run.unhashed
    if missing:
        share = f"{len(missing):,} of {len(prepared.shards):,} shards"
        fault = f"{share} are missing or out of date ({shard_ranges(missing)})"
        complete = Verdict(COMPLETE, [fault])
    else:
        complete = Verdict(COMPLETE, [] if version else ["nothing is published yet"])

    reasons, by_reason = dry_run.reasons_by_shard(), defaultdict(list)
    for shard, reason in reasons.items():
        by_reason[reason].append(shard)
    faults = [
        f"{'shard' if len(alike) == 1 else 'shards'} {shard_ranges(alike)}: {reason}"
        for reason, alike in by_reason.items()
    ]
    faults += dry_run.other_changes()
    if not faults:
        return of_snapshot(version, len(prepared.shards))
    advice = f"The job `{names.of('update')}` brings the store up to date."
    if (refusals := dry_run.refusals()) or dry_run.broken:
        faults = [*refusals, *dry_run.losses(), *faults] if refusals else faults
        advice = f"Mend that, and then launch the job `{names.of('update')}`."
    return complete, Verdict(UP_TO_DATE, faults, advice, {"shards_out_of_date": len(reasons)})


def of_snapshot(version: int | None, shards: int) -> tuple[Verdict, Verdict]:
    """Return the verdicts on a snapshot that is known to be up to date."""
    remark = f"Snapshot {version} is up to date, with {counted(shards, 'shard')}."
    figures = {"shards_out_of_date": 0}
    return Verdict(COMPLETE, remark=remark), Verdict(UP_TO_DATE, (), remark, figures)


def of_fault(fault: str) -> tuple[Verdict, Verdict]:
    """Fail both checks. The fault is a clause whose first word may be capitalised."""
    return Verdict(COMPLETE, [fault]), Verdict(UP_TO_DATE, [fault])


def of_absent_store(recipe: Recipe) -> tuple[Verdict, Verdict]:
    return of_fault(
        f"nothing is published yet, as there is no store at {recipe.store}. If there was one, it "
        "has been moved or deleted, or its disk is not mounted"
    )
