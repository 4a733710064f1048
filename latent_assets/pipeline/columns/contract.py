"""This module says what a column producer is given, and what it hands to the writer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from latent_assets.conventions import Conventions
from latent_assets.hashing import digest_json
from latent_assets.models import Description, Usage
from latent_assets.pipeline.columns.model_pool import ModelPool
from latent_assets.pipeline.stages.decode import LoadedSample
from latent_assets.recipe import Precision
from latent_assets.store import Column, ColumnWriter, EarlierRows

if TYPE_CHECKING:
    from latent_assets.models.runner import Runner

Stage = Literal["vae_moments", "encoder_features", "text_embeddings"]
"""A stage is a group of columns that one Dagster asset stands for."""


@dataclass
class Batch:
    """A batch holds rows of one shard in rising order, all of samples or all of captions."""

    earlier: "dict[ColumnProducer, EarlierRows]"
    """The batch is for these columns. Each has the stored rows that it can carry over."""
    rows: list[int] = field(default_factory=list)
    """These are the rows' numbers in the shard's sample table."""
    hashes: list[str] = field(default_factory=list)
    """Each row is tied to the hash of its input, which is a file's bytes or a caption."""
    lacking: list[LoadedSample] = field(default_factory=list)
    """Some column lacks these rows. They have one shape, as padding would change their values."""
    bytes: int = 0
    """The arrays of the lacking rows take this much memory."""
    share: float = 0.0
    """The rows make up this share of the shard's bytes."""
    ends_with_extra_row: bool = False
    """If this is set, the last row belongs to no sample. It is the empty caption's."""
    shared: dict[Hashable, Any] = field(default_factory=dict)
    """A producer leaves here what the others can use too, such as a copy on the device."""

    def add(self, row: int, sample: LoadedSample) -> None:
        self.rows.append(row)
        self.hashes.append(sample.hash)
        self.share += sample.share
        if self._is_lacking(sample):
            self.lacking.append(sample)
            self.bytes += sum(array.nbytes for array in (sample.arrays or {}).values())

    def fits(self, sample: LoadedSample) -> bool:
        """Tell whether the sample can join, since all lacking rows must have one shape."""
        if not (self.lacking and self._is_lacking(sample)):
            return True
        return sample.shapes == self.lacking[0].shapes

    def lacking_in(self, producer: "ColumnProducer") -> list[LoadedSample]:
        return [sample for sample in self.lacking if sample.hash not in self.earlier[producer]]

    def _is_lacking(self, sample: LoadedSample) -> bool:
        return not all(sample.hash in rows for rows in self.earlier.values())


class ComputedRows(NamedTuple):
    """One column's rows of a batch are ready for the writer."""

    append_to: Callable[[ColumnWriter], int]
    """This appends the new and the carried rows, and returns how many of them were new."""
    usage: Usage
    seconds: float
    """The device was busy with them for this long."""


PendingRows = Callable[[], ComputedRows]
"""This function waits for the device, and is called by the writer."""


@dataclass(frozen=True, eq=False)
class ColumnProducer(ABC):
    """A producer computes the rows of one column. Making one loads no model."""

    reads_captions: ClassVar[bool] = False
    """If this is set, the input is each sample's caption. Otherwise it is the decoded sample."""
    runs_a_model: ClassVar[bool] = True

    column: Column
    stage: Stage
    description: Description
    precision: Precision
    """The column's new rows are to be computed in this precision."""

    @abstractmethod
    def start(self, batch: Batch, models: ModelPool) -> PendingRows:
        """Queue the work for the rows that the column lacks, without waiting for the device."""

    def load(self, models: ModelPool) -> "Runner | None":
        """Load the model. Return its runner if that takes batches of the pass's own size."""
        return None

    def sample_shape(self, models: ModelPool) -> tuple[int | None, ...]:
        """Return the shape of one row, with None for the length of a sequence."""
        assert self.description.shape
        return self.description.shape

    def usual_length(self) -> int | None:
        """Return a guess at a row's length, if that does not follow from the samples' own."""
        return None

    @property
    def model_call(self) -> Hashable:
        """Columns that one call of a model fills together have the same value here."""
        return self


def describe_column(
    name: str,
    settings: dict[str, Any],
    conventions: Conventions,
    description: Description,
    statistics: str,
) -> Column:
    """Return a column's record. `settings` is all that decides its values, with its `storage`."""
    return Column(
        name=name,
        fingerprint=digest_json(settings),
        settings=settings,
        conventions=conventions | description.conventions,
        dtype=settings["storage"],
        dimensions=list(description.dimensions),
        sequence_axis=description.sequence_axis,
        statistics=statistics,
    )
