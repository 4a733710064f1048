"""A recipe's one resource prepares the recipe for the steps of a run, and explains its errors."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field

import dagster as dg
from pydantic import Field

from latent_assets.defs import unstable_api
from latent_assets.defs.history import heartbeat_tags
from latent_assets.defs.names import Names
from latent_assets.errors import LatentAssetsError, printable
from latent_assets.pipeline import (
    Coverage,
    Observer,
    PreparedRecipe,
    prepare_planned_run,
    prepare_run,
)
from latent_assets.recipe import Recipe
from latent_assets.sources import Stamp

SECONDS_BETWEEN_HEARTBEATS = 30


@dataclass
class RunState:
    """The steps that run in one process share this state. A step works without an earlier one's."""

    prepared: PreparedRecipe
    observer: Observer = field(default_factory=Observer)
    stamps: dict[str, Stamp] = field(default_factory=dict)
    """These quick checks have just found shards current, so publishing need not repeat them."""
    coverage: Coverage | None = None
    """The step that publishes leaves its result here."""


def recipe_resource(
    recipe: Recipe, names: Names, state: RunState | None = None
) -> dg.ConfigurableResource[RunState]:
    """Return the resource that gives the steps a `RunState`, which is `state` if there is one."""
    # A team's runs are watched by its own run monitoring, and their tags are not ours to change.
    has_heartbeat = state is not None or not names.is_guest

    # Dagster rebuilds a resource from its config for each run, so the recipe goes in by closure.
    class RecipeResource(dg.ConfigurableResource[RunState]):
        """Joins the recipe to its source, its models and its store."""

        plans_new_files: bool = Field(default=True, description="Give new files a shard first.")

        @contextmanager
        def yield_for_execution(self, context: dg.InitResourceContext) -> Iterator[RunState]:
            prepare = prepare_run if self.plans_new_files else prepare_planned_run
            with _heartbeat(context) if has_heartbeat else nullcontext():
                with explained():
                    ready = state or RunState(prepare(recipe))
                yield ready

    return RecipeResource()


@contextmanager
def _heartbeat(context: dg.InitResourceContext) -> Iterator[None]:
    """Touch the run twice a minute, so that the sensor can tell when its process is killed."""
    instance, run, ended = context.instance, context.run, threading.Event()

    def beat() -> None:
        while instance and run and not ended.wait(SECONDS_BETWEEN_HEARTBEATS):
            with suppress(Exception):  # A busy database must not stop the later heartbeats.
                unstable_api.add_run_tags(instance, run.run_id, heartbeat_tags())

    if instance and unstable_api.is_lasting(instance):
        threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


class ExplainedFailure(dg.Failure):
    """Dagster shows the error's message in printable form, and `error` keeps the true one."""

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
