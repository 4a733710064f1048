"""This module makes the S3 requests of sources and stores. It is the `Storage` for `s3://`.

A missing object raises `FileNotFoundError`, and a failed precondition `FileExistsError`. Most other
failures raise `RemoteError` with only the response's code, since its body may quote credentials.
"""

import errno
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any
from urllib.parse import urlsplit

from latent_assets.errors import RecipeError, RemoteError
from latent_assets.remote.concurrency import REQUESTS_AT_ONCE, concurrently
from latent_assets.remote.contract import FolderContents, ObjectInfo
from latent_assets.remote.urls import S3, split_url

_ATTEMPTS = 6
_READ_ATTEMPTS = 3
_UNSIGNED_VARIABLE = "AWS_NO_SIGN_REQUEST"
_AWS_DOMAINS = (".amazonaws.com", ".amazonaws.com.cn", ".api.aws")
_CHECKSUM_SETTINGS = ("request_checksum_calculation", "response_checksum_validation")
_CREDENTIALS_FIX = "Check the credentials in the environment, and AWS_ENDPOINT_URL"
_CODES_ABOUT_CREDENTIALS = (
    "AuthorizationHeaderMalformed",
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidToken",
    "SignatureDoesNotMatch",
    "TokenRefreshRequired",
)
_PERMISSIONS = {
    "head_object": "s3:GetObject",
    "get_object": "s3:GetObject",
    "put_object": "s3:PutObject",
    "delete_object": "s3:DeleteObject",
    "list_objects_v2": "s3:ListBucket, without which even a missing object is refused",
}

_clients: dict[int, Any] = {}
"""Each process has its own client, since a forked one must not share connections."""
_connecting = threading.Lock()


def pinned(top: str) -> str:
    """Return the bucket's URL as it is, since a bucket has no commits."""
    return top


def head(url: str) -> ObjectInfo:
    answer = _request("head_object", url)
    return _describe(answer["ContentLength"], answer)


def read(url: str, part: range | None = None, version: str | None = None) -> bytes:
    """Return an object's bytes, or a part of them. `version` is an ETag."""
    options = {"IfMatch": version} if version else {}
    if part is not None:
        options["Range"] = f"bytes={part.start}-{part.stop - 1}"
    # botocore retries a failed request, but not a connection that drops during the body.
    for _ in range(_READ_ATTEMPTS):
        try:
            body = _request("get_object", url, **options)["Body"]
        except EOFError:
            return b""
        try:
            with _translating_errors(url, "get_object"):
                return bytes(body.read())
        except RemoteError as error:
            failure = error
    raise failure


def create(url: str, content: bytes) -> bool:
    """Write an object unless it exists, and tell whether this call wrote it."""
    for _ in range(_ATTEMPTS):
        try:
            with suppress(BlockingIOError):  # Retry, since the conflicting write may still fail.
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


def list_folder(url: str, *, whole_tree: bool = False) -> FolderContents:
    """List a folder. With `whole_tree`, the objects are all those below it, at any depth."""
    bucket, key = _bucket_and_key(url)
    prefix, found = f"{key}/" if key else "", FolderContents([], {})
    options = {} if whole_tree else {"Delimiter": "/"}
    with _translating_errors(url, "list_objects_v2"):
        pages = _client().get_paginator("list_objects_v2")
        for page in pages.paginate(Bucket=bucket, Prefix=prefix, **options):
            for folder in page.get("CommonPrefixes", []):
                found.folders.append(folder["Prefix"].removeprefix(prefix)[:-1])
            for item in page.get("Contents", []):
                if not item["Key"].endswith("/"):  # Consoles mark a folder with such an object.
                    found.objects[item["Key"].removeprefix(prefix)] = _describe(item["Size"], item)
    return found


def list_folders(url: str, names: Sequence[str]) -> dict[str, FolderContents]:
    urls = [f"{url}/{name}" for name in names]
    return dict(zip(urls, concurrently(list_folder, urls), strict=True))


def _client() -> Any:
    if os.getpid() not in _clients:
        with _connecting:
            if os.getpid() not in _clients:
                _clients[os.getpid()] = _connect()
    return _clients[os.getpid()]


