"""This module tells a URL from a path, and checks and splits the URLs that users give."""

import os
import re
from pathlib import Path

from latent_assets.errors import RecipeError

S3 = "s3://"
HUB = "hf://datasets/"

# The Hub lets two kinds of revision keep their slashes. Any other writes them as %2F.
_REVISION = r"refs/convert/[\w.-]+|refs/pr/\d+|~parquet|[\w.%-]+"
_TOP = re.compile(
    rf"({S3}[\w.-]+|{HUB}[\w.-]+/[\w.-]+(?:@(?:{_REVISION}))?)(?:/(.*))?", re.ASCII | re.S
)

PathOrUrl = Path | str
"""A location is an absolute path or a URL."""


def is_url(location: object) -> bool:
    return isinstance(location, str) and "://" in location


def as_path_or_url(location: str | os.PathLike[str], for_writing: bool = False) -> PathOrUrl:
    """Return an absolute path or a checked URL. Raise `RecipeError` for a URL that is wrong."""
    if not is_url(location):
        return Path(location).expanduser().absolute()
    try:
        return checked_url(str(location), for_writing)
    except ValueError as error:
        raise RecipeError(f"the location {error}") from None


def checked_url(url: str, for_writing: bool = False) -> str:
    """Return the URL without a final slash. A `ValueError` omits it, as it may hold a secret."""
    known = (S3,) if for_writing else (S3, HUB)
    if not url.startswith(known):
        raise ValueError(
            f"is a URL, but only {' or '.join(known)} will do. Mount or copy the data."
        )
    if not _TOP.fullmatch(url := url.rstrip("/")):
        raise ValueError(
            f"has no OWNER/NAME or OWNER/NAME@REVISION after {HUB}."
            if url.startswith("hf:")
            else f"has no bucket's name after {S3}. Credentials belong in the environment, such as "
            "AWS_ACCESS_KEY_ID, and a server's address in AWS_ENDPOINT_URL."
        )
    if (path := split_url(url)[1]) and {"", ".", ".."}.intersection(path.split("/")):
        raise ValueError("has '//', '.' or '..' in its path, which object storage takes as names.")
    return url


def split_url(url: str) -> tuple[str, str]:
    """Return the URL of the bucket or the dataset, and the path in it."""
    found = _TOP.fullmatch(url)
    assert found
    return found[1], found[2] or ""
