"""Has glibc keep freed memory. Else the kernel hands out and zeroes each large tensor anew."""

import ctypes
import os
import platform

# The parameters of mallopt(3).
_SETTINGS = {
    -1: -1,  # M_TRIM_THRESHOLD: never
    -4: 0,  # M_MMAP_MAX
}


def keep_freed_memory() -> None:
    """Unless the user has tuned the allocator. Only the main thread's large blocks are kept."""
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        for parameter, value in _SETTINGS.items():
            ctypes.CDLL(None).mallopt(parameter, value)
