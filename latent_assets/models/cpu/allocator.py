"""Has glibc keep freed memory. Else the kernel hands out and zeroes each large tensor anew."""

import ctypes
import os
import platform

# The parameters of mallopt(3).
_SETTINGS = {
    -1: -1,  # M_TRIM_THRESHOLD: never
    -2: 64 * 2**20,  # M_TOP_PAD: with this much, a thread's own heaps are kept too
    -4: 0,  # M_MMAP_MAX
    -8: 1,  # M_ARENA_MAX: only the main arena takes blocks of over 64 MB
}


def keep_freed_memory() -> None:
    """For the whole process, unless the user has tuned the allocator. Call it before threads."""
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        for parameter, value in _SETTINGS.items():
            ctypes.CDLL(None).mallopt(parameter, value)
