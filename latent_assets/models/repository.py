"""Finds a model's files in a folder, in one file or on the Hugging Face Hub."""

import json
import posixpath
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from latent_assets.errors import ModelError
from latent_assets.hashing import digest_file, digest_json

_CONFIG = "config.json"


@dataclass(frozen=True)
class ModelFiles:
    name: str
    config: dict[str, Any]
    """Empty for a lone checkpoint."""
    weights: list[Path]
    commit: str | None
    """The hub revision that the files came from."""
    subfolder: str = ""

    def digest(self) -> str:
        return digest_json([digest_file(path) for path in self.weights])


def find_files(
    location: str,
    weight_names: Sequence[str],
    subfolders: Sequence[str] = ("",),
    revision: str | None = None,
    *,
    cached_only: bool = False,
) -> ModelFiles:
    """The config, and the first of `weight_names` that exists, or the parts that it indexes.

    `location` is an absolute path or a hub name. The first subfolder that has a config is taken.
    """
    path = Path(location)
    if path.is_absolute() and path.is_file():
        # A config beside the file may be another model's, unless the file has its usual name.
        is_usual = path.name.split(".")[0] in (name.split(".")[0] for name in weight_names)
        has_config = is_usual and path.with_name(_CONFIG).is_file()
        config = _read_json(path.with_name(_CONFIG)) if has_config else {}
        return ModelFiles(location, config, [path], None)
    repository = _Folder(path) if path.is_absolute() else _Hub(location, revision, cached_only)
    configs = [posixpath.join(folder, _CONFIG) for folder in subfolders]
    config_name, config_path = repository.first_of(configs)

    def beside_config(names: Sequence[str]) -> Path:
        return repository.first_of([config_name.removesuffix(_CONFIG) + n for n in names])[1]

    found = beside_config(weight_names)
    weights = [found]
    if ".index." in found.name:
        parts = sorted(set(_read_json(found).get("weight_map", {}).values()))
        weights = [beside_config([part]) for part in parts]
    return ModelFiles(
        location,
        _read_json(config_path),
        weights,
        repository.commit,
        posixpath.dirname(config_name),
    )


def find_beside(
    model: ModelFiles, subfolder: str, choices: Sequence[Sequence[str]], optional: Sequence[str]
) -> ModelFiles:
    """A model's other files: the first whole one of `choices`, and what there is of `optional`."""
    path = Path(model.name)

    def fetch(name: str, cached_only: bool) -> Path:
        repository = (
            _Folder(path) if path.is_absolute() else _Hub(model.name, model.commit, cached_only)
        )
        return repository.first_of([posixpath.join(subfolder, name)])[1]

    failures = []
    for cached_only, names in product((True, False), choices):
        try:
            found = [fetch(name, cached_only) for name in names]
        except ModelError as error:
            failures.append(error)
            continue
        for name in (name for name in optional if name not in names):
            # Once the hub has said that a file does not exist, the cache remembers it.
            with suppress(ModelError):
                found.append(fetch(name, _is_known_absent(model, posixpath.join(subfolder, name))))
        return ModelFiles(model.name, {}, found, model.commit, subfolder)
    raise failures[len(choices)]


def _is_known_absent(model: ModelFiles, name: str) -> bool:
    from huggingface_hub import _CACHED_NO_EXIST, try_to_load_from_cache

    return (
        bool(model.commit)
        and try_to_load_from_cache(model.name, name, revision=model.commit) is _CACHED_NO_EXIST
    )


class _Folder:
    commit = None

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        if not self._folder.is_dir():
            raise ModelError(
                f"the model {self._folder} does not exist. Give a hub name, a checkpoint file, "
                f"or a folder that holds {_CONFIG} and the weights."
            )

    def first_of(self, names: Sequence[str]) -> tuple[str, Path]:
        for name in names:
            if (self._folder / name).is_file():
                return name, self._folder / name
        raise ModelError(
            f"{self._folder} has no {names[0]}. Check the path, `subfolder` and `variant`."
        )


class _Hub:
    """Prefers the cache, so that a push to the hub cannot change the model between two runs."""

    def __init__(self, name: str, revision: str | None, cached_only: bool) -> None:
        self._name = name
        self._cached_only = cached_only
        self._revision = revision
        self.commit: str | None = None

    def first_of(self, names: Sequence[str]) -> tuple[str, Path]:
        from huggingface_hub import hf_hub_download

        failures = []
        for cached_only in (True, self._cached_only):
            for name in names:
                try:
                    found = hf_hub_download(
                        self._name,
                        name,
                        revision=self.commit or self._revision,
                        local_files_only=cached_only,
                    )
                except Exception as error:  # the hub's, and those of whichever HTTP client it uses
                    failures.append(error)
                    continue
                # Every later file must come from the same commit.
                depth = len(Path(name).parts)
                self.commit = Path(found).parts[-depth - 1]
                return name, Path(found)
        failure = failures[len(names)]
        cause = str(failure.__cause__ or failure).strip().partition("\n")[0]
        raise ModelError(
            f"cannot get {Path(names[0]).name} of the model {self._name} from the Hugging Face Hub "
            f"({cause}). Check the name, `subfolder`, `revision` and the network. For a gated "
            "model, accept its licence and use `hf auth login`. Or give the path of a copy."
        )


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise ModelError(f"{path} is not a JSON object ({error}). Fetch the model again.") from None


def configured(config: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """The config's values for these keys, since a config may leave out what is the default."""
    return {key: config.get(key, default) for key, default in defaults.items()}
