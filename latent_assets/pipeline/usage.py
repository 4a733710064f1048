"""Sums up how the models ran, over any number of shards and devices."""

import math
from collections.abc import Iterable
from typing import Any

from latent_assets.models import FormUsed, Usage
from latent_assets.pipeline.columns.contract import Stage
from latent_assets.pipeline.columns.table import STAGES
from latent_assets.pipeline.reports import ShardReport


class UsageTally:
    """It counts only the rows that a model computed in this call."""

    def __init__(self) -> None:
        self._by_column: dict[str, Usage] = {}
        self.redone = 0
        """This many rows overflowed, and were computed again in float32."""

    def add(self, report: ShardReport, stages: Iterable[Stage] = STAGES) -> None:
        # A text encoder fills its two columns in one call, which must not be counted twice.
        redone_by_call: dict[object, int] = {}
        for producer in (column.producer for stage in stages for column in report.of_stage(stage)):
            name = producer.column.name
            if usage := report.usage.get(name):
                self._by_column[name] = self._by_column.get(name, Usage()).merge(usage)
                redone_by_call[producer.model_call] = usage.redone
        self.redone += sum(redone_by_call.values())

    @property
    def forms(self) -> list[FormUsed]:
        """Each device measures a form on its own samples, and the worst result stands for all."""
        alike: dict[FormUsed, list[FormUsed]] = {}
        for usage in self._by_column.values():
            for form in usage.forms:
                alike.setdefault(_without_error(form), []).append(form)
        return [max(measured, key=_distance) for measured in alike.values()]

    def describe_forms(self) -> str:
        return "; ".join(form.describe() for form in self.forms)

    def describe(self) -> str | None:
        """Return the line for a run's log, or None if no model ran."""
        if not self._by_column:
            return None
        line = f"The run used {self.describe_forms()}."
        if self.redone:
            rows = "1 row" if self.redone == 1 else f"{self.redone:,} rows"
            line += f" It redid {rows} in float32 after an overflow."
        return line

    def as_data(self) -> dict[str, Any]:
        """Return the keys of `run --json`, which docs/running.md describes."""
        return {
            "precision": {name: usage.precision for name, usage in self._by_column.items()},
            "redone": self.redone,
            "forms": [form._asdict() | {"columns": self._columns_of(form)} for form in self.forms],
        }

    def _columns_of(self, form: FormUsed) -> list[str]:
        return [
            name
            for name, usage in self._by_column.items()
            if _without_error(form) in map(_without_error, usage.forms)
        ]


def _without_error(form: FormUsed) -> FormUsed:
    return form._replace(error=0.0)


def _distance(form: FormUsed) -> float:
    return math.inf if form.error is None else form.error
