"""This module starts Dagster's webserver and daemon, for `latent-assets ui`."""

import fcntl
import os
import signal
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from latent_assets.defs import unstable_api
from latent_assets.defs.local.instances import instance_of_dagster_home, prepare_home
from latent_assets.defs.local.loading import RECIPE_VARIABLE, live_definitions, name_recipes
from latent_assets.errors import RecipeError, RunError, get_logger
from latent_assets.recipe import load_recipe
from latent_assets.remote import turn_off_telemetry

logger = get_logger(__name__)

_HOST = "127.0.0.1"
# A tick lists the source and may download the weights. Dagster would allow it a minute.
_TIMEOUTS = {
    "DAGSTER_SCHEDULE_GRPC_TIMEOUT_SECONDS": "3600",
    "DAGSTER_SENSOR_GRPC_TIMEOUT_SECONDS": "3600",
}


def serve_ui(files: Sequence[Path], port: int) -> NoReturn:
    """Replace this process with `dagster dev`, which shows these recipes on a loopback port.

    The recipes and the port are checked first, as Dagster would bury such errors in its log.
    """
    turn_off_telemetry()
    files = list(dict.fromkeys(Path(os.path.abspath(file.expanduser())) for file in files))
    if odd := [file for file in files if os.pathsep in str(file)]:
        raise RecipeError(f"{odd[0]} has a '{os.pathsep}' in its path. Rename it.")
    live_definitions(files)
    try:
        socket.create_server((_HOST, port)).close()
    except OSError as error:
        raise RunError(f"cannot serve on port {port}: {error.strerror}. Try --port.") from None
    home = prepare_home([(load_recipe(file), names) for file, names in name_recipes(files).items()])
    _lock(home)
    logger.info("The UI will be at http://%s:%d, and its history is in %s.", _HOST, port, home)
    settings = {"DAGSTER_HOME": str(home), RECIPE_VARIABLE: os.pathsep.join(map(str, files))}
    program = f"import {__name__} as serving; serving.run_dagster()"
    options = ["-m", "latent_assets.defs.ui", "-d", str(home), "--host", _HOST, "--port", str(port)]
    command = [sys.executable, "-Pc", program, "dev", *options]
    # A shell's background jobs ignore SIGINT, and Dagster would then ignore SIGTERM too.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.execve(sys.executable, command, _TIMEOUTS | os.environ | settings)


def run_dagster() -> None:
    """Run Dagster's command line with telemetry off, whatever `dagster.yaml` says of it."""
    unstable_api.run_command_line(instance_of_dagster_home)


def _lock(home: Path) -> None:
    """Lock the folder until the UI ends, as two daemons would launch every run twice."""
    descriptor = os.open(home / "latent-assets-ui.lock", os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise RunError(f"another `latent-assets ui` is running on {home}. Use that.") from None
    os.set_inheritable(descriptor, True)
