"""This module keeps library calls from changing the global state of the host (calling) program.

A call needs a few process-wide settings, and Dagster and torch change others. All are restored when
the call ends. If the host has no logging of its own, this module prints the call's messages.
"""

import logging
import os
import re
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from rich.console import Console
from rich.text import Text

from latent_assets.errors import printable
from latent_assets.remote.telemetry import TELEMETRY_OFF, turn_off_telemetry

# A file's name may look like rich's markup. In a notebook too, this console writes plain text.
stderr = Console(markup=False, emoji=False, highlight=False, stderr=True, force_jupyter=False)

_logger = logging.getLogger("latent_assets")
_VARIABLES_SET_BY_A_RUN = (*TELEMETRY_OFF, "TORCHINDUCTOR_CACHE_DIR")
_MEASURED_ERROR = re.compile(r"(?<= )\d\.\de[-+]\d+\b")

# Concurrent calls share the settings. The first call applies them, and the last one reverts them.
_lock = threading.Lock()
_calls_in_progress = 0
_undo = ExitStack()


@contextmanager
def temporary_settings(shows_notes: bool = False) -> Iterator[None]:
    """Run a call of the library with telemetry off, and then restore the host's settings.

    If the host has not configured logging, warnings go to standard error. With `shows_notes`, so do
    messages such as "Compiling ...", which explain why a progress bar stands still.
    """
    global _calls_in_progress
    # Dagster treats SIGTERM as Ctrl-C during a run, and never puts the old handler back.
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with _lock:
            _calls_in_progress += 1
            if _calls_in_progress == 1:
                _change_settings(shows_notes)
        yield
    finally:
        with _lock:
            _calls_in_progress -= 1
            if not _calls_in_progress:
                _undo.close()
        if threading.current_thread() is threading.main_thread() and handler is not None:
            signal.signal(signal.SIGTERM, handler)


def _change_settings(shows_notes: bool) -> None:
    for name in _VARIABLES_SET_BY_A_RUN:
        if name in os.environ:
            _undo.callback(os.environ.update, {name: os.environ[name]})
        else:
            _undo.callback(os.environ.pop, name, None)
    turn_off_telemetry()
    _undo.enter_context(warnings.catch_warnings())
    # Importing huggingface_hub causes this harmless warning in a notebook that lacks ipywidgets.
    warnings.filterwarnings("ignore", "IProgress not found")
    if not _logger.hasHandlers():
        level = _logger.level or (logging.INFO if shows_notes else logging.WARNING)
        _undo.enter_context(logging_to_stderr(level))


def say(console: Console, text: str, style: str = "", label: str = "") -> None:
    """Print a text without wrapping its lines, so that a path or a command can be copied."""
    console.print(Text(label + printable(text), style), soft_wrap=True)


@contextmanager
def logging_to_stderr(level: int) -> Iterator[None]:
    """Show the package's log messages of this level and above, for the length of the block."""
    handler, previous_level = _OncePerMessage(), _logger.level
    _logger.setLevel(level)
    _logger.addHandler(handler)
    try:
        yield
    finally:
        _logger.removeHandler(handler)
        _logger.setLevel(previous_level)


class _OncePerMessage(logging.Handler):
    """This handler shows each message once, although a run may read a shard several times."""

    def __init__(self) -> None:
        super().__init__()
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        # Each device measures a slightly different model error, so deduplication ignores it.
        gist = _MEASURED_ERROR.sub("", message)
        if gist in self._shown:
            return
        self._shown.add(gist)
        if record.levelno >= logging.WARNING:
            say(stderr, message, "yellow", label="warning: ")
        else:
            say(stderr, message)
