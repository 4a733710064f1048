"""This module finds a model's files in a folder, in one file, or on the Hugging Face Hub.

The hub's cache is preferred, so that a push to the hub cannot change the model between two runs.
"""

import posixpath
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from latent_assets.errors import ModelError, first_line
from latent_assets.models.digests import digest_weights
from latent_assets.recipe.user_files import parse_json
from latent_assets.remote.hub import REFUSED_STATUSES, status_of

_CONFIG = "config.json"
_SECONDS_BEFORE_RETRIES = (1, 2, 4, 8)
# huggingface_hub retries some requests itself. Its attempts count toward this limit.
_SECONDS_OF_RETRYING = 20
# These exceptions are matched by name, as huggingface_hub's HTTP client varies by version.
_NO_CONNECTION = {
    "OfflineModeIsEnabled",
    "ConnectError",
    "ConnectTimeout",
    "ProxyError",
    "FileMetadataError",  # Another server, such as a proxy, answered instead of the hub.
}
_BROKEN_CONNECTION = {"TransportError", "RequestException"}
_CHECK_THE_RECIPE = "Check the name, `subfolder`, `variant` and `revision`."


class NoAccessError(ModelError):
    """The hub is unreachable, or denies this user access."""


@dataclass(frozen=True)
class ModelFiles:
    name: str
    config: dict[str, Any]
    """The config is empty for a checkpoint that comes without one."""
    weights: list[Path]
    commit: str | None
    """The files came from this revision of the hub."""
    subfolder: str = ""

    def digest(self) -> str:
        return digest_weights(self.weights)


def find_files(
    location: str,
    weight_names: Sequence[str],
    subfolders: Sequence[str] = ("",),
    revision: str | None = None,
    *,
    cached_only: bool = False,
) -> ModelFiles:
    """Find the config and the first of `weight_names` that exists. An index gives its shards.

    `location` is an absolute path or a hub name. The first subfolder that has a config is taken.
    """
    path = Path(location)
    if path.is_absolute() and path.is_file():
        # A config beside the file may be another model's, unless the file has its usual name.
        is_usual = path.name.split(".")[0] in (name.split(".")[0] for name in weight_names)
        has_config = is_usual and path.with_name(_CONFIG).is_file()
        config = read_json(path.with_name(_CONFIG)) if has_config else {}
        return ModelFiles(location, config, [path], None)
    repository = open_repository(location, revision)

    def first_of(folders: Sequence[str], names: Sequence[str]) -> tuple[str, Path]:
        choices = [[posixpath.join(folder, name)] for folder in folders for name in names]
        found = first_complete(choices, repository.cached)
        return (found or repository.require(choices, cached_only)).popitem()

    config_name, config_path = first_of(subfolders, [_CONFIG])
    subfolder = config_name.removesuffix(_CONFIG)
    _, found = first_of([subfolder], weight_names)
    weights = [found]
    if ".index." in found.name:
        if not (parts := sorted(set(read_json(found).get("weight_map", {}).values()))):
            raise ModelError(f"{found} names no files of weights. Fetch the model again.")
        weights = [first_of([subfolder], [part])[1] for part in parts]
    config = read_json(config_path)
    return ModelFiles(location, config, weights, repository.commit, subfolder.rstrip("/"))


