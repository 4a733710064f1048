"""This module stops this process's writes as a crash would: at one operation, and for good."""

import os
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

from latent_assets.store.local_files import NewLocalFile


class Crash(BaseException):
    pass


@contextmanager
def crashing_at(operation):
    """Crash at the operation with this number, and at every later one, so that nothing cleans up.

    The list that is yielded gets the operation's name if the crash came.
    """
    count, crashed, counting = 0, [], threading.RLock()

    def guarded(function, applies=lambda *_, **__: True, torn=lambda *_: None):
        def call(*arguments, **options):
            nonlocal count
            with counting:  # The threads that write the arrays crash at the same moment.
                if applies(*arguments, **options):
                    count += 1
                    if count == operation:
                        torn(*arguments)
                        crashed.append(function.__name__)
                    if count >= operation:
                        raise Crash
                return function(*arguments, **options)

        return call

    def write_half(file, pieces):
        data = b"".join(pieces)
        write(file, [data[: len(data) // 2]])

    write = NewLocalFile.write
    patches = [
        *(
            (os, name, guarded(getattr(os, name)))
            for name in ("mkdir", "link", "fsync", "unlink", "rmdir", "utime")
        ),
        (Path, "open", guarded(Path.open, lambda _, mode="r", *__, **___: "x" in mode)),
        (NewLocalFile, "write", guarded(write, torn=write_half)),
    ]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        try:
            yield crashed
        except Crash:
            assert crashed
