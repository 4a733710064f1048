"""This module decides where a pass runs: in this process, on several devices, or on Ray."""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from functools import cached_property

from latent_assets.pipeline.columns.contract import ColumnProducer
from latent_assets.pipeline.columns.model_pool import ModelPool
from latent_assets.pipeline.columns.passes import in_passes
from latent_assets.pipeline.estimate.sizing import SizeEstimate
from latent_assets.pipeline.fleet import Fleet, LocalSlot, local_slots, ray_slots
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.reports import Observer
from latent_assets.pipeline.shard_state import Task, WriteTask
from latent_assets.pipeline.stages.decode import DecodePool
from latent_assets.pipeline.stages.overlap import Events, run_pass


class Placement(ExitStack):
    """A placement keeps a run's device, models and decode pool from one pass to the next.

    A pass that needs no model stays in this process, and takes no device.
    """

    def __init__(self, prepared: PreparedRecipe, observer: Observer) -> None:
        super().__init__()
        self._prepared = prepared
        self._observer = observer
        self._pool = self.enter_context(DecodePool(prepared.loader, prepared.recipe.num_workers))
        self._models = ModelPool(prepared.recipe)
        self._loaded: set[ColumnProducer] = set()
        """The pool holds the models of these columns."""
        self._has_claimed = False

    def run(self, tasks: Sequence[Task], all_writes: Sequence[WriteTask]) -> Events:
        """Run one pass, if the disk has room for `all_writes`, which may take further passes."""
        prepared, recipe, timings = self._prepared, self._prepared.recipe, self._prepared.timings
        writes = [task for task in tasks if isinstance(task, WriteTask)]
        lacking = {p for task in writes for p in task.producers if task.encodes(p)}
        needs_workers = False
        if any(producer.runs_a_model for producer in lacking):
            # A lone device needs no worker.
            needs_workers = len(self._slots) != 1 or not self._slots[0].suits_this_process
            if not (needs_workers or self._has_claimed):
                self.enter_context(self._slots[0].claimed())
                self._models, self._has_claimed = ModelPool(recipe, self._slots[0].name), True
        with timings.timing("start_up"):
            size = SizeEstimate(prepared, all_writes, self._models, self._pool)
            if recipe.check_room:
                size.require_room()
        rows = {p: size.columns[p].encoded for p in prepared.producers if p in lacking}
        work = sum(task.stamp.source_bytes for task in tasks)

        if needs_workers:
            with ray_slots(recipe.ray) if recipe.ray else nullcontext(self._slots) as slots:
                self._observer.work_found(work)
                yield from Fleet(prepared, slots, rows).run(writes)
            return
        if len(in_passes([*self._loaded, *rows])) > 1:
            self._models.unload()
            self._loaded.clear()
        self._loaded.update(rows)
        models, choosing = self._models, self._models.seconds_choosing
        with timings.timing("start_up"):
            models.load(rows)
        self._observer.work_found(work)
        yield from run_pass(prepared, tasks, models, self._pool)
        timings.add("start_up", models.seconds_choosing - choosing)
        timings.is_on_gpu |= models.is_on_gpu
        timings.decode_workers = self._pool.workers

    @cached_property
    def _slots(self) -> list[LocalSlot]:
        return [] if self._prepared.recipe.ray else local_slots(self._prepared.recipe.devices)
