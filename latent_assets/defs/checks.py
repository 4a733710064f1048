"""The asset checks, and the share of a run's time that they and the previews may take."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import dagster as dg

from latent_assets.defs import metadata
from latent_assets.defs.names import Names
from latent_assets.errors import DamagedStoreError, abridge
from latent_assets.pipeline import STAGES, PreparedRecipe, ShardFailure, ShardReport, checks
from latent_assets.previews import Example, PreviewBuilder, early_rows, median_psnr

logger = logging.getLogger(__name__)

SHARE_OF_TIME = 0.01
_PIXELS_PREVIEWED = 4 * 256**2
_MAX_SAMPLES_PREVIEWED = 4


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
    """Of one run's shards. Reading back and drawing are for the first, and then as time allows."""

    def __init__(
        self,
        prepared: PreparedRecipe,
        selected: Collection[Check],
        draws: Callable[[ShardReport], bool],
        suspects: Collection[str] = (),
    ) -> None:
        """`suspects` are shards whose rows are always read back."""
        self.judged: set[str] = set()
        self.failed: set[tuple[str, Check]] = set()
        """Each shard with each check that it fails."""
        self._suspects = suspects
        self._prepared = prepared
        self._selected = selected
        self._draws = draws
        self._examiner = PreviewBuilder(prepared.recipe, prepared.ledger, prepared.moments)
        self._faults: dict[Check, list[str]] = defaultdict(list)
        self._psnrs: dict[str, float] = {}
        self._pictures: dict[str, metadata.Metadata] = {}
        self._inputs = self._rejected = 0
        self._started = time.perf_counter()
        self._seconds = self._dearest = 0.0
        self._has_drawn = False

    def inspect(self, report: ShardReport, is_last: bool) -> dict[str, metadata.Metadata]:
        """Returns what to show with each asset. The UI opens on the last shard's."""
        started = time.perf_counter()
        has_time = self._seconds + self._dearest <= SHARE_OF_TIME * (started - self._started)
        self._inputs += len(report.table.keys) + len(report.table.rejects)
        self._rejected += len(report.table.rejects)
        self.judge(report, reads=has_time or not self.judged or report.shard in self._suspects)

        draws = self._draws(report) and (has_time or not self._has_drawn)
        if draws:
            self._has_drawn = True
            self._pictures = metadata.of_examples(report.shard, self._examine(report))
        spent = time.perf_counter() - started
        self._seconds, self._dearest = self._seconds + spent, max(self._dearest, spent)
        if draws or not is_last:
            return self._pictures if draws else {}
        # A picture names its shard, but a number would be plotted as this one's.
        return {asset: {"preview": shown["preview"]} for asset, shown in self._pictures.items()}

    def judge(self, report: ShardReport, reads: bool) -> None:
        """By the checks that hold for each shard alone."""
        prepared, shard = self._prepared, report.shard
        self.judged.add(shard)
        self.note(_ACCOUNTED, shard, checks.unaccounted_samples(prepared, report))
        self.note(_ALIGNED, shard, checks.misaligned_columns(prepared, report))
        for stage, check in _FINITE.items():
            self.note(check, shard, checks.values_not_finite(prepared, report, stage, reads))

    def note_failure(self, failure: ShardFailure) -> None:
        self.note(_ACCOUNTED, failure.shard, ["it could not be stored; the run's error says why"])

    def results(self, names: Names) -> list[dg.AssetCheckResult]:
        recipe, share = self._prepared.recipe, self._rejected / (self._inputs or 1)
        figures: dict[Check, metadata.Metadata] = {_REJECTS: {"share": share}}
        if share > recipe.max_rejected:
            self._faults[_REJECTS] = [f"{self._rejected:,} of {self._inputs:,} are rejected"]
        if self._psnrs:
            figures[PSNR] = {"psnr": min(self._psnrs.values()), "shards": len(self._psnrs)}
            shown = self._pictures.get(PSNR.asset, {})
            figures[PSNR] |= {"preview": shown["preview"]} if shown else {}
        return [
            dg.AssetCheckResult(
                passed=not self._faults[check],
                asset_key=names.key(check.asset),
                check_name=check.name,
                severity=check.severity,
                metadata={"shards": len(self.judged)}
                | figures.get(check, {})
                | metadata.of_faults(self._faults[check]),
            )
            for check in self._selected
            if check != PSNR or self._psnrs
        ]

    def note(self, check: Check, shard: str, faults: Iterable[str]) -> None:
        try:
            found = list(faults) if check in self._selected else []
        except OSError as error:
            found = [f"it could not be checked ({error})"]
        if found:
            self.failed.add((shard, check))
            self._faults[check] += (f"shard {shard}: {fault}" for fault in found)
            logger.warning("Shard %s fails %s: %s.", shard, check.name, abridge(found, 3))

    def _examine(self, report: ShardReport) -> list[Example]:
        prepared = self._prepared
        pixels = (
            prepared.modality.pixels_per_sample
            if prepared.modality.image_size
            else _PIXELS_PREVIEWED // 2
        )
        count = min(max(_PIXELS_PREVIEWED // pixels, 1), _MAX_SAMPLES_PREVIEWED)
        rows = early_rows(len(report.table.keys), count)
        columns = [(column.producer.column, column.receipt) for column in report.columns]
        try:
            source = prepared.source(report.shard), prepared.loader
            examples = self._examiner.examine(report.table, rows, columns, source)
        except (DamagedStoreError, OSError, RuntimeError, MemoryError) as error:
            logger.warning("Shard %s has no preview: %s", report.shard, error)
            return []
        if (psnr := median_psnr(examples)) is not None:
            self._psnrs[report.shard] = psnr
            if psnr < prepared.recipe.min_psnr:
                self.note(
                    PSNR, report.shard, [f"{psnr:.1f} dB is below {prepared.recipe.min_psnr:g}"]
                )
        return examples
