"""Our errors, as Dagster shows them best."""

from collections.abc import Iterator
from contextlib import contextmanager

import dagster as dg

from latent_assets.errors import LatentAssetsError


@contextmanager
def explained() -> Iterator[None]:
    """Show an error that the user can mend as the failure's description."""
    try:
        yield
    except LatentAssetsError as error:
        raise dg.Failure(str(error), allow_retries=False) from error
