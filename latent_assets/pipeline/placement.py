"""Decides where a pass runs: in this process, on several devices, or on a Ray cluster."""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from functools import cached_property
from typing import Self

from latent_assets.pipeline.decoders import DecodePool
from latent_assets.pipeline.fleet import Fleet, LocalSlot, local_slots, ray_slots
from latent_assets.pipeline.inference import ModelPool
from latent_assets.pipeline.passes import Events, run_pass
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.reports import Observer
from latent_assets.pipeline.sizing import require_room, size_of
from latent_assets.pipeline.tasks import Task


class Placement:
    """For all passes of a run. One that needs no model stays here, and takes no device."""

    def __init__(self, prepared: PreparedRecipe, observer: Observer) -> None:
        self._job = prepared
        self._observer = observer
        self._ending = ExitStack()
        self._decoders = self._ending.enter_context(
            DecodePool(prepared.loader, prepared.recipe.num_workers)
        )
        self._engine = ModelPool(prepared.recipe)
        self._has_claimed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._ending.close()

    def run(self, tasks: Sequence[Task]) -> Events:
        prepared = self._job
        lacking = {output for task in tasks for output in task.outputs if task.encodes(output)}
        needs_models = any(output.model for output in lacking)
        if needs_models and self._own_seat and not self._has_claimed:
            self._own_seat.wait_and_claim()
            self._ending.callback(self._own_seat.release)
            self._engine, self._has_claimed = ModelPool(prepared.recipe, self._own_seat.name), True
        with prepared.timings.timing("start_up"):
            size = size_of(prepared, tasks, self._engine, self._decoders)
            if prepared.recipe.check_room:
                require_room(prepared, size)
        rows = {
            output: size.columns[output].encoded for output in prepared.outputs if output in lacking
        }
        work = sum(task.source_bytes for task in tasks)

        if needs_models and not self._own_seat:
            with (
                ray_slots(prepared.recipe.ray)
                if prepared.recipe.ray
                else nullcontext(self._seats) as seats
            ):
                self._observer.work_found(work)
                yield from Fleet(prepared, seats, rows).run(tasks)
            return
        engine, choosing = self._engine, self._engine.seconds_choosing
        with prepared.timings.timing("start_up"):
            pace = engine.prepare(rows)
        self._observer.work_found(work)
        yield from run_pass(prepared, tasks, engine, self._decoders, pace)
        prepared.timings.add("start_up", engine.seconds_choosing - choosing)
        prepared.timings.take_in({}, engine.is_on_gpu, self._decoders.workers)

    @cached_property
    def _seats(self) -> list[LocalSlot]:
        return [] if self._job.recipe.ray else local_slots(self._job.recipe.devices)

    @property
    def _own_seat(self) -> LocalSlot | None:
        """A lone device needs no worker."""
        is_lone = len(self._seats) == 1 and self._seats[0].suits_this_process
        return self._seats[0] if is_lone else None
