"""This module is the `Storage` for the Hub's `hf://datasets/OWNER/NAME[@REVISION]/PATH`."""

import errno
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, unquote

from latent_assets.errors import RemoteError
from latent_assets.remote.contract import FolderContents, ObjectInfo
from latent_assets.remote.urls import HUB, split_url

_REVISION_ALIASES = {"~parquet": "refs/convert/parquet"}
REFUSED_STATUSES = (401, 403, 404)
_RETRIED_STATUSES = (408, 429, 500, 502, 503, 504)
_TIMEOUT_SECONDS = 60


def pinned(top: str) -> str:
    """Return the dataset's URL at the commit that its revision names now."""
    from huggingface_hub import constants

    dataset, revision, _ = _parse_url(top)
    # `HfApi.dataset_info` makes this request too, but gives up at the first 429 or 5xx.
    address = f"{constants.ENDPOINT}/api/datasets/{dataset}"
    if revision:
        address += f"/revision/{quote(revision, safe='')}"
    with _translating_errors(top):
        commit = _get(f"{address}?expand=sha", {}).json()["sha"]
    return f"{HUB}{dataset}@{commit}"


def head(url: str) -> ObjectInfo:
    folder, _, name = url.rpartition("/")
    if split_url(url)[1] and (info := list_folder(folder).objects.get(name)):
        return info
    raise FileNotFoundError(errno.ENOENT, "there is no such file", url)


def read(url: str, part: range | None = None, version: str | None = None) -> bytes:
    """Return a file's bytes, or a part of them. `version` is a commit."""
    from huggingface_hub import hf_hub_url

    dataset, revision, path = _parse_url(url)
    headers = {"Accept-Encoding": "identity"}
    if part is not None:
        headers["Range"] = f"bytes={part.start}-{part.stop - 1}"
    address = hf_hub_url(dataset, path, repo_type="dataset", revision=version or revision)
    with _translating_errors(url):
        answer = _get(address, headers)
    if answer.status_code == 416:
        return b""
    if part and answer.status_code == 200:  # The server has ignored the range.
        return bytes(answer.content[part.start : part.stop])
    return bytes(answer.content)


def list_folder(url: str) -> FolderContents:
    return _list(url, recursive=False)[url]


def list_folders(url: str, names: Sequence[str]) -> dict[str, FolderContents]:
    """List the whole tree below `url`, since the Hub's rate limit is a few hundred calls."""
    return {f"{url}/{name}": FolderContents([], {}) for name in names} | _list(url, recursive=True)


def status_of(error: BaseException) -> int | None:
    """Return the HTTP status of a failed request, whichever client huggingface_hub has used."""
    return getattr(getattr(error, "response", None), "status_code", None)


def _list(url: str, recursive: bool) -> dict[str, FolderContents]:
    """Return the folders by their URLs. The Hub sends a thousand entries for each call."""
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    top, (dataset, revision, path) = split_url(url)[0], _parse_url(url)
    found: dict[str, FolderContents] = defaultdict(lambda: FolderContents([], {}))
    try:
        with _translating_errors(url):
            for item in HfApi().list_repo_tree(
                dataset, path, recursive=recursive, revision=revision, repo_type="dataset"
            ):
                folder, _, name = f"{top}/{item.path}".rpartition("/")
                if not isinstance(item, RepoFile):
                    found[folder].folders.append(name)
                elif item.path != path:
                    found[folder].objects[name] = ObjectInfo(
                        item.size, 0, item.blob_id, revision or ""
                    )
    except FileNotFoundError:
        if found:
            raise RemoteError(errno.ECONNABORTED, "the listing broke off", url) from None
    return {url: FolderContents([], {})} | found


def _get(address: str, headers: dict[str, str]) -> Any:
    """Send a GET, and retry on transient errors. A 416 (range past the end) is not an error."""
    from huggingface_hub import utils

    hub: Any = utils  # The module does not declare its exports to mypy.
    answer = hub.http_backoff(
        "GET",
        address,
        headers=hub.build_hf_headers() | headers,
        timeout=_TIMEOUT_SECONDS,
        retry_on_status_codes=_RETRIED_STATUSES,
    )
    if answer.status_code != 416:
        hub.hf_raise_for_status(answer)
    return answer


def _parse_url(url: str) -> tuple[str, str | None, str]:
    """Return the dataset's name, the revision and the path."""
    top, path = split_url(url)
    dataset, _, revision = top.removeprefix(HUB).partition("@")
    return dataset, _REVISION_ALIASES.get(revision) or unquote(revision) or None, path


@contextmanager
def _translating_errors(url: str) -> Iterator[None]:
    """Raise `OSError`s that quote only the status, since a redirect's URL holds a signature."""
    from huggingface_hub.errors import EntryNotFoundError

    try:
        yield
    except Exception as error:  # The types depend on the HTTP client that huggingface_hub uses.
        status = status_of(error)
        if status == 404 and isinstance(error, EntryNotFoundError):
            raise FileNotFoundError(errno.ENOENT, "there is no such file", url) from None
        raise _failure(url, status or type(error).__name__) from None


def _failure(url: str, status: int | str) -> RemoteError:
    if status in REFUSED_STATUSES:
        cause = f"the hub answers {status}. Check the name and the revision"
        fix = "For a gated dataset, accept its terms and use `hf auth login`"
        return RemoteError(errno.EACCES, f"{cause}. {fix}", url)
    if status == 429:
        cause = "the hub answers 429, as its limit of requests is used up for five minutes"
        return RemoteError(errno.ECONNABORTED, f"{cause}. `hf auth login` raises it", url)
    return RemoteError(errno.ECONNABORTED, f"the request failed ({status})", url)
