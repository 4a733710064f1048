"""This module holds the process-wide performance settings.

A setting that cannot be undone applies only if `LATENT_ASSETS_TUNE_PROCESS` is 1, as it is in our
own commands and workers. A notebook or a team's Dagster process is left as it is.
"""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_TUNING = "LATENT_ASSETS_TUNE_PROCESS"
# With Python's default of 10, full garbage collections add a second to importing the models.
_COLLECTIONS_BEFORE_A_FULL_ONE = 300
_COMPILER_CACHE = "TORCHINDUCTOR_CACHE_DIR"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # mallopt(3) defines these.
# glibc cannot report its settings, and raises its thresholds to these values by itself once a
# process has freed large blocks. After the first call of mallopt, glibc stops adjusting them.
_USUAL_MALLOC_SETTINGS = {_M_TRIM_THRESHOLD: 2**26, _M_MMAP_THRESHOLD: 2**25, _M_MMAP_MAX: 2**16}


def allow_tuning() -> None:
    """Declare that this process and its children exist only to run this package."""
    os.environ.setdefault(_TUNING, "1")
    if may_tune():
        gc.set_threshold(*gc.get_threshold()[:2], _COLLECTIONS_BEFORE_A_FULL_ONE)


def cache_folder(name: str) -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(caches, "latent-assets", name)


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Stop glibc from releasing freed memory, which the kernel would have to zero again on reuse.

    This affects only the main thread's large allocations. A user's malloc settings take precedence.
    """
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if is_tuned or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    libc.mallopt(_M_MMAP_MAX, 0)
    try:
        yield
    finally:
        for parameter, value in _USUAL_MALLOC_SETTINGS.items():
            libc.mallopt(parameter, value)
        libc.malloc_trim(0)


def keep_compiled_code() -> None:
    """Move torch's compile cache out of the temp folder, which may not outlive a reboot or job."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # Importing the compiler sets the variable, so its presence does not show a user's choice.
    if may_tune() and os.environ.get(_COMPILER_CACHE) in (None, default_cache_dir()):
        folder = cache_folder("compiled")
        with suppress(OSError):  # The home directory may be missing or read-only.
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                os.environ[_COMPILER_CACHE] = str(folder)


def may_tune() -> bool:
    return os.environ.get(_TUNING) == "1"
