"""The tallies add up what many shards hold and how their models ran, for reports and snapshots."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latent_assets.conventions import is_partner
from latent_assets.errors import abridge, counted
from latent_assets.models import FormUsed, Usage
from latent_assets.pipeline.columns.table import STAGES
from latent_assets.pipeline.reports import ShardReport
from latent_assets.sources import NO_LABEL, rank_classes
from latent_assets.store import SampleTable

_DIFFERING_KEYS_KEPT = 3


def count_inputs(table: SampleTable) -> int:
    """Count the files that a shard has stored or rejected, to which `max_rejected` applies."""
    if table.clip_frames:
        return len({*table.files, *table.rejects})
    return len(table.keys) + len(table.rejects)


class SampleTally:
    """This tally counts the samples of the sample tables that it is given."""

    def __init__(self) -> None:
        self.samples = self.captioned = self.unlabelled = 0
        self._further_clips = 0
        """A video counts as one input, however many clips it gives beyond the first."""
        self.first_unlabelled: str | None = None
        self.buckets: Counter[str] = Counter()
        self.view_buckets: dict[str, Counter[str]] = defaultdict(Counter)
        self.would_differ: Counter[str] = Counter()
        """This counts, by reason, what `decode: corrected` or `downmix: true` would change."""
        self.differing_keys: list[str] = []
        """These are the first few of the samples that `would_differ` counts."""
        self.rejects: Counter[str] = Counter()
        self._first_reject: dict[str, str] = {}
        self.doubts: dict[str, str] = {}
        """Each rule about the layout has the warning of the first shard that set it off."""

    def add(self, table: SampleTable) -> None:
        self.samples += len(table.keys)
        self._further_clips += len(table.keys) + len(table.rejects) - count_inputs(table)
        self.captioned += sum(map(bool, table.captions))
        self.unlabelled += table.labels.count(NO_LABEL)
        if self.unlabelled and not self.first_unlabelled:
            self.first_unlabelled = table.keys[table.labels.index(NO_LABEL)]
        self.buckets += table.buckets
        for view in table.view_frames:
            if not is_partner(view):
                self.view_buckets[view] += table.of_view(view).buckets
        self.doubts = (table.doubts or {}) | self.doubts
        self.would_differ.update(table.would_differ.values())
        self.differing_keys = [*self.differing_keys, *table.would_differ][:_DIFFERING_KEYS_KEPT]
        for key, reason in table.rejects.items():
            cause = reason.partition(":")[0]
            self.rejects[cause] += 1
            # For a partner, the cause says only which one is unusable, and the rest says why.
            shown = reason if table.partner_hashes else cause
            self._first_reject.setdefault(cause, f"{key} ({shown})")

    def buckets_of_views(self) -> dict[str, dict[str, int]]:
        """Return the buckets of each further view that has any, with the fullest first."""
        return {view: dict(counts.most_common()) for view, counts in self.view_buckets.items()}

    def why_not_publishable(self, max_rejected: float) -> str | None:
        """Say why the samples cannot be published, if there are none or too many are rejected."""
        rejected, causes = self.rejects.total(), self.rejects.most_common()
        inputs = self.samples + rejected - self._further_clips
        reasons = abridge((f"{n:,} like {self._first_reject[why]}" for why, n in causes), 3)
        if not self.samples:
            cause = f"every sample was rejected: {reasons}" if inputs else "it holds no samples"
            return f"the source gives nothing to publish, as {cause}."
        if rejected / inputs > max_rejected:
            return (
                f"{rejected:,} of {inputs:,} samples are rejected, more than max_rejected "
                f"({max_rejected}) allows, so nothing is published: {reasons}. "
                "After a run, `latent-assets status --rejects` lists them. Mend the files, or "
                "raise max_rejected; what is encoded is kept."
            )
        return None


class ClassTally:
    """This tally finds the names of the classes, which may be spread over many shards."""

    def __init__(self, listed: Sequence[str]) -> None:
        """Start from the classes that the source's listing knows."""
        self._listed = listed
        self._ranked: dict[str, dict[str, int]] = {}
        self._stated: set[tuple[str, ...]] = set()
        self._numbered_key: str | None = None

    def add(self, shard: str, table: SampleTable) -> None:
        if table.ranked_classes:
            self._ranked[shard] = table.ranked_classes
        elif table.keys and max(table.labels) > NO_LABEL:
            self._numbered_key = self._numbered_key or table.keys[0]
        if table.stated_classes:
            self._stated.add(tuple(table.stated_classes))

    @property
    def names(self) -> list[str]:
        """Return the name of each label, or `[]` if the labels have no names that all agree on."""
        if self._ranked or self._listed:
            return rank_classes(
                self._listed, (name for some in self._ranked.values() for name in some)
            )
        return list(*self._stated) if len(self._stated) == 1 else []

    @property
    def ranks(self) -> dict[str, int]:
        """Return the label of each name."""
        return {name: label for label, name in enumerate(self.names)}

    def misranked_shards(self) -> list[str]:
        """Return the shards that ranked their classes without knowing those of other shards."""
        ranks = self.ranks.items()
        return [shard for shard, some in self._ranked.items() if not some.items() <= ranks]

    def doubts(self) -> dict[str, str]:
        if len(self._stated) > 1:
            finding = "The source's files list different classes, so a label has several meanings."
        elif self._ranked and self._numbered_key and not self._listed:
            finding = (
                f"Some labels are the ranks of names, but others, such as that of "
                f"{self._numbered_key}, are numbers from the source. Give a `label_map`, or set "
                "`labels.numbers` to false."
            )
        else:
            return {}
        return {"mixed-labels": finding}