def usual_weight_names(safetensors: str, pickled: str, variant: str | None) -> list[str]:
    """Return the files that transformers and diffusers look for, in their order of preference.

    Each format is one file or a sharded index. A variant's name goes before the last suffix.
    """
    names = [name + index for name in (safetensors, pickled) for index in ("", ".index.json")]
    infix = f".{variant}" if variant else ""
    return [stem + infix + suffix for stem, suffix in map(posixpath.splitext, names)]


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(parse_json(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise ModelError(f"{path} is not a JSON object ({error}). Fetch the model again.") from None


def configured(config: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Return the config's values for these keys, since a config may leave out a default."""
    return {key: config.get(key, default) for key, default in defaults.items()}


def open_repository(location: str, revision: str | None, commit: str | None = None) -> "Repository":
    if not Path(location).is_absolute():
        return _HubRepository(location, revision, commit)
    if not Path(location).is_dir():
        raise ModelError(
            f"the model {location} does not exist. Give a hub name, a checkpoint file, "
            f"or a folder that holds {_CONFIG} and the weights."
        )
    return Repository(location)


def first_complete(choices: list[list[str]], get: Callable[[str], Path | None]) -> dict[str, Path]:
    """Return the files of the first choice that has all of its files, or else none."""
    for names in choices:
        found = {name: path for name in names if (path := get(name))}
        if len(found) == len(names):
            return found
    return {}


@dataclass
class Repository:
    """A repository gives a model's files by their names. This base class is a local folder."""

    location: str
    revision: str | None = None
    commit: str | None = None

    def cached(self, name: str) -> Path | None:
        """Return the file if it is on this machine."""
        return Path(self.location, name) if self.has(name) else None

    def fetch(self, name: str) -> Path | None:
        """Return the file, or None if it is known not to exist. A failed request raises."""
        return self.cached(name)

    def has(self, name: str) -> bool | None:
        """Say whether the file exists, or return None if only a request would tell."""
        return Path(self.location, name).is_file()

    def require(self, choices: list[list[str]], cached_only: bool = False) -> dict[str, Path]:
        """Fetch the first choice whose files all exist, or raise ModelError."""
        if found := first_complete(choices, self.cached if cached_only else self.fetch):
            return found
        raise ModelError(self._lack(" or ".join(" with ".join(names) for names in choices)))

    def _lack(self, files: str) -> str:
        return f"{self.location} has no {files}. Check the path, `subfolder` and `variant`."


class _HubRepository(Repository):
    """All files come from one hub commit, which is pinned when the first file is found."""

    def cached(self, name: str) -> Path | None:
        found = self._look_up(name)
        return self._pin(name, found) if isinstance(found, str) else None

    def fetch(self, name: str) -> Path | None:
        if found := self.cached(name):
            return found
        # A cached "not found" can go stale for a branch, so it is trusted only for a pinned commit.
        if self.commit and self.has(name) is False:
            return None
        from huggingface_hub import errors, hf_hub_download

        deadline, waits = time.monotonic() + _SECONDS_OF_RETRYING, iter(_SECONDS_BEFORE_RETRIES)
        while True:
            try:
                revision = self.commit or self.revision
                return self._pin(name, hf_hub_download(self.location, name, revision=revision))
            except Exception as error:  # The types depend on the hub's HTTP client.
                # huggingface_hub reports most failed requests as a file that its cache lacks.
                is_wrapped = isinstance(error, errors.LocalEntryNotFoundError)
                cause = (error.__cause__ or error) if is_wrapped else error
                # A mirror's plain 404 means a missing file, but a missing repository is an error.
                if isinstance(error, errors.EntryNotFoundError) and status_of(cause) == 404:
                    return None
                wait = next(waits, None)
                if not _is_temporary(cause) or wait is None or time.monotonic() > deadline:
                    raise self._failure(name, cause) from None
                time.sleep(wait)

    def has(self, name: str) -> bool | None:
        import huggingface_hub

        if found := self._look_up(name):
            return isinstance(found, str)
        # In some versions of huggingface_hub, `snapshot_download` caches the commit's file list.
        if listing := getattr(huggingface_hub, "get_cached_repo_tree", None):
            with suppress(huggingface_hub.errors.CachedRepoTreeNotFoundError):
                return any(f.path == name for f in listing(self.location, revision=self.commit))
        return None

    def _lack(self, files: str) -> str:
        lack = f"the model {self.location} has no {files} on the Hugging Face Hub."
        return f"{lack} {_CHECK_THE_RECIPE}"

    def _look_up(self, name: str) -> object:
        """Return the cached file's path, the cache's mark of an absent file, or None."""
        from huggingface_hub import try_to_load_from_cache as look_up

        try:
            return look_up(self.location, name, revision=self.commit or self.revision)
        except (OSError, ValueError) as error:
            raise self._failure(name, error) from None

    def _pin(self, name: str, found: str) -> Path:
        self.commit = Path(found).parts[-len(Path(name).parts) - 1]
        return Path(found)

    def _failure(self, name: str, cause: BaseException) -> ModelError:
        # An HTTP error is reported by its status alone, since its message may hold a signed URL.
        status, is_offline = status_of(cause), _is_one_of(cause, _NO_CONNECTION)
        reason = (
            f"it answers {status}" if status else f"{type(cause).__name__}: {first_line(cause)}"
        )
        fix = f"{_CHECK_THE_RECIPE} For a gated model, accept its licence and use `hf auth login`."
        if _is_temporary(cause):
            fix = "Try again later, or set HF_HUB_OFFLINE=1 if the cache has the whole model."
        elif is_offline:
            fix = "Check the name, the network, HF_ENDPOINT and HF_HUB_OFFLINE."
        return (NoAccessError if is_offline or status in REFUSED_STATUSES else ModelError)(
            f"cannot get {name} of the model {self.location} from the Hugging Face Hub ({reason}). "
            f"{fix} You can also give the path of a copy."
        )


def _is_temporary(cause: BaseException) -> bool:
    if status := status_of(cause):
        return status in (408, 429) or status >= 500
    return _is_one_of(cause, _BROKEN_CONNECTION) and not _is_one_of(cause, _NO_CONNECTION)


def _is_one_of(cause: BaseException, class_names: set[str]) -> bool:
    return any(kind.__name__ in class_names for kind in type(cause).__mro__)
