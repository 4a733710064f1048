"""The `latent-assets` command parses its options, calls the library, and prints the report."""

import atexit
import gc
import sys


def main() -> None:
    # Otherwise Python spends seconds at its exit collecting the objects of torch and diffusers.
    atexit.register(gc.freeze)
    try:
        from latent_assets.models.host import allow_tuning
        from latent_assets.remote import turn_off_telemetry

        turn_off_telemetry()
        allow_tuning()
        from latent_assets.cli.commands import app  # The import is slow enough to be interrupted.
    except KeyboardInterrupt:
        sys.exit("error: interrupted.")
    app()
