"""Starting, watching and ending other processes."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil


def wait_for(condition, seconds=180, step=0.2):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(OSError, psutil.Error):
            if outcome := condition():
                return outcome
        time.sleep(step)
    raise TimeoutError


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for_port(port, server):
    def answers():
        assert server.poll() is None
        return socket.create_connection(("127.0.0.1", port), 1).close() is None

    wait_for(answers)


def family(process):
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(process.pid)
        return [root, *root.children(recursive=True)]
    return []


def kill_all(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@contextmanager
def started(*arguments, environment=(), **options):
    """It and all its descendants are killed in the end."""
    with subprocess.Popen(
        list(map(str, arguments)),
        env=os.environ | {name: str(value) for name, value in dict(environment).items()},
        text=True,
        **options,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                kill_all(family(process))


def writing_worker(ancestor):
    """A descendant that has an array's file open."""
    descendants = family(ancestor)[1:]
    return next((p for p in descendants if any("/c.0." in f.path for f in p.open_files())), None)
