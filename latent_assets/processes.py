"""This module starts child processes that exchange pickles with their parent.

Each child has its own socket, so when either side dies, the other reads EOF. The usual process
pools share one pipe, and deadlock if a worker is killed while writing to it.
"""

import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

_MESSAGE_BYTES = 4 * 2**20
_SECONDS_TO_DIE = 5


class DiedError(Exception):
    """The other process has exited. In the parent, `exit_code` is the child's exit code."""

    def __init__(self, exit_code: int | None = None) -> None:
        super().__init__(exit_code)
        self.exit_code = exit_code


class Channel:
    """A channel is one end of the socket, and raises `DiedError` once the other end has gone."""

    def __init__(self, end: socket.socket) -> None:
        self._inward, self._outward = end.makefile("rb"), end.makefile("wb")

    @staticmethod
    def to_parent() -> "Channel":
        return Channel(socket.socket(fileno=os.dup(sys.stdin.fileno())))

    def send(self, message: object) -> None:
        try:
            pickle.dump(message, self._outward, pickle.HIGHEST_PROTOCOL)
            self._outward.flush()
        except OSError:
            raise self._death() from None

    def receive(self) -> Any:
        try:
            return pickle.load(self._inward)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise self._death() from None

    def _death(self) -> DiedError:
        return DiedError()


class Process(Channel):
    """The child runs the function `serve` of the given module."""

    def __init__(self, module: str, environment: Mapping[str, str]) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            # The send buffer fits a whole reply, so the child seldom blocks while writing one.
            with suppress(OSError):
                theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _MESSAGE_BYTES)
            super().__init__(ours)
            self._process = subprocess.Popen(
                [sys.executable, "-Pc", f"import {module} as m; m.serve()"],
                stdin=theirs.fileno(),
                stdout=2,  # What a user's model prints must not mix with the output of `--json`.
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment},
                process_group=0,  # Only the parent gets Ctrl-C.
            )

    def kill(self) -> None:
        """Kill the child. Any thread may call this to unblock a thread that waits for the child."""
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self._inward.close()
        with suppress(OSError):  # A message may be left unsent.
            self._outward.close()

    def _death(self) -> DiedError:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_DIE)
        self.kill()
        return DiedError(self._process.wait())
