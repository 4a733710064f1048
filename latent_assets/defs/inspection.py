"""This module applies the checks of the shard assets, and draws their previews.

`pipeline/checks.py` finds the faults of one shard. An inspection remembers them from run to run, so
that each verdict holds for the whole store, whichever shards a run has worked on.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import starmap
from typing import Any, NamedTuple

from latent_assets.defs import metadata
from latent_assets.defs.checks import (
    ACCOUNTED,
    FINITE,
    PSNR,
    REJECTS,
    Check,
    Verdict,
    alignment_check,
    checks_of,
)
from latent_assets.defs.formatting import Metadata, rounded
from latent_assets.defs.names import shard_assets
from latent_assets.pipeline import (
    PreparedRecipe,
    ShardFailure,
    ShardReport,
    checks,
    finished_shards,
)
from latent_assets.previews import median_psnr
from latent_assets.previews.rows import ShardPreviewer

SHARE_OF_TIME = 0.01
_MAX_FAULTS_REMEMBERED = 100
_ASSETS_WITH_PREVIEWS = ("vae_moments", "encoder_features", "loss_masks")


class _Fidelity(NamedTuple):
    """One shard's few decoded samples have this median PSNR, in the view where it is lowest."""

    median: float
    shard: str
    content: str
    """The figures hold for as long as the shard's samples have this digest."""
    worst_key: str
    worst: float


