"""A run's checks, with the shards that the instance remembers to have failed one."""

from collections.abc import Callable

import dagster as dg

from latent_assets.defs.checks import CHECKS, Inspection
from latent_assets.defs.history import History
from latent_assets.defs.names import Names, shard_assets
from latent_assets.pipeline import Job, ShardReport

_SUSPECTS = "failed_checks"
_MAX_SUSPECTS = 100


class RunChecks:
    def __init__(
        self,
        context: dg.AssetExecutionContext,
        job: Job,
        names: Names,
        draws: Callable[[ShardReport], bool],
    ) -> None:
        keys = context.selected_asset_check_keys
        self._names = names
        self._history = History(context.instance, names, job.recipe)
        self._suspects: list[str] = self._history.recall(_SUSPECTS) or []
        possible = [check for check in CHECKS if check.asset in shard_assets(job.recipe)]
        selected = [check for check in possible if check.key(names) in keys]
        self._can_clear = selected == possible
        self.inspection = Inspection(job, selected, draws, self._suspects)

    def conclude(self) -> list[dg.AssetCheckResult]:
        self.inspection.revisit_suspects()
        suspects = self.inspection.faulty.union(() if self._can_clear else self._suspects)
        self._history.note(_SUSPECTS, sorted(suspects)[:_MAX_SUSPECTS])
        return self.inspection.results(self._names)
