"""A modality is a kind of sample, such as images or audio. This module says what each one offers.

A modality names the files that are samples, the loader that turns their bytes into arrays, and the
views of those arrays that the models encode. `table.py` lists the modalities.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO, ClassVar, NamedTuple, Protocol

from numpy.typing import NDArray

from latent_assets.conventions import MAIN_VIEW, Conventions, partner_name
from latent_assets.errors import UnreadableError
from latent_assets.sources import FileTypes, Listing

Arrays = dict[str, NDArray[Any]]
"""The models' input is under `INPUT`, and an imported column is under the column's name."""
INPUT = "input"


class CropBox(NamedTuple):
    """A crop box says where a crop lies in the resized image, as SDXL's conditioning takes it."""

    original_height: int
    original_width: int
    height: int
    width: int
    top: int
    left: int
    right: int
    """This is the crop's distance from the right edge, which becomes `left` when mirrored."""


class Decoded(NamedTuple):
    """A loader returns the arrays of a sample, and the facts that its sample table records."""

    arrays: Arrays
    would_differ: str | None = None
    """This text says why `decode: corrected` or `downmix: true` would give other arrays."""
    frame: CropBox | None = None
    """Only an image in an aspect bucket has a crop box."""


class Loader(Protocol):
    """A loader turns a sample's bytes into arrays, and is pickled for the decode workers."""

    @property
    def samples_per_call(self) -> int:
        """Return how many samples a worker is given at once."""

    @property
    def criteria(self) -> str:
        """Return a text that changes whenever an accepted file might now be rejected.

        Sample tables hold this text, so its wording is part of the store's format.
        """

    @property
    def partners(self) -> tuple[str, ...]:
        """Return the names of the inputs that are read from further files of each sample."""
        return ()

    def accepts_what_passed(self, criteria: str) -> bool:
        """Tell whether this loader accepts every file that passed the earlier `criteria`."""
        return criteria == self.criteria

    def decoders(self) -> str:
        """Return a text that changes whenever a rejected file might now be accepted."""

    def load(self, *files: bytes) -> Decoded:
        """Decode the files of one sample, or raise `UnreadableError` to reject it."""

    def load_views(self, *files: bytes, views: Collection[str] | None = None) -> dict[str, Decoded]:
        """Decode one sample for each of the recipe's views, or only for `views`.

        The sample's file is followed by those of `partners`. A loader of a recipe with controls or
        a mask returns those too, under the names of their inputs, which `views` may also hold.
        """
        return {MAIN_VIEW: self.load(*files)}

    def clip_seconds(self, arrays: Arrays) -> float | None:
        """Return the length of a loaded sample, if it is a clip."""
        return None


class Clip(NamedTuple):
    """A clip's array has the shape (frames, height, width, 3), in uint8."""

    decoded: Decoded
    start: int | None
    """The clip starts at this frame, counted at the recipe's `fps`. An image has no start."""
    clips_in_file: int = 1


class ClipLoader(Loader):
    """A clip loader takes an open file in the place of its bytes, and may find several samples."""

    @abstractmethod
    def clips(self, file: BinaryIO, key: str, without_pixels: bool = False) -> Iterator[Clip]:
        """Yield the file's clips by their start, or raise `UnreadableError` to reject the rest.

        `without_pixels` asks only for each clip's start, length and crop box, which is quick.
        """


@contextmanager
def naming_the_partner(input_name: str) -> Iterator[None]:
    """Say in the reason for a rejection that the fault is a partner's."""
    try:
        yield
    except UnreadableError as reason:
        raise UnreadableError(f"its {partner_name(input_name)} is unusable: {reason}") from None


class View(NamedTuple):
    """A `View` shows a recipe's view to the models in one orientation, either plain or mirrored.

    Each model has one column for each `View`.
    """

    name: str
    """The plain orientation has the empty name, and the mirrored one is called `flip`."""
    settings: dict[str, Any]
    """These settings decide what the model sees, so they enter the column's fingerprint."""
    conventions: Conventions
    array: str = INPUT
    """The view starts from the loader's array of this name."""
    is_mirrored: bool = False

    def column_name(self, stem: str) -> str:
        return f"{stem}_{self.name}" if self.name else stem

    def of_batch(self, batch: Any) -> Any:
        """Return this view of a torch batch that is already on its device."""
        return batch.flip(-1) if self.is_mirrored else batch


class Display(NamedTuple):
    """A display draws samples for a preview, as (H, W, 3) or (H, W) with values from 0 to 1."""

    of_input: Callable[[NDArray[Any]], NDArray[Any]]
    of_decoded: Callable[[NDArray[Any]], NDArray[Any]]
    latent_steps: int | None = None
    """Only this many steps from the start of a sequence are decoded and shown."""


class Modality(ABC):
    """A modality is built from the recipe of one view.

    Each `vae` argument is the moments' conventions, which are empty if the recipe has no VAE.
    """

    is_imported: ClassVar[bool] = False
    """An imported source holds finished moments, and no VAE runs."""
    file_types: FileTypes
    one_sample: str
    """Messages call a single sample by this name, such as "an image"."""
    image_size: int | None
    """This is the side length of a square crop, or None if the samples are sequences."""
    pixels_per_sample: int
    """A sample takes about as much of a device's memory as an image with this many pixels."""
    usual_shapes: int = 1
    """A dataset's batches usually come in about this many shapes."""

    @abstractmethod
    def loader(self, listing: Listing | None, vae: Conventions) -> Loader: ...

    @abstractmethod
    def views(self, vae: Conventions) -> list[View]:
        """Return the orientations that the recipe asks for. The plain one comes first."""

    @abstractmethod
    def display(self, vae: Conventions) -> Display: ...

    def latent_steps(self, arrays: Arrays, vae: Conventions) -> int:
        """Return the sequence length of a sample's moments, or 0 if they are not a sequence."""
        return 0

    def report_differences(
        self, counts: Mapping[str, int], keys: Sequence[str], samples: int
    ) -> None:
        """Warn of the samples for which the loader gave `would_differ`, or refuse to publish them.

        `counts` has their number for each reason, and `keys` names a few of them. `samples` is the
        number of all samples.
        """
        return

    def check_source(self, listing: Listing, vae: Conventions) -> None:
        """Raise an error if the source does not fit the recipe. The default checks nothing."""
        return


def describe_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{reason}: {count:,}" for reason, count in counts.items())
