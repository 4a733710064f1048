"""Materializes every asset in this process, for `latent-assets run`."""

from collections.abc import Sequence
from typing import Any

import dagster as dg

from latent_assets.defs.assets import build_assets
from latent_assets.defs.failures import ExplainedFailure
from latent_assets.defs.history import STORE_TAG, History, shards_config, store_id
from latent_assets.defs.instances import enrolled_names, instance_for, passing_instance
from latent_assets.defs.names import shard_assets
from latent_assets.defs.progress import pulse
from latent_assets.pipeline import (
    Coverage,
    Observer,
    Part,
    PreparedRecipe,
    ShardReport,
    assess_all,
    recognize_other_shares,
)
from latent_assets.sources import Stamp

_QUIET: dict[str, Any] = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


def materialize_all(
    prepared: PreparedRecipe, observer: Observer, rehash: bool = False, part: Part | None = None
) -> Coverage:
    """Encode the shards that need work, publish, and return how much the store covers."""
    try:
        # One lease for all steps, so that `gc` cannot come between them.
        with (
            prepared.lease,
            passing_instance() if part else instance_for(prepared.recipe) as instance,
        ):
            run = _Run(prepared, observer, instance)
            shards = [shard for shard in prepared.shards if not part or part.has(shard)]
            shards = shards if rehash else run.outstanding(shards)
            if part:
                if shards:
                    run.materialize(shards, rehash, publishes=False)
                recognize_other_shares(prepared, part)
                shards = []
            run.materialize(shards, rehash, publishes=True)
            return run.coverage
    except ExplainedFailure as failure:
        raise failure.error from None
    except dg.DagsterExecutionInterruptedError:
        raise KeyboardInterrupt from None


class _Run:
    coverage: Coverage

    def __init__(
        self, prepared: PreparedRecipe, observer: Observer, instance: dg.DagsterInstance
    ) -> None:
        self._prepared = prepared
        self._observer = observer
        self._instance = instance
        self._stamps: dict[str, Stamp] = {}
        self._names = enrolled_names(instance, prepared.recipe)

    def outstanding(self, shards: Sequence[str]) -> list[str]:
        """The observer hears of the others, each of which would cost Dagster milliseconds."""
        prepared, unheard_of = self._prepared, set[str]()
        if not self._instance.is_ephemeral:
            history = History(self._instance, self._names, prepared.recipe)
            unheard_of.update(*history.unrecorded(shard_assets(prepared.recipe), shards).values())
        outstanding = []
        for step in assess_all(prepared, shards, prepared.producers):
            if step.stamp:
                self._stamps[step.shard] = step.stamp
            if isinstance(step, ShardReport) and step.shard not in unheard_of:
                self._observer.shard_finished(step)
            else:
                outstanding.append(step.shard)
        return outstanding

    def materialize(self, shards: Sequence[str], rehash: bool, publishes: bool) -> None:
        prepared, names = self._prepared, self._names

        run = self

        class Recorder(Observer):
            work_found = staticmethod(run._observer.work_found)
            advanced = staticmethod(run._observer.advanced)
            shard_finished = staticmethod(run._observer.shard_finished)

            def surveyed(self, coverage: Coverage) -> None:
                run.coverage = coverage
                run._observer.surveyed(coverage)

        @dg.resource(required_resource_keys={"pulse"})
        def given_recipe() -> PreparedRecipe:
            return prepared

        partitions = dg.StaticPartitionsDefinition(shards[-1:])
        assets = build_assets(prepared.recipe, names, partitions, dg.BackfillPolicy.single_run())
        selected = shard_assets(prepared.recipe) * bool(shards) + ["channel_stats"] * publishes
        # Nobody would see the pictures in an instance that ends with the run.
        config = shards_config(
            names, shards, rehash=rehash, previews=not self._instance.is_ephemeral
        )
        dg.materialize(
            assets,
            instance=self._instance,
            resources={
                names.of("job"): given_recipe,
                "observer": Recorder(),
                "pulse": pulse,
                "stamps": self._stamps,
            },
            selection=list(map(names.key, selected)),
            run_config=_QUIET | (config if shards else {}),
            partition_key=shards[-1] if shards else None,
            tags={STORE_TAG: store_id(prepared.recipe)},
        )
