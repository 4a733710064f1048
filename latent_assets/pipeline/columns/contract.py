"""This module says what a column producer is given, and what it hands to the writer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

from latent_assets.conventions import MAIN_VIEW
from latent_assets.hashing import digest_json
from latent_assets.media import View
from latent_assets.media.loading import LoadedSample
from latent_assets.models import Description, Usage
from latent_assets.pipeline.columns.model_pool import ModelPool
from latent_assets.recipe import Precision
from latent_assets.store import Column, ColumnWriter, EarlierRows

if TYPE_CHECKING:
    from latent_assets.models.runner import Runner

Stage = Literal[
    "vae_moments", "encoder_features", "text_embeddings", "control_moments", "loss_masks"
]
"""A stage is a group of columns that one Dagster asset stands for."""


@dataclass
class Batch:
    """A batch holds rows of one sample table in ascending order, as either samples or captions.

    A batch has one input, such as a view or a control, and fills only the columns of that input.
    """

    earlier: "dict[ColumnProducer, EarlierRows]"
    """This maps each column that the batch fills to the stored rows that it can carry over."""
    rows: list[int] = field(default_factory=list)
    hashes: list[str] = field(default_factory=list)
    """This list has the hash of each row's input, which is a file's bytes or a caption."""
    lacking: list[LoadedSample] = field(default_factory=list)
    """Some column must compute these samples. They share a shape, as padding would alter values."""
    bytes: int = 0
    """The arrays of the lacking rows take this much memory."""
    share: float = 0.0
    """The rows make up this share of the shard's bytes."""
    empty_caption_row: int | None = None
    """In a batch of captions, the extra rows start with this one, as in `SampleTable.text_rows`."""
    repeats_samples: bool = False
    """The batches of another input have the same samples, and count them as progress."""
    shared: dict[Hashable, Any] = field(default_factory=dict)
    """Producers cache shared intermediate results here, such as the inputs' copy on the device."""

    @property
    def samples(self) -> int:
        """Count the samples for the progress bar, which leaves out a text column's extra rows."""
        if self.repeats_samples:
            return 0
        if self.empty_caption_row is None:
            return len(self.rows)
        return sum(row < self.empty_caption_row for row in self.rows)

    def add(self, row: int, sample: LoadedSample) -> None:
        self.rows.append(row)
        self.hashes.append(sample.hash)
        if not self.repeats_samples:
            self.share += sample.share
        if self._is_lacking(sample):
            self.lacking.append(sample)
            self.bytes += sum(array.nbytes for array in sample.arrays.values())

    def fits(self, sample: LoadedSample) -> bool:
        """Tell whether the sample can join, since all lacking rows must have one shape."""
        is_alike = not self.lacking or sample.shapes == self.lacking[0].shapes
        return is_alike or not self._is_lacking(sample)

    def lacking_in(self, *producers: "ColumnProducer") -> list[LoadedSample]:
        """Return the samples that any of these columns lacks."""
        columns = [self.earlier[producer] for producer in producers]
        return [each for each in self.lacking if not all(each.hash in rows for rows in columns)]

    def _is_lacking(self, sample: LoadedSample) -> bool:
        return not all(sample.hash in rows for rows in self.earlier.values())


class ComputedRows(NamedTuple):
    """One column's rows of a batch are ready for the writer."""

    append_to: Callable[[ColumnWriter], int]
    """This function appends the new and the carried rows, and returns how many were new."""
    usage: Usage = Usage()
    seconds: float = 0.0
    """The device was busy with the rows for this long."""


PendingRows = Callable[[], ComputedRows]
"""This function waits for the device, and is called by the writer."""


@dataclass(frozen=True, eq=False)
class ColumnProducer(ABC):
    """A producer computes the rows of one column. Making one loads no model."""

    reads_captions: ClassVar[bool] = False
    """A producer's input is either each sample's caption, or the decoded sample."""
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
        """Load the model, and return its runner if the pass's batch size applies to it."""
        return None

    def sample_shape(self, models: ModelPool) -> tuple[int | None, ...]:
        """Return the shape of one row, with None for the length of a sequence."""
        assert self.description.shape
        return self.description.shape

    def usual_length(self) -> int | None:
        """Estimate a row's length, if it varies independently of the sample's, as for captions."""
        return None

    @property
    def follows_sample_length(self) -> bool:
        """Tell whether a row's length follows from its sample's, as a clip's moments do."""
        return self.column.sequence_axis is not None and not self.reads_captions

    @property
    def model_call(self) -> Hashable:
        """Return a key that is shared by all columns that a single model call fills."""
        return self


def moments_of(producers: Sequence[ColumnProducer], view: str = MAIN_VIEW) -> Column | None:
    """Return a view's moments, which come before the mirrored ones, or None without a VAE."""
    columns = (producer.column for producer in producers)
    return next((each for each in columns if (each.kind, each.view) == ("moments", view)), None)


def describe_column(
    name: str,
    statistics: str,
    settings: dict[str, Any],
    description: Description,
    view: View | None,
) -> Column:
    """Return a column's record. `settings` must hold `storage` and all that affects the values."""
    return Column(
        name=name,
        fingerprint=digest_json(settings),
        settings=settings,
        conventions=(view.conventions if view else {}) | description.conventions,
        dtype=settings["storage"],
        dimensions=list(description.dimensions),
        sequence_axis=description.sequence_axis,
        statistics=statistics,
    )
