"""Reads datasets on the Hugging Face Hub: `hf://datasets/OWNER/NAME[@REVISION]/PATH`."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import unquote

from latent_assets.errors import RemoteError
from latent_assets.remote.contract import Entry, Folder
from latent_assets.remote.urls import HUB, split_url


def head(url: str) -> Entry:
    folder, _, name = url.rpartition("/")
    if split_url(url)[1] and (entry := list_folder(folder).objects.get(name)):
        return entry
    raise FileNotFoundError(errno.ENOENT, "there is no such file", url)


def read(url: str, part: range | None = None, version: str | None = None) -> bytes:
    """`part` may reach beyond the end. `version` is a commit."""
    from huggingface_hub import hf_hub_url, utils

    dataset, revision, path = _parts(url)
    hub: Any = utils
    headers = hub.build_hf_headers() | {"Accept-Encoding": "identity"}
    if part is not None:
        headers["Range"] = f"bytes={part.start}-{part.stop - 1}"
    address = hf_hub_url(dataset, path, repo_type="dataset", revision=version or revision)
    with _translating(url):
        answer = hub.http_backoff("GET", address, headers=headers, timeout=60)
        if answer.status_code == 416:
            return b""
        hub.hf_raise_for_status(answer)
    is_whole = part is not None and answer.status_code == 200
    return bytes(answer.content[part.start : part.stop] if part and is_whole else answer.content)


def list_folder(url: str) -> Folder:
    """Names are relative to `url`. A folder that does not exist is empty."""
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    (dataset, revision, path), api, found = _parts(url), HfApi(), Folder([], {})
    with suppress(FileNotFoundError), _translating(url):
        commit = str(api.dataset_info(dataset, revision=revision, expand=["sha"]).sha)
        for item in api.list_repo_tree(dataset, path, revision=commit, repo_type="dataset"):
            name = item.path.rpartition("/")[2]
            if not isinstance(item, RepoFile):
                found.folders.append(name)
            elif item.path != path:
                found.objects[name] = Entry(item.size, 0, item.blob_id, commit)
    return found


def _parts(url: str) -> tuple[str, str | None, str]:
    top, path = split_url(url)
    dataset, _, revision = top.removeprefix(HUB).partition("@")
    return dataset, unquote(revision) or None, path


@contextmanager
def _translating(url: str) -> Iterator[None]:
    """Only the status is repeated, since a redirected request's URL holds a signature."""
    from huggingface_hub.errors import EntryNotFoundError

    try:
        yield
        return
    except EntryNotFoundError:
        failure: OSError = FileNotFoundError(errno.ENOENT, "there is no such file", url)
    except Exception as error:  # the hub's, and those of whichever HTTP client it uses
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            fix = "Check the name. For a gated dataset, accept its terms and use `hf auth login`"
            failure = RemoteError(errno.EACCES, f"the hub answers {status}. {fix}", url)
        else:
            cause = f"the request failed ({status or type(error).__name__})"
            failure = RemoteError(errno.ECONNABORTED, cause, url)
    raise failure from None