class DuplicateTally:
    """This tally finds the samples whose bytes equal another's. It keeps 8 bytes for each."""

    def __init__(self) -> None:
        self._hashes: dict[str, NDArray[np.uint64]] = {}

    def add(self, shard: str, table: SampleTable) -> None:
        # Samples with one target and different partners are no duplicates.
        hashes = table.file_hashes if table.partner_hashes and table.file_hashes else table.hashes
        starts = bytes.fromhex("".join(content[:16] for content in hashes))
        self._hashes[shard] = np.frombuffer(starts, np.uint64)

    def count(self) -> int:
        """Return how many samples could go without any content being lost."""
        return len(self._repeats())

    def example(self) -> list[tuple[str, int]]:
        """Return the shard and the row of two equal samples."""
        repeated = self._repeats()[0]
        rows = ((shard, np.flatnonzero(some == repeated)) for shard, some in self._hashes.items())
        return list(islice(((shard, int(row)) for shard, found in rows for row in found), 2))

    def _repeats(self) -> NDArray[np.uint64]:
        ordered = np.concatenate([np.empty(0, np.uint64), *self._hashes.values()])
        ordered.sort()
        return ordered[1:][ordered[1:] == ordered[:-1]]  # type: ignore[no-any-return]


class UsageTally:
    """This tally collects the precisions and fast paths of the rows that models have computed."""

    def __init__(self) -> None:
        self._by_column: dict[str, Usage] = {}
        self.redone = 0
        """This many rows overflowed, and were computed again in float32."""

    def add(self, report: ShardReport, stages: Iterable[str] = STAGES) -> None:
        # One call of a model may fill several columns, and must not be counted twice.
        redone_by_call: Counter[object] = Counter()
        for producer in (column.producer for stage in stages for column in report.of_stage(stage)):
            name = producer.column.name
            if usage := report.usage.get(name):
                self._by_column[name] = self._by_column.get(name, Usage()).merge(usage)
                redone_by_call |= Counter({producer.model_call: usage.redone})
        self.redone += sum(redone_by_call.values())

    @property
    def forms(self) -> list[FormUsed]:
        return [form for form, _ in self._forms_and_columns()]

    def describe_forms(self) -> str:
        return "; ".join(form.describe() for form in self.forms)

    def describe(self) -> str | None:
        """Return the line for a run's log, or None if no model ran."""
        if not self._by_column:
            return None
        line = f"The run used {self.describe_forms()}."
        if self.redone:
            line += f" It redid {counted(self.redone, 'row')} in float32 after an overflow."
        return line

    def as_data(self) -> dict[str, Any]:
        """Return the keys of `run --json`, which docs/running.md describes."""
        forms = self._forms_and_columns()
        return {
            "precision": {name: usage.precision for name, usage in self._by_column.items()},
            "redone": self.redone,
            "forms": [form._asdict() | {"columns": columns} for form, columns in forms],
        }

    def _forms_and_columns(self) -> list[tuple[FormUsed, list[str]]]:
        """Return each execution mode with its columns, and the largest error on any device."""
        found: dict[FormUsed, tuple[FormUsed, list[str]]] = {}
        for name, usage in self._by_column.items():
            for form in usage.forms:
                key = form._replace(error=0.0)
                worst, columns = found.get(key, (form, []))
                worst = max(worst, form, key=lambda f: math.inf if f.error is None else f.error)
                found[key] = worst, columns if name in columns else [*columns, name]
        return list(found.values())
