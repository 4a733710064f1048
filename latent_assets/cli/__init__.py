"""The `latent-assets` command."""

import sys


def main() -> None:
    try:
        from latent_assets.cli.commands import app  # takes long enough to be interrupted
    except KeyboardInterrupt:
        sys.exit("error: interrupted.")
    app()
