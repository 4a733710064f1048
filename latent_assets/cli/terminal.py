"""This module turns a command's outcome, or its interruption, into output and an exit code."""

import io
import json
import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import typer

from latent_assets.api.host import logging_to_stderr, say, stderr
from latent_assets.errors import ExportError, LatentAssetsError, RecipeError

FAILED = 1
WRONG_CALL = 2


@contextmanager
def reporting(as_json: bool = False, **result: Any) -> Iterator[dict[str, Any]]:
    """Show the log, and turn an error that the user can mend into a message and an exit code.

    The body fills in the dictionary, which starts as `result`. With `as_json`, the dictionary is
    printed however the body ends.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A character that the locale's encoding lacks becomes an escape, as it does on stderr.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # Libraries such as Ray print notices, which would spoil the JSON.
        with (
            logging_to_stderr(logging.INFO),
            redirect_stdout(sys.stderr if as_json else sys.stdout),
        ):
            yield result
    except BaseException as error:
        if "report" in vars(error):  # A run that stops has counted what it finished.
            result |= vars(error)["report"].as_dict()
        if not isinstance(error, LatentAssetsError | OSError | KeyboardInterrupt):
            raise
        result["error"] = str(error) or "interrupted. What was finished is kept."
        say(stderr, result["error"], "red", label="error: ")
        raise typer.Exit(WRONG_CALL if isinstance(error, RecipeError) else FAILED) from None
    finally:
        if as_json:
            print(json.dumps(result))


@contextmanager
def sigterm_as_interrupt() -> Iterator[None]:
    """Let a scheduler's SIGTERM remove an unfinished export, as Ctrl-C does."""

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second signal would stop the removal.
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    except KeyboardInterrupt:
        raise ExportError("interrupted, so nothing was exported.") from None
    finally:
        signal.signal(signal.SIGTERM, previous)
