"""This module turns off the telemetry of the libraries that the package uses."""

import os

TELEMETRY_OFF = {
    "DAGSTER_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",  # diffusers, transformers and hf_xet obey it too.
    "RAY_USAGE_STATS_ENABLED": "0",
}


def turn_off_telemetry() -> None:
    """Set the variables in this process, and so in its children.

    Each entry point calls this first, since huggingface_hub reads its variable on import.
    """
    os.environ.update(TELEMETRY_OFF)
