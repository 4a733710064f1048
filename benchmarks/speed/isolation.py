"""This module keeps Ray and Daft from reaching outside this machine, as both do by default."""

import fcntl
import os
import socket
import struct
from pathlib import Path

import psutil

_SET_INTERFACE_FLAGS, _INTERFACE_IS_UP = 0x8914, 0x1


def require_loopback_only() -> None:
    """End the program if any network interface other than loopback is up."""
    interfaces = psutil.net_if_stats()
    if others := [name for name, state in interfaces.items() if state.isup and name != "lo"]:
        raise SystemExit(
            f"Ray Data and Daft run only where nothing but loopback is up, and {others[0]} is up. "
            "Put `unshare --map-root-user --net` before the command, or leave both out with "
            "--contenders."
        )


def isolate(home: Path) -> None:
    """Turn off the engines' reports in this process. Call it before either is imported."""
    require_loopback_only()
    if not psutil.net_if_stats()["lo"].isup:
        with socket.socket() as handle:
            request = struct.pack("16sH22x", b"lo", _INTERFACE_IS_UP)
            fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, request)
    # Ray asks the clouds' metadata addresses where it runs, unless it finds this file.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(
        HOME=str(home),
        DO_NOT_TRACK="true",  # Daft reads this one.
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # With this, Ray listens on loopback alone.
    )
