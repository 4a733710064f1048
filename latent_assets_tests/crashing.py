"""Stops this process's writes as a crash would: at one operation, and for good."""

import os
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

from latent_assets.store.local_files import NewLocalFile


class Crash(BaseException):
    pass


@contextmanager
def crashing_at(operation):
    """Yields a list that is filled if the crash came. No clean-up gets through after it."""
    count, crashed = 0, []

    def guarded(function, applies=lambda *_, **__: True, torn=lambda *_: None):
        def call(*arguments, **options):
            nonlocal count
            if applies(*arguments, **options):
                count += 1
                if count == operation:
                    torn(*arguments)
                    crashed.append(function.__name__)
                if count >= operation:
                    raise Crash
            return function(*arguments, **options)

        return call

    write = NewLocalFile.write
    patches = [
        *(
            (os, name, guarded(getattr(os, name)))
            for name in ("mkdir", "link", "fsync", "unlink", "rmdir", "utime")
        ),
        (Path, "open", guarded(Path.open, lambda _, mode="r", *__, **___: "x" in mode)),
        (
            NewLocalFile,
            "write",
            guarded(write, torn=lambda f, data: write(f, data[: len(data) // 2])),
        ),
    ]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        try:
            yield crashed
        except Crash:
            assert crashed
