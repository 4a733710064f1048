"""Decides where a pass runs: in this process, on several devices, or on a Ray cluster."""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from functools import cached_property
from typing import Self

from latent_assets.pipeline.columns.model_pool import ModelPool
from latent_assets.pipeline.estimate.sizing import require_room, size_of
from latent_assets.pipeline.fleet import Fleet, LocalSlot, local_slots, ray_slots
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.reports import Observer
from latent_assets.pipeline.shard_state import Task, WriteTask
from latent_assets.pipeline.stages.decode import DecodePool
from latent_assets.pipeline.stages.infer import load_models
from latent_assets.pipeline.stages.overlap import Events, run_pass


class Placement:
    """For all passes of a run. One that needs no model stays here, and takes no device."""

    def __init__(self, prepared: PreparedRecipe, observer: Observer) -> None:
        self._prepared = prepared
        self._observer = observer
        self._ending = ExitStack()
        self._decoders = self._ending.enter_context(
            DecodePool(prepared.loader, prepared.recipe.num_workers)
        )
        self._models = ModelPool(prepared.recipe)
        self._has_claimed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._ending.close()

    def run(self, tasks: Sequence[Task]) -> Events:
        prepared = self._prepared
        writes = [task for task in tasks if isinstance(task, WriteTask)]
        lacking = {
            producer for task in writes for producer in task.producers if task.encodes(producer)
        }
        needs_models = any(producer.runs_a_model for producer in lacking)
        if needs_models and self._own_seat and not self._has_claimed:
            self._own_seat.wait_and_claim()
            self._ending.callback(self._own_seat.release)
            self._models, self._has_claimed = ModelPool(prepared.recipe, self._own_seat.name), True
        with prepared.timings.timing("start_up"):
            size = size_of(prepared, writes, self._models, self._decoders)
            if prepared.recipe.check_room:
                require_room(prepared, size)
        rows = {
            producer: size.columns[producer].encoded
            for producer in prepared.producers
            if producer in lacking
        }
        work = sum(task.stamp.source_bytes for task in tasks)

        if needs_models and not self._own_seat:
            with (
                ray_slots(prepared.recipe.ray)
                if prepared.recipe.ray
                else nullcontext(self._seats) as seats
            ):
                self._observer.work_found(work)
                yield from Fleet(prepared, seats, rows).run(writes)
            return
        models, choosing = self._models, self._models.seconds_choosing
        with prepared.timings.timing("start_up"):
            batching = load_models(models, rows)
        self._observer.work_found(work)
        yield from run_pass(prepared, tasks, models, self._decoders, batching)
        prepared.timings.add("start_up", models.seconds_choosing - choosing)
        prepared.timings.take_in({}, models.is_on_gpu, self._decoders.workers)

    @cached_property
    def _seats(self) -> list[LocalSlot]:
        return [] if self._prepared.recipe.ray else local_slots(self._prepared.recipe.devices)

    @property
    def _own_seat(self) -> LocalSlot | None:
        """A lone device needs no worker."""
        is_lone = len(self._seats) == 1 and self._seats[0].suits_this_process
        return self._seats[0] if is_lone else None
