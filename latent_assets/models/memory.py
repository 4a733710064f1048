"""Halves a batch for which there is too little memory, and remembers the size that fitted."""

import logging
import re
from collections.abc import Callable, Sequence
from typing import TypeVar

from latent_assets.errors import ModelError

logger = logging.getLogger(__name__)

T = TypeVar("T")

# torch's own allocator has an exception class. Those of CUDA, its libraries and the CPU have not.
# Where no plan of cuDNN's has room for its workspace, torch says that it found no engine.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|ALLOC(ATION)?_FAILED|can't allocate memory|unable to find an engine"
)


def is_out_of_memory(error: Exception) -> bool:
    is_of_that_class = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return is_of_that_class or bool(_OUT_OF_MEMORY.search(str(error)))


class BatchLimit:
    def __init__(self, size: int | None = None) -> None:
        self.size = size

    def halve(self, failed: int) -> None:
        self.size = min(failed // 2, self.size or failed)
        logger.warning("Out of memory with a batch of %d; trying %d.", failed, self.size)

    def in_parts(self, work: Callable[[slice], T], keys: Sequence[str]) -> list[T]:
        """Do the work on as few consecutive parts of the batch as fit."""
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
                    cause = str(error).partition("\n")[0][:100] or type(error).__name__
                    raise ModelError(
                        f"there is too little memory to encode even {keys[start]} alone ({cause}). "
                        "End what else uses the device, or lower `precision`, image.size or "
                        "audio.max_seconds."
                    ) from None
                self.halve(size)
        return results
