"""This module holds what the ops do when a run executes them.

One step encodes shards, and another publishes the store. Each calls the pipeline, and tells Dagster
of a result as soon as the store holds it.
"""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cached_property

import dagster as dg
from pydantic import Field

from latent_assets.defs import freshness, metadata, summary
from latent_assets.defs.checks import COMPLETE, PSNR, Check, Verdict
from latent_assets.defs.formatting import Metadata
from latent_assets.defs.history import History
from latent_assets.defs.inspection import Inspection
from latent_assets.defs.names import Names, shard_assets
from latent_assets.errors import LatentAssetsError, RunError, abridge, counted, printable
from latent_assets.pipeline import (
    STAGES,
    Coverage,
    Observer,
    PreparedRecipe,
    ShardFailure,
    ShardReport,
    UsageTally,
    assess_all,
    encode_shards,
    finished_shards,
    prepare_dry_run,
    publish,
)
from latent_assets.pipeline.row_counts import RowCounts, describe_samples
from latent_assets.pipeline.timings import describe_progress
from latent_assets.recipe import Recipe
from latent_assets.sources import Stamp
from latent_assets.store import Ledger

Context = dg.AssetExecutionContext | dg.OpExecutionContext

SECONDS_BETWEEN_REPORTS = 15
_MAX_FAILURES_SHOWN = 10
# With this much time for previews, every shard of a small dataset gets one.
_EXTRA_SECONDS_IN_A_UI = 2


@dataclass
class RunState:
    """The steps that run in one process share this state. A step in another process starts anew."""

    recipe: Recipe
    prepare: Callable[[Recipe], PreparedRecipe]
    observer: Observer = field(default_factory=Observer)
    is_recorded: bool = True
    """A run is not recorded if its instance ends with it, and then needs no summary or picture."""
    is_in_a_ui: bool = False
    """A run that was launched from a UI draws pictures even if it has encoded nothing."""
    stamps: dict[str, Stamp] = field(default_factory=dict)
    """Each shard that was just found up to date has its stamp here, for publishing to reuse."""
    coverage: Coverage | None = None
    """The step that publishes leaves its result here."""

    @cached_property
    def prepared(self) -> PreparedRecipe:
        """Prepare the recipe on first use. That creates the store, which a check must not do."""
        return self.prepare(self.recipe)


class EncodeConfig(dg.Config):
    rehash: bool = Field(False, description="Hash every file, whatever its size and time stamp.")
    previews: bool = Field(True, description="Draw a few samples, and check their PSNR.")
    shards: list[str] = Field([], description="Do these shards too, before the run's partitions.")


def state_and_history(context: Context, names: Names) -> tuple[RunState, History]:
    state = getattr(context.resources, names.resource)
    return state, History(context.instance, state.recipe, names)


def outstanding_shards(state: RunState, shards: Sequence[str], history: History) -> list[str]:
    """Return the shards that need work, or that Dagster does not show as they are.

    Other shards are reported only to the observer, since each would cost Dagster milliseconds.
    """
    prepared, outstanding = state.prepared, []
    assets = shard_assets(prepared.recipe) if state.is_recorded else []
    shown = [history.shown_versions(asset) for asset in assets]
    for step in assess_all(prepared, shards, prepared.producers):
        if step.stamp:
            state.stamps[step.shard] = step.stamp
        if isinstance(step, ShardReport) and all(step.shard in each for each in shown):
            state.observer.shard_finished(step)
        else:
            outstanding.append(step.shard)
    return outstanding


