"""A run's checks, with the shards that the instance remembers to have failed one."""

from collections.abc import Callable

import dagster as dg

from latent_assets.defs.checks import CHECKS, PSNR, Inspection
from latent_assets.defs.history import History
from latent_assets.defs.names import Names
from latent_assets.pipeline import PreparedRecipe, ShardReport, finished_shards

_FAILURES = "failed_checks"
_MAX_REMEMBERED = 100


class RunChecks:
    def __init__(
        self,
        context: dg.AssetExecutionContext,
        prepared: PreparedRecipe,
        names: Names,
        draws: Callable[[ShardReport], bool],
    ) -> None:
        self._prepared = prepared
        self._names = names
        self._history = History(context.instance, names, prepared.recipe)
        self._selected = [c for c in CHECKS if c.key(names) in context.selected_asset_check_keys]
        self._earlier = {
            (shard, check)
            for shard, asset, name in self._history.recall(_FAILURES) or ()
            for check in CHECKS
            if (check.asset, check.name) == (asset, name) and shard in prepared.shards
        }
        self._suspects = {shard for shard, check in self._earlier if check in self._selected}
        self.inspection = Inspection(prepared, self._selected, draws, self._suspects)

    def conclude(self) -> list[dg.AssetCheckResult]:
        """Earlier failures count too, or a run on other shards would turn their checks green."""
        inspection = self.inspection
        for report in finished_shards(self._prepared, sorted(self._suspects - inspection.judged)):
            inspection.judge(report, reads=True)
        for shard, check in sorted(self._earlier - inspection.failed):
            if shard not in inspection.judged:
                inspection.note(check, shard, ["it failed before, and is not up to date"])
        unasked = {(shard, check) for shard, check in self._earlier if check not in self._selected}
        failures = [(s, c.asset, c.name) for s, c in inspection.failed | unasked if c != PSNR]
        self._history.note(_FAILURES, sorted(failures)[:_MAX_REMEMBERED])
        return inspection.results(self._names)
