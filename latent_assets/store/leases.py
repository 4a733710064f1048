"""Leases stop `gc` from racing with writers.

Each side creates its own lease file and only then looks for the other's, so at least one sees the
other. A writer that sees `gc` waits for it. A `gc` that sees a writer spares that writer's columns.
"""

import secrets
import socket
import threading
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Literal, Self

from latent_assets.errors import DamagedStoreError, StoreError, get_logger
from latent_assets.hashing import digest_bytes
from latent_assets.store.files import Files

logger = get_logger(__name__)

LEASE_PREFIX = ".lease-"
EXPIRY_SECONDS = 600
_RENEWAL_SECONDS = 30
_POLL_SECONDS = 0.2

Role = Literal["writer", "gc"]


class Lease:
    """A lease is a re-entrant context manager. `columns` are the groups that `gc` must skip."""

    def __init__(self, files: Files, role: Role, columns: Iterable[str] = ()) -> None:
        self._files, self._role = files, role
        # The lease of `gc` is an empty file, so that it can be made on a full disk.
        self._content = "\n".join(columns).encode()
        self._name = ""
        self._depth = 0
        self._ending = ExitStack()
        # On S3, concurrent renewals would invalidate each other's If-Match condition.
        self._renewing = threading.Lock()

    def __enter__(self) -> Self:
        if not self._depth:
            with ExitStack() as undo:
                self._take(undo)
                if self._role == "writer":
                    self._wait_for_gc()
                self._ending = undo.pop_all()
        self._depth += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._ending.close()

    def renew(self) -> None:
        """Renew the lease before a commit or a delete. Raise if it was removed as expired."""
        try:
            with self._renewing:
                self._files.touch(self._name)
        except FileNotFoundError:
            raise StoreError(
                f"{self._files.root} was moved or removed, or this process stalled so long that it "
                "was taken for dead. Run it again; finished shards are kept."
            ) from None

    def _take(self, undo: ExitStack) -> None:
        self._name = f"{LEASE_PREFIX}{self._role}-{_this_machine()}-{secrets.token_hex(8)}"
        lock = self._files.create_locked(self._name, self._content)
        undo.callback(self._remove)
        undo.enter_context(lock)
        ended = threading.Event()
        undo.callback(ended.set)
        threading.Thread(target=self._keep_alive, args=[ended], daemon=True).start()

    def _remove(self) -> None:
        # The lease expires anyway, and an error here must not hide the one that ended the work.
        with suppress(StoreError):
            self._files.remove(self._name)

    def _keep_alive(self, ended: threading.Event) -> None:
        while not ended.wait(_RENEWAL_SECONDS):
            with suppress(StoreError, OSError):
                self.renew()

    def _wait_for_gc(self) -> None:
        if live_leases(self._files, "gc", remove_dead=True):
            logger.info("Waiting for `gc` to finish with %s.", self._files.root)
            while live_leases(self._files, "gc", remove_dead=True):
                time.sleep(_POLL_SECONDS)


def live_leases(files: Files, role: Role, *, remove_dead: bool) -> list[list[str]]:
    """Return the columns of each live lease that has this role.

    `remove_dead` deletes dead leases of both roles. A stalled holder then fails when it renews.
    """
    found = []
    for name in files.children(""):
        if not name.startswith(LEASE_PREFIX):
            continue
        with suppress(FileNotFoundError, DamagedStoreError):  # The lease may have just ended.
            if not _is_live(files, name):
                if remove_dead:
                    files.remove(name)
            elif name.startswith(f"{LEASE_PREFIX}{role}-"):
                found.append(files.read(name).decode(errors="replace").splitlines())
    return found


def _is_live(files: Files, name: str) -> bool:
    is_locked = files.is_locked(name)
    # On some mounts locks are per machine, so an unlocked lease is surely dead only if it is local.
    if is_locked or (is_locked is False and f"-{_this_machine()}-" in name):
        return is_locked
    return time.time() - files.modified(name) < EXPIRY_SECONDS


@cache
def _this_machine() -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    except OSError:
        boot = b""
    return digest_bytes(boot + socket.gethostname().encode())[:16]
