"""This module halves a batch that runs out of memory, and remembers the size that fitted."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from latent_assets.errors import ModelError, first_line, get_logger, is_out_of_memory

logger = get_logger(__name__)

T = TypeVar("T")


class BatchLimit:
    def __init__(self, size: int | None = None) -> None:
        self.size = size

    def in_parts(self, work: Callable[[slice], T], keys: Sequence[str]) -> list[T]:
        """Call `work` on consecutive slices of the batch, halving their size when out of memory."""
        results, start = [], 0
        while start < len(keys):
            size = min(self.size or len(keys), len(keys) - start)
            try:
                results.append(work(slice(start, start + size)))
                start += size
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if size == 1:
                    cause = first_line(error)[:100] or type(error).__name__
                    raise ModelError(
                        f"there is too little memory to encode even {keys[start]} alone ({cause}). "
                        "End what else uses the device, or lower `precision`, image.size or "
                        "audio.max_seconds. For video, lower video.size or video.frames, or set "
                        "`vae.tiling: true`, which changes the values."
                    ) from None
                self.size = size // 2
                logger.warning("Out of memory with a batch of %d; trying %d.", size, self.size)
        return results