class EncodeStep:
    """This step encodes shards, and records each one as soon as it is committed."""

    def __init__(self, context: Context, state: RunState, history: History) -> None:
        self._context, self._state, self._history = context, state, history
        extra_seconds = _EXTRA_SECONDS_IN_A_UI if state.is_in_a_ui else 0
        self._inspection = Inspection(state.prepared, history.read_note("findings"), extra_seconds)
        self._failures: list[str] = []
        self._may_draw = False

    def encode(self, shards: Sequence[str], assets: Sequence[str], config: EncodeConfig) -> None:
        state, prepared, log = self._state, self._state.prepared, self._context.log
        stages = [stage for stage in STAGES if stage in assets]
        observer = _LoggedProgress(log.info, state.observer, prepared)
        usage = UsageTally()
        results = encode_shards(
            prepared, shards, stages, observer, rehash=config.rehash, stamps=state.stamps
        )
        self._may_draw = config.previews and state.is_in_a_ui
        with closing(results):
            for number, result in zip(range(1, len(shards) + 1), results, strict=True):
                state.stamps.pop(result.shard, None)
                if isinstance(result, ShardFailure):
                    self._failures.append(f"shard {result.shard} failed: {result.reason}")
                    log.error(printable(self._failures[-1]))
                    self._inspection.note_failure(result)
                    continue
                if result.stamp:
                    state.stamps[result.shard] = result.stamp
                usage.add(result)
                # Outside a UI, a run that has encoded no row must not import torch to draw.
                self._may_draw |= config.previews and any(c.encoded for c in result.columns)
                draws = self._may_draw and bool(result.columns)
                previews = self._inspection.inspect(result, draws, is_last=number == len(shards))
                self._record(result, assets, previews)
        for line in (usage.describe(), prepared.timings.describe(prepared.recipe)):
            if line:
                log.info(printable(line))

    def verdicts(self, checks: Collection[Check]) -> list[Verdict]:
        inspection = self._inspection
        if self._may_draw and PSNR in checks and not inspection.has_drawn:
            inspection.draw_any()
        inspection.recheck_earlier_faults()
        self._history.write_note("findings", inspection.findings())
        verdicts = list(inspection.verdicts(checks))
        for verdict in verdicts:
            verdict.log_faults()
        return verdicts

    def raise_failures(self) -> None:
        if self._failures:
            raise RunError(abridge(self._failures, _MAX_FAILURES_SHOWN, separator="\n"))

    def _record(
        self, report: ShardReport, assets: Sequence[str], previews: dict[str, Metadata]
    ) -> None:
        for asset in assets:
            description = _describe_shard(report, asset)
            names, preview = self._history.names, previews.get(asset)
            event = metadata.materialization(names, asset, report, description, preview)
            self._context.log_event(event)


def _describe_shard(report: ShardReport, asset: str) -> str:
    """Say what the shard holds, and how much of it the models of this asset have just encoded."""
    table, counts = report.table, RowCounts.of(report.table).as_data()
    facts = [describe_samples(len(table.keys), counts)]
    stages = STAGES if asset == "raw_shards" else [asset]
    if table.further_captions and asset == "text_embeddings":
        facts.append(f"{counted(report.encoded(asset), 'caption')} encoded")
    elif asset != "loss_masks":
        # Further captions can outnumber the samples, so they must not be counted as samples.
        stages = [s for s in stages if not (table.further_captions and s == "text_embeddings")]
        facts.append(f"{max(map(report.encoded, stages)):,} encoded")
    return f"Shard {report.shard}: {', '.join(facts)}, {len(table.rejects):,} rejected."


def check_shards(
    recipe: Recipe, history: History, shards: Sequence[str], checks: Collection[Check]
) -> list[Verdict]:
    """Run checks on those of the shards that are finished, or of all shards. Nothing is encoded."""
    prepared = prepare_dry_run(recipe)
    inspection, preview = Inspection(prepared, history.read_note("findings")), Metadata()
    for report in finished_shards(prepared, filter(prepared.shards.get, shards or prepared.shards)):
        inspection.check(report, reads=True)
    if not (inspection.checked or inspection.failures):
        raise RunError("no shard is up to date, so there is nothing to check. Materialize some.")
    if PSNR in checks:
        preview = inspection.draw_any().get(PSNR.asset, {})
    history.write_note("findings", inspection.findings())
    verdicts = inspection.verdicts(checks)
    return [replace(v, figures=preview | v.figures) if v.check == PSNR else v for v in verdicts]