class Inspection:
    """An inspection checks shards, and gathers their faults into verdicts.

    Attributes:
        checked: The shards that this inspection has looked at.
        failures: The reason for which each shard failed when it was last tried.
        pictured_asset: The asset that a shard needs in order to be drawn.
    """

    def __init__(
        self,
        prepared: PreparedRecipe,
        findings: dict[str, Any] | None = None,
        extra_seconds: float = 0,
    ) -> None:
        """`findings` is what the method of that name returned in the inspection before.

        `inspect` may take `extra_seconds` beyond its share of the time.
        """
        findings, assets = findings or {}, shard_assets(prepared.recipe)
        known = {(check.asset, check.name): check for check in checks_of(assets)}
        self._aligned = alignment_check(assets)
        self.checked: set[str] = set()
        self.failures: dict[str, str] = {
            shard: why for shard, why in findings.get("failures", ()) if shard in prepared.shards
        }
        self._faults: dict[tuple[str, Check], list[str]] = {
            (shard, known[asset, name]): faults
            for shard, asset, name, faults in findings.get("faults", ())
            if shard in prepared.shards and (asset, name) in known
        }
        columns = (producer.column for producer in prepared.producers)
        self._moments = " ".join(each.fingerprint for each in columns if each.kind == "moments")
        of_these_moments = findings.get("moments") == self._moments
        fidelities = starmap(_Fidelity, findings["fidelities"] if of_these_moments else ())
        self._fidelities = {
            each.shard: each for each in fidelities if each.shard in prepared.shards
        }
        self._cannot_decode: bool = of_these_moments and findings["cannot_decode"]
        self._prepared = prepared
        self._previewers = {v: ShardPreviewer(prepared, v) for v in prepared.recipe.by_view()}
        self.pictured_asset = next((a for a in _ASSETS_WITH_PREVIEWS if a in assets), PSNR.asset)
        self._rejects = checks.RejectCount(prepared)
        self._started, self._extra_seconds = time.perf_counter(), extra_seconds
        self._seconds = self._longest = 0.0

    @property
    def has_drawn(self) -> bool:
        """Tell whether some rows that the store still has were decoded, or could not be."""
        return bool(self._fidelities) or self._cannot_decode

    def inspect(self, report: ShardReport, draws: bool, is_last: bool) -> dict[str, Metadata]:
        """Check a shard that a run has finished, and return the preview for each of its assets.

        The first shard has rows read back and gets a preview, and later ones do as time allows. The
        last shard gets a preview in any case, since an asset's page shows its newest event.
        """
        started = time.perf_counter()
        allowed = self._extra_seconds + SHARE_OF_TIME * (started - self._started)
        has_time = self._seconds + self._longest <= allowed
        self.failures.pop(report.shard, None)
        self.check(report, reads=has_time)
        previews = self.draw(report) if draws and (has_time or is_last) else {}
        spent = time.perf_counter() - started
        self._seconds, self._longest = self._seconds + spent, max(self._longest, spent)
        return previews

    def check(self, report: ShardReport, reads: bool = False) -> None:
        """Apply the checks that hold for each shard alone. With `reads`, read a few rows back."""
        prepared, shard = self._prepared, report.shard
        self.checked.add(shard)
        self.note_contents(report)
        self._note(ACCOUNTED, shard, checks.unaccounted_samples(prepared, report))
        self._note(self._aligned, shard, checks.misaligned_columns(prepared, report))
        for stage, check in FINITE.items():
            if report.of_stage(stage):
                reads_back = reads or (shard, check) in self._faults
                faults = checks.values_not_finite(prepared, report, stage, reads_back)
                self._note(check, shard, faults)

    def note_contents(self, report: ShardReport) -> None:
        """Count the shard's rejects, and forget the findings that its present samples outdate."""
        shard = report.shard
        self._rejects.add(shard, report.table)
        if len(report.columns) == len(self._prepared.producers):
            self.failures.pop(shard, None)
        if shard in self._fidelities and self._fidelities[shard].content != report.table.content:
            del self._fidelities[shard]

    def note_failure(self, failure: ShardFailure) -> None:
        self.checked.add(failure.shard)
        self.failures[failure.shard] = failure.reason

    def draw(self, report: ShardReport) -> dict[str, Metadata]:
        """Decode a few rows in each view, note their PSNR, and return each asset's preview."""
        previews: dict[str, Metadata] = defaultdict(dict)
        found = []
        for view, previewer in self._previewers.items():
            rows = previewer.cheap_rows(report, previewer.rows_at_once)
            examples = previewer.examine(report, rows)
            for asset, values in metadata.of_examples(report.shard, examples, view).items():
                previews[asset] |= values
            if (median := median_psnr(examples)) is not None:
                worst, key = min((e.psnr, e.key) for e in examples if e.psnr is not None)
                key = f"{key} in the view {view}" if view else key
                found.append(_Fidelity(median, report.shard, report.table.content, key, worst))
        if found:
            self._fidelities[report.shard] = min(found)
        elif report.table.keys and report.of_stage(self.pictured_asset):
            self._cannot_decode = True
        return dict(previews)

    def draw_any(self) -> dict[str, Metadata]:
        """Draw the first finished shard that has moments, if there is one."""
        for shard in self._prepared.shards:
            for report in finished_shards(self._prepared, [shard]):
                if report.table.keys and report.of_stage(self.pictured_asset):
                    return self.draw(report)
        return {}

    def recheck_earlier_faults(self) -> None:
        suspects = {shard for shard, _ in self._faults} | self.failures.keys()
        for report in finished_shards(self._prepared, sorted(suspects - self.checked)):
            self.check(report)

    def findings(self) -> dict[str, Any]:
        """Return, as JSON data, what the next inspection must remember."""
        faults = [[s, c.asset, c.name, found] for (s, c), found in sorted(self._faults.items())]
        return {
            "failures": sorted(self.failures.items())[:_MAX_FAULTS_REMEMBERED],
            "faults": faults[:_MAX_FAULTS_REMEMBERED],
            "moments": self._moments,
            "fidelities": sorted(self._fidelities.values())[:_MAX_FAULTS_REMEMBERED],
            "cannot_decode": self._cannot_decode and not self._fidelities,
        }

    def verdicts(self, wanted: Iterable[Check]) -> Iterator[Verdict]:
        """Yield each check's verdict. The PSNR has none if no sample could be decoded."""
        for check in wanted:
            if check == REJECTS:
                share, faults = self._rejects.judge()
                yield Verdict(check, faults, figures={"share": rounded(share)})
            elif check != PSNR:
                yield Verdict(check, self._faults_of(check), figures={"shards": len(self.checked)})
            elif self._fidelities:
                yield self._judge_fidelities()

    def _judge_fidelities(self) -> Verdict:
        found, limit = sorted(self._fidelities.values()), self._prepared.recipe.min_psnr
        faults = [
            f"shard {each.shard}: a median PSNR of {each.median:.1f} dB is below {limit:g} dB "
            f"(min_psnr). The worst is {each.worst_key}, with {each.worst:.1f} dB"
            for each in found
            if each.median < limit
        ]
        return Verdict(PSNR, faults, figures={"psnr": round(found[0].median, 1)})

    def _faults_of(self, check: Check) -> list[str]:
        found = [(s, f) for (s, c), faults in self._faults.items() if c == check for f in faults]
        if check == ACCOUNTED:
            found += self.failures.items()
        return [f"shard {shard}: {fault}" for shard, fault in sorted(found)]

    def _note(self, check: Check, shard: str, faults: Iterable[str]) -> None:
        try:
            found = list(faults)
        except OSError as error:
            found = [f"it could not be checked ({error})"]
        self._faults.pop((shard, check), None)
        if found:
            self._faults[shard, check] = found
