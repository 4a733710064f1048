"""This module reports a doubt about the source as a warning, or under `strict` as an error."""

from latent_assets.errors import LatentAssetsError, SourceError, get_logger

logger = get_logger(__name__)


def warn_or_refuse(
    *doubts: str, strict: bool, error: type[LatentAssetsError] = SourceError
) -> None:
    if strict and doubts:
        raise error(
            f"nothing is published, because `strict` is set. {' '.join(doubts)} "
            "To go ahead regardless, run with --no-strict."
        )
    for doubt in doubts:
        logger.warning("%s", doubt)
