"""This module keeps transformers quiet while it loads something, and explains its failures."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers

from latent_assets.errors import ModelError, first_line


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Wrap failures in ModelError, and silence warnings about unused decoder or vision weights."""
    logs: Any = transformers.logging
    verbosity, has_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield
    except Exception as error:  # Each file format has error types of its own.
        cause = first_line(error)
        raise ModelError(f"transformers cannot load {name} ({cause}). Fetch it again.") from error
    finally:
        logs.set_verbosity(verbosity)
        if has_bars:
            logs.enable_progress_bar()
