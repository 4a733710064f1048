"""The S3 requests that sources and stores need.

A missing object raises `FileNotFoundError`, an unmet condition `FileExistsError`, and anything
else `RemoteError`. Of a server's answer only its code is repeated: the rest may quote credentials.
"""

import errno
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from latent_assets.errors import RecipeError, RemoteError
from latent_assets.remote.concurrency import REQUESTS_AT_ONCE
from latent_assets.remote.contract import Entry, Folder
from latent_assets.remote.urls import S3, split_url

_ATTEMPTS = 6
_READ_ATTEMPTS = 3
_ACCESS_FIX = "Check the credentials in the environment, and AWS_ENDPOINT_URL"

_clients: dict[int, Any] = {}
"""By process, since a forked one must not share connections."""
_connecting = threading.Lock()


def head(url: str) -> Entry:
    answer = _request("head_object", url)
    return _entry(answer["ContentLength"], answer)


def read(url: str, part: range | None = None, version: str | None = None) -> bytes:
    """`part` may reach beyond the end. `version` is an ETag."""
    options = {"IfMatch": version} if version else {}
    if part is not None:
        options["Range"] = f"bytes={part.start}-{part.stop - 1}"
    failure = None
    # botocore retries a request, but not a body that breaks off.
    for _ in range(_READ_ATTEMPTS):
        try:
            body = _request("get_object", url, **options)["Body"]
        except EOFError:
            return b""
        try:
            with _translating(url):
                return bytes(body.read())
        except RemoteError as error:
            failure = error
    assert failure
    raise failure


def create(url: str, content: bytes) -> bool:
    """True if this call made it."""
    for _ in range(_ATTEMPTS):
        try:
            with suppress(BlockingIOError):  # a rival's request is under way, and may yet fail
                _request("put_object", url, Body=content, IfNoneMatch="*")
                return True
        except FileExistsError:
            return False
    raise RemoteError(errno.EAGAIN, "other writers keep getting in the way", url)


def put(url: str, content: bytes | IO[bytes], replacing_tag: str | None = None) -> None:
    options = {"IfMatch": replacing_tag} if replacing_tag else {}
    _request("put_object", url, Body=content, **options)


def delete(url: str) -> None:
    with suppress(FileNotFoundError):
        _request("delete_object", url)


def list_folder(url: str, *, whole_tree: bool = False) -> Folder:
    """Names are relative to `url`. A folder that does not exist is empty."""
    bucket, key = _split(url)
    prefix, found = key and f"{key}/", Folder([], {})
    options = {} if whole_tree else {"Delimiter": "/"}
    with _translating(url):
        pages = _client().get_paginator("list_objects_v2")
        for page in pages.paginate(Bucket=bucket, Prefix=prefix, **options):
            for folder in page.get("CommonPrefixes", []):
                found.folders.append(folder["Prefix"].removeprefix(prefix)[:-1])
            for item in page.get("Contents", []):
                if not item["Key"].endswith("/"):  # consoles mark a folder with such an object
                    found.objects[item["Key"].removeprefix(prefix)] = _entry(item["Size"], item)
    return found


def _entry(size: int, described: dict[str, Any]) -> Entry:
    # Whole seconds, as some servers list fractions that they leave out of a header.
    modified, tag = int(described["LastModified"].timestamp()), described["ETag"]
    return Entry(size, modified, tag, version=tag)


def _split(url: str) -> tuple[str, str]:
    bucket, key = split_url(url)
    return bucket.removeprefix(S3), key


def _request(operation: str, url: str, **options: Any) -> Any:
    bucket, key = _split(url)
    with _translating(url):
        return getattr(_client(), operation)(Bucket=bucket, Key=key, **options)


def _client() -> Any:
    if os.getpid() not in _clients:
        import boto3
        from botocore.config import Config

        with _connecting:
            if os.getpid() not in _clients:
                attempts = int(os.environ.get("AWS_MAX_ATTEMPTS") or _ATTEMPTS)
                config = Config(
                    retries={"mode": "standard", "total_max_attempts": attempts},
                    max_pool_connections=2 * REQUESTS_AT_ONCE,
                )
                _clients[os.getpid()] = boto3.Session().client("s3", config=config)
    return _clients[os.getpid()]


@contextmanager
def _translating(url: str) -> Iterator[None]:
    try:
        from botocore import exceptions
    except ImportError:
        raise RecipeError(f"{url} needs the extra latent-assets[s3]. Install it.") from None
    try:
        yield
        return
    except exceptions.ClientError as error:
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        failure = _refusal(url, status, error.response["Error"].get("Code", str(status)))
    except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
        failure = RemoteError(errno.EACCES, f"there are no credentials. {_ACCESS_FIX}", url)
    except (exceptions.BotoCoreError, ValueError) as error:
        cause = f"the request failed ({type(error).__name__}). {_ACCESS_FIX}"
        failure = RemoteError(errno.ECONNABORTED, cause, url)
    raise failure from None


def _refusal(url: str, status: int, code: str) -> Exception:
    if code == "NoSuchBucket":
        return RemoteError(errno.ENOENT, "there is no such bucket", url)
    if status == 404:
        return FileNotFoundError(errno.ENOENT, "there is no such object", url)
    if status == 412:
        return FileExistsError(errno.EEXIST, "it has changed since it was listed", url)
    if status == 416:
        return EOFError()
    if code == "ConditionalRequestConflict":
        return BlockingIOError(errno.EAGAIN, "another request is writing it", url)
    if status in (408, 429) or status >= 500:
        return RemoteError(errno.ECONNABORTED, f"the server answers {code}", url)
    return RemoteError(errno.EACCES, f"the server answers {code}. {_ACCESS_FIX}", url)
