"""Tells a URL from a path."""

import os
import re
from pathlib import Path

from latent_assets.errors import RecipeError

SCHEME = "s3://"

Address = Path | str
"""An absolute path, or a URL."""


def is_url(location: object) -> bool:
    return isinstance(location, str) and "://" in location


def address_of(location: str | os.PathLike[str]) -> Address:
    if not is_url(location):
        return Path(location).expanduser().absolute()
    try:
        return checked_url(str(location))
    except ValueError as error:
        raise RecipeError(f"the location {error}") from None


def checked_url(url: str) -> str:
    """Without a final slash. No error repeats the URL, which may hold a secret."""
    if not url.startswith(SCHEME):
        raise ValueError(f"is a URL, but only {SCHEME} is supported. Mount or copy the data.")
    bucket, *names = url.removeprefix(SCHEME).rstrip("/").split("/")
    if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII):
        raise ValueError(
            f"has no bucket's name after {SCHEME}. Credentials belong in the environment, such as "
            "AWS_ACCESS_KEY_ID, and a server's address in AWS_ENDPOINT_URL."
        )
    if {"", ".", ".."}.intersection(names):
        raise ValueError("has '//', '.' or '..' in its path, which object storage takes as names.")
    return url.rstrip("/")