def _connect() -> Any:
    """Make a client with settings that suit its server and its credentials."""
    from botocore import UNSIGNED
    from botocore.config import Config
    from botocore.session import get_session

    session = get_session()
    attempts = int(os.environ.get("AWS_MAX_ATTEMPTS") or _ATTEMPTS)
    settings = {
        "retries": {"mode": "standard", "total_max_attempts": attempts},
        "max_pool_connections": 2 * REQUESTS_AT_ONCE,
    }
    wants_unsigned = os.environ.get(_UNSIGNED_VARIABLE, "").lower() in ("1", "true", "yes")
    if wants_unsigned or session.get_credentials() is None:
        settings["signature_version"] = UNSIGNED
    usual = session.create_client("s3", config=Config(**settings))
    if (urlsplit(usual.meta.endpoint_url).hostname or "").endswith(_AWS_DOMAINS):
        return usual
    # Many other servers refuse the checksums that botocore adds by default. Without those, the
    # signature covers a SHA-256 of each upload. AWS keeps them, as Object Lock demands one.
    for name in _CHECKSUM_SETTINGS:
        if not (os.environ.get(f"AWS_{name.upper()}") or name in session.get_scoped_config()):
            settings[name] = "when_required"
    return session.create_client("s3", config=Config(**settings))


def _describe(size: int, answer: dict[str, Any]) -> ObjectInfo:
    # Truncate to seconds, since some servers give fractions in listings but not in headers.
    modified, tag = int(answer["LastModified"].timestamp()), answer["ETag"]
    return ObjectInfo(size, modified, tag, version=tag)


def _bucket_and_key(url: str) -> tuple[str, str]:
    bucket, key = split_url(url)
    return bucket.removeprefix(S3), key


def _request(operation: str, url: str, **options: Any) -> Any:
    bucket, key = _bucket_and_key(url)
    try:
        with _translating_errors(url, operation):
            return getattr(_client(), operation)(Bucket=bucket, Key=key, **options)
    except RemoteError as error:
        is_refused_read = error.errno == errno.EACCES and operation in ("head_object", "get_object")
        # S3 answers 403 for a missing object unless the whole bucket may be listed, and policies
        # often allow only a prefix. A listing shows whether it is missing or forbidden.
        if not is_refused_read:
            raise
        with _translating_errors(url, "list_objects_v2"):
            page = _client().list_objects_v2(Bucket=bucket, Prefix=key, MaxKeys=1)
        if any(item["Key"] == key for item in page.get("Contents", [])):
            raise
    raise FileNotFoundError(errno.ENOENT, "there is no such object", url)


@contextmanager
def _translating_errors(url: str, operation: str) -> Iterator[None]:
    try:
        from botocore import exceptions
        from urllib3.exceptions import HTTPError
    except ImportError:
        raise RecipeError(f"{url} needs the extra latent-assets[s3]. Install it.") from None
    try:
        yield
        return
    except exceptions.ClientError as error:
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        failure = _refusal(url, operation, status, error.response["Error"].get("Code", str(status)))
    except exceptions.PartialCredentialsError:
        failure = RemoteError(errno.EACCES, f"the credentials lack a part. {_CREDENTIALS_FIX}", url)
    # While a body is read, botocore lets some of urllib3's errors through, such as those of TLS.
    except (
        exceptions.ConnectionError,
        exceptions.HTTPClientError,
        exceptions.IncompleteReadError,
        HTTPError,
    ) as error:
        fix = "Check the network, and AWS_ENDPOINT_URL"
        cause = f"the request failed ({type(error).__name__}). {fix}"
        failure = RemoteError(errno.ECONNABORTED, cause, url)
    except exceptions.FlexibleChecksumError:
        fix = "If that lasts, set AWS_RESPONSE_CHECKSUM_VALIDATION=when_required"
        failure = RemoteError(errno.ECONNABORTED, f"the answer fails its checksum. {fix}", url)
    except (exceptions.BotoCoreError, ValueError) as error:
        cause = f"the request failed ({type(error).__name__}). {_CREDENTIALS_FIX}"
        failure = RemoteError(errno.ECONNABORTED, cause, url)
    raise failure from None


def _refusal(url: str, operation: str, status: int, code: str) -> Exception:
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
    fix = _fix_for(operation, status, code)
    return RemoteError(errno.EACCES, f"the server answers {code}. {fix}", url)


def _fix_for(operation: str, status: int, code: str) -> str:
    from botocore import UNSIGNED

    if status in (401, 403) and _client().meta.config.signature_version is UNSIGNED:
        return (
            f"The request was unsigned, since there are no credentials or {_UNSIGNED_VARIABLE} is "
            f"set, and the public lacks {_PERMISSIONS[operation]}. {_CREDENTIALS_FIX}"
        )
    if status == 401 or code in _CODES_ABOUT_CREDENTIALS:
        return f"{_CREDENTIALS_FIX}. For a public bucket, set {_UNSIGNED_VARIABLE}=true"
    if status == 403:
        return f"The policy must allow {_PERMISSIONS[operation]}"
    return "Check AWS_ENDPOINT_URL and the region, and that the server supports this request"
