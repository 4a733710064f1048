"""This module declares the asset checks, and applies them to each shard that a run finishes.

`pipeline/checks.py` finds the faults. This module gathers them into Dagster's results, and keeps
the time for reading rows back and drawing previews to a small share of the run.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import dagster as dg

from latent_assets.defs import metadata
from latent_assets.defs.names import Names
from latent_assets.errors import DamagedStoreError, abridge, get_logger
from latent_assets.pipeline import (
    STAGES,
    PreparedRecipe,
    ShardFailure,
    ShardReport,
    checks,
    finished_shards,
)
from latent_assets.previews import Example, PreviewBuilder, early_rows, median_psnr

logger = get_logger(__name__)

SHARE_OF_TIME = 0.01
_PIXELS_PREVIEWED = 4 * 256**2
_MAX_SAMPLES_PREVIEWED = 4
_MAX_FAILURES_REMEMBERED = 100


class Check(NamedTuple):
    asset: str
    name: str
    description: str
    severity: dg.AssetCheckSeverity = dg.AssetCheckSeverity.ERROR

    def key(self, names: Names) -> dg.AssetCheckKey:
        return dg.AssetCheckKey(names.key(self.asset), self.name)


_ACCOUNTED = Check("raw_shards", "samples_accounted_for", "Each input is stored once, or rejected.")
_REJECTS = Check("raw_shards", "reject_share", "At most `max_rejected` of the inputs are rejected.")
_ALIGNED = Check("vae_moments", "columns_aligned", "All columns hold the same rows.")
PSNR = Check(
    "vae_moments",
    "reconstruction_psnr",
    "A few stored latents decode to their inputs, with a median of `min_psnr` or more.",
    dg.AssetCheckSeverity.WARN,
)
_FINITE = {
    stage: Check(stage, "values_finite", "The sums, and a few rows read back, are finite.")
    for stage in STAGES
}
_COMPLETE = Check(
    "channel_stats", "store_complete", "Every shard is in the store, in every column."
)
CHECKS = (_ACCOUNTED, _REJECTS, _ALIGNED, PSNR, *_FINITE.values(), _COMPLETE)


def check_specs(assets: Collection[str], names: Names) -> list[dg.AssetCheckSpec]:
    return [
        dg.AssetCheckSpec(check.name, asset=names.key(check.asset), description=check.description)
        for check in CHECKS
        if check.asset in assets
    ]


class Inspection:
    """An inspection checks one run's shards, and gathers their faults into Dagster's results."""

    def __init__(
        self,
        prepared: PreparedRecipe,
        selected: Collection[Check],
        draws: Callable[[ShardReport], bool],
        earlier_failures: Iterable[Sequence[str]] = (),
    ) -> None:
        """`draws` tells whether a shard may get a preview.

        `earlier_failures` is what `recheck_earlier_failures` returned in the run before.
        """
        self.checked: set[str] = set()
        self._prepared, self._selected, self._draws = prepared, selected, draws
        self._failed: set[tuple[str, Check]] = set()
        self._failed_earlier = {
            (shard, check)
            for shard, asset, name in earlier_failures
            for check in CHECKS
            if (check.asset, check.name) == (asset, name) and shard in prepared.shards
        }
        self._suspects = {shard for shard, check in self._failed_earlier if check in selected}
        self._builder = PreviewBuilder(prepared.recipe, prepared.ledger, prepared.moments)
        self._faults: dict[Check, list[str]] = defaultdict(list)
        self._psnrs: dict[str, float] = {}
        self._previews: dict[str, metadata.Metadata] = {}
        self._inputs = self._rejected = 0
        self._started = time.perf_counter()
        self._seconds = self._longest = 0.0
        self._has_drawn = False

    def inspect(self, report: ShardReport, is_last: bool) -> dict[str, metadata.Metadata]:
        """Check a shard, and return the preview to show with each of its assets.

        Rows are read back and a preview is drawn for the first shard, and then as time allows.
        """
        started = time.perf_counter()
        has_time = self._seconds + self._longest <= SHARE_OF_TIME * (started - self._started)
        self._inputs += len(report.table.keys) + len(report.table.rejects)
        self._rejected += len(report.table.rejects)
        self._check(report, reads=has_time or not self.checked or report.shard in self._suspects)

        previews = {}
        if self._draws(report) and (has_time or not self._has_drawn):
            self._has_drawn = True
            previews = self._previews = metadata.of_examples(report.shard, self._examine(report))
        elif is_last:
            # The UI opens on the last shard, so that shard repeats the latest picture. A picture
            # names its own shard, whereas a PSNR would be plotted as the last shard's.
            previews = {a: {"preview": shown["preview"]} for a, shown in self._previews.items()}
        spent = time.perf_counter() - started
        self._seconds, self._longest = self._seconds + spent, max(self._longest, spent)
        return previews

    def note_failure(self, failure: ShardFailure) -> None:
        self._note(_ACCOUNTED, failure.shard, ["it could not be stored; the run's error says why"])

    def recheck_earlier_failures(self) -> list[tuple[str, str, str]]:
        """Recheck the shards that failed before, so that a run on other shards hides no failure.

        Return the shard, the asset and the check of each failure that the next run must remember.
        """
        for report in finished_shards(self._prepared, sorted(self._suspects - self.checked)):
            self._check(report, reads=True)
        for shard, check in sorted(self._failed_earlier - self._failed):
            if check not in self._selected:
                self._failed.add((shard, check))
            elif shard not in self.checked:
                self._note(check, shard, ["it failed before, and is not up to date"])
        failures = [(shard, c.asset, c.name) for shard, c in self._failed if c != PSNR]
        return sorted(failures)[:_MAX_FAILURES_REMEMBERED]

    def results(self, names: Names) -> list[dg.AssetCheckResult]:
        share = self._rejected / (self._inputs or 1)
        figures: dict[Check, metadata.Metadata] = {_REJECTS: {"share": share}}
        if share > self._prepared.recipe.max_rejected:
            self._faults[_REJECTS] = [f"{self._rejected:,} of {self._inputs:,} are rejected"]
        if self._psnrs:
            worst = {"psnr": min(self._psnrs.values()), "shards": len(self._psnrs)}
            figures[PSNR] = self._previews.get(PSNR.asset, {}) | worst
        return [
            dg.AssetCheckResult(
                passed=not self._faults[check],
                asset_key=names.key(check.asset),
                check_name=check.name,
                severity=check.severity,
                metadata={"shards": len(self.checked)}
                | figures.get(check, {})
                | metadata.of_faults(self._faults[check]),
            )
            for check in self._selected
            if check != PSNR or self._psnrs
        ]

    def _check(self, report: ShardReport, reads: bool) -> None:
        """Apply the checks that hold for each shard alone. With `reads`, read a few rows back."""
        prepared, shard = self._prepared, report.shard
        self.checked.add(shard)
        self._note(_ACCOUNTED, shard, checks.unaccounted_samples(prepared, report))
        self._note(_ALIGNED, shard, checks.misaligned_columns(prepared, report))
        for stage, check in _FINITE.items():
            self._note(check, shard, checks.values_not_finite(prepared, report, stage, reads))

    def _note(self, check: Check, shard: str, faults: Iterable[str]) -> None:
        try:
            found = list(faults) if check in self._selected else []
        except OSError as error:
            found = [f"it could not be checked ({error})"]
        if found:
            self._failed.add((shard, check))
            self._faults[check] += (f"shard {shard}: {fault}" for fault in found)
            logger.warning("Shard %s fails %s: %s.", shard, check.name, abridge(found, 3))

    def _examine(self, report: ShardReport) -> list[Example]:
        """Decode a few of the shard's stored rows, and note their PSNR."""
        prepared, shard, count = self._prepared, report.shard, 2
        if prepared.modality.image_size:
            fitting = _PIXELS_PREVIEWED // prepared.modality.pixels_per_sample
            count = min(max(fitting, 1), _MAX_SAMPLES_PREVIEWED)
        rows = early_rows(len(report.table.keys), count)
        columns = [(column.producer.column, column.receipt) for column in report.columns]
        try:
            source = prepared.source(shard), prepared.loader
            examples = self._builder.examine(report.table, rows, columns, source)
        except (DamagedStoreError, OSError, RuntimeError, MemoryError) as error:
            logger.warning("Shard %s has no preview: %s", shard, error)
            return []
        if (psnr := median_psnr(examples)) is not None:
            self._psnrs[shard] = psnr
            if psnr < prepared.recipe.min_psnr:
                self._note(PSNR, shard, [f"{psnr:.1f} dB is below {prepared.recipe.min_psnr:g}"])
        return examples