def check_store(recipe: Recipe, history: History) -> Sequence[Verdict]:
    """Run the checks of `channel_stats` by themselves. Nothing is written to the store."""
    if not Ledger(recipe.store).exists():
        return freshness.of_absent_store(recipe)
    return freshness.of_dry_run(freshness.compare(prepare_dry_run(recipe), history), history.names)


def publish_step(
    context: Context, state: RunState, history: History
) -> tuple[Metadata, str, Sequence[Verdict]]:
    """Publish the store if it is complete. Return the metadata, the data version and the verdicts.

    The version is the digest of the snapshot that readers see, even if this run published nothing.
    """
    prepared = state.prepared
    before = prepared.ledger.published_version()
    state.coverage = coverage = publish(prepared, state.stamps)
    state.observer.surveyed(coverage)
    context.log.info(printable(_describe_publishing(coverage, before, prepared.recipe)))

    values = summary.of_run(coverage, prepared)
    if state.is_recorded:
        shown = history.last_metadata("channel_stats")
        draws = state.is_in_a_ui and coverage.complete
        values = summary.of_snapshot(prepared, shown, draws) | values
    if coverage.complete:
        verdicts = freshness.of_snapshot(coverage.snapshot, coverage.shards)
    elif state.is_recorded:
        dry_run = freshness.compare(prepared, history, freshness.SECONDS_FOR_HASHING)
        _, up_to_date = freshness.of_dry_run(dry_run, history.names)
        verdicts = Verdict(COMPLETE, [coverage.describe()]), up_to_date
    else:
        verdicts = freshness.of_fault(coverage.describe())
    return values, values.get("fingerprint", "unpublished"), verdicts


def _describe_publishing(coverage: Coverage, before: int | None, recipe: Recipe) -> str:
    if not coverage.complete:
        return coverage.describe()
    samples = counted(coverage.samples, "clip" if recipe.video else "sample")
    contents = f"{samples} ({coverage.rejected:,} rejected)"
    if coverage.snapshot == before:
        return f"Snapshot {before} of {recipe.store} is up to date, with {contents}."
    return f"Published snapshot {coverage.snapshot} of {recipe.store}, with {contents}."


class _LoggedProgress(Observer):
    """This observer logs a run's progress and time left, and passes each call on to `other`."""

    def __init__(
        self, log: Callable[[str], None], other: Observer, prepared: PreparedRecipe
    ) -> None:
        self._log, self._other, self._prepared = log, other, prepared
        self._total = self._done = self._samples = 0.0
        self._began = self._reported = time.monotonic()

    def work_found(self, source_bytes: int) -> None:
        self._other.work_found(source_bytes)
        self._total, self._done, self._samples = source_bytes, 0, 0
        self._began = time.monotonic()

    def advanced(self, samples: int, source_bytes: float) -> None:
        self._other.advanced(samples, source_bytes)
        self._done += source_bytes
        self._samples += samples
        now = time.monotonic()
        if self._done and now - self._reported >= SECONDS_BETWEEN_REPORTS:
            self._reported, seconds = now, now - self._began
            share = min(self._done / (self._total or 1), 1)
            left = timedelta(seconds=round(seconds * (1 / share - 1)))
            done = describe_progress(round(self._samples), seconds, self._prepared.recipe)
            self._log(f"{share:.0%}: {done}, {left} left.")

    def shard_finished(self, report: ShardReport) -> None:
        self._other.shard_finished(report)


class ExplainedFailure(dg.Failure):
    """This failure shows an error's message with escapes, and keeps the error for the caller."""

    def __init__(self, error: LatentAssetsError) -> None:
        super().__init__(printable(str(error)), allow_retries=False)
        self.error = error


@contextmanager
def explained() -> Iterator[None]:
    """Show an error that the user can mend as the failure's description."""
    try:
        yield
    except LatentAssetsError as error:
        # Dagster shows a cause's message too, and does not escape it.
        is_printable = printable(str(error)) == str(error)
        raise ExplainedFailure(error) from (error if is_printable else None)
