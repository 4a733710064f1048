"""Finds a model's files in a folder or on the Hugging Face Hub."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from latent_assets.errors import ModelError
from latent_assets.hashing import digest_file, digest_json

_CONFIG = "config.json"


@dataclass(frozen=True)
class ModelFiles:
    name: str
    config: dict[str, Any]
    weights: list[Path]
    commit: str | None
    """The hub revision that the files came from."""

    def digest(self) -> str:
        return digest_json([digest_file(path) for path in self.weights])


def find_files(
    location: str,
    weight_names: Sequence[str],
    subfolder: str | None = None,
    revision: str | None = None,
) -> ModelFiles:
    """The config, and the first of `weight_names` that exists, or the parts that it indexes.

    `location` is an absolute path or a hub name.
    """
    is_local = Path(location).is_absolute()
    repository = _Folder(location, subfolder) if is_local else _Hub(location, subfolder, revision)
    config = _read_json(repository.first_of([_CONFIG]))
    found = repository.first_of(weight_names)
    weights = [found]
    if ".index." in found.name:
        parts = sorted(set(_read_json(found).get("weight_map", {}).values()))
        weights = [repository.first_of([part]) for part in parts]
    return ModelFiles(location, config, weights, repository.commit)


class _Folder:
    commit = None

    def __init__(self, location: str, subfolder: str | None) -> None:
        self._folder = Path(location, subfolder or "")
        if not self._folder.is_dir():
            raise ModelError(
                f"the model {self._folder} is not a folder. "
                f"Give a hub name, or a folder that holds {_CONFIG} and the weights."
            )

    def first_of(self, names: Sequence[str]) -> Path:
        for name in names:
            if (self._folder / name).is_file():
                return self._folder / name
        raise ModelError(
            f"{self._folder} has no {names[0]}. Check the path, `subfolder` and `variant`."
        )


class _Hub:
    """Prefers the cache, so that a push to the hub cannot change the model between two runs."""

    def __init__(self, name: str, subfolder: str | None, revision: str | None) -> None:
        self._name = name
        self._subfolder = subfolder
        self._revision = revision
        self.commit: str | None = None

    def first_of(self, names: Sequence[str]) -> Path:
        from huggingface_hub import hf_hub_download

        failures = []
        for cached_only in (True, False):
            for name in names:
                try:
                    found = hf_hub_download(
                        self._name,
                        name,
                        subfolder=self._subfolder,
                        revision=self.commit or self._revision,
                        local_files_only=cached_only,
                    )
                except Exception as error:  # the hub's, and those of whichever HTTP client it uses
                    failures.append(error)
                    continue
                # Every later file must come from the same commit.
                depth = len(Path(self._subfolder or "", name).parts)
                self.commit = Path(found).parts[-depth - 1]
                return Path(found)
        failure = failures[len(names)]
        cause = str(failure.__cause__ or failure).strip().partition("\n")[0]
        raise ModelError(
            f"cannot get {names[0]} of the model {self._name} from the Hugging Face Hub ({cause}). "
            "Check the name, `subfolder`, `revision` and the network. For a gated model, accept "
            "its licence and use `hf auth login`. Or give the path of a folder that holds it."
        )


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise ModelError(f"{path} is not a JSON object ({error}). Fetch the model again.") from None
