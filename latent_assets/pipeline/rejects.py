"""Whether a source has so many rejects that it must not be published."""

from collections import Counter
from collections.abc import Mapping

from latent_assets.errors import abridge


class RejectTally:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._example: dict[str, str] = {}

    @property
    def total(self) -> int:
        return self._counts.total()

    def add(self, rejects: Mapping[str, str]) -> None:
        for key, reason in rejects.items():
            kind = reason.partition(":")[0]
            self._counts[kind] += 1
            self._example.setdefault(kind, key)

    def objection(self, samples: int, max_rejected: float) -> str | None:
        """Why these rejects, beside that many samples, stop a snapshot."""
        inputs = samples + self.total
        kinds = self._counts.most_common()
        reasons = abridge((f"{n:,} like {self._example[why]} ({why})" for why, n in kinds), 3)
        if not samples:
            cause = f"every sample was rejected: {reasons}" if inputs else "it holds no samples"
            return f"the source gives nothing to publish, as {cause}."
        if self.total / inputs > max_rejected:
            return (
                f"{self.total:,} of {inputs:,} samples are rejected, more than max_rejected "
                f"({max_rejected}) allows, so nothing is published: {reasons}. "
                "After a run, `latent-assets status --rejects` lists them. Mend the files, or "
                "raise max_rejected; what is encoded is kept."
            )
        return None
