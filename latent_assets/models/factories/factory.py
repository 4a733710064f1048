"""This module gives a model's factory its fingerprint, and holds the factory to it."""

import os
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any

from latent_assets.errors import ModelError
from latent_assets.factories.factory import Factory
from latent_assets.hashing import digest_file, digest_json
from latent_assets.recipe.fields import CHECKPOINT_SUFFIXES
from latent_assets.recipe.sections.factories import FactorySettings
from latent_assets.strictness import warn_or_refuse

# Bump this version when a code change alters the computed values.
_CODE_VERSION = 1


class ModelFactory(Factory):
    """This factory hashes the user's code and files on construction, and runs the code later."""

    def __init__(
        self, settings: FactorySettings, pixel_range: tuple[float, float], strict: bool
    ) -> None:
        super().__init__(settings)
        self._strict = strict
        self.pixel_range: list[Any] = [
            int(bound) if bound % 1 == 0 else bound for bound in pixel_range
        ]
        self._statuses = self._file_statuses()
        for doubt in self.unlisted_arguments(_may_be_weights):
            self.doubt(doubt)
        self.settings: dict[str, Any] = {
            **self.identity,
            "weights": self._digest_of_files(),
            "pixel_range": self.pixel_range,
            "code_version": _CODE_VERSION,
        }
        """These settings decide the model's values, and hold no absolute path of a listed file."""
        self.code.modules = _modules_of(self.folder, digest_json(self.settings))

    def call(self, function: Callable[..., object]) -> object:
        """Call the function, and then check for changed or unhashed files."""
        built = super().call(function)
        if self._file_statuses() != self._statuses:
            if self._digest_of_files() != self.settings["weights"]:
                raise ModelError(f"the files of {self.name} changed during the run. Run it again.")
            self._statuses = self._file_statuses()
        for doubt in self.unlisted_imports():
            self.doubt(doubt)
        return built

    def doubt(self, *doubts: str) -> None:
        """Warn of mistakes that could spoil the store, or under `strict` refuse the model."""
        warn_or_refuse(*doubts, strict=self._strict, error=ModelError)

    def _digest_of_files(self) -> str:
        files = self.walk_files(ModelError)
        return digest_json([(self.listed_as(file), digest_file(file)) for file in files])

    def _file_statuses(self) -> list[tuple[int, int, int]]:
        """Return each file's inode, size and ctime, to detect a change without hashing again."""
        statuses = map(os.stat, self.walk_files(ModelError))
        return [(status.st_ino, status.st_size, status.st_ctime_ns) for status in statuses]


@lru_cache(maxsize=16)
def _modules_of(folder: Path, fingerprint: str) -> dict[str, ModuleType]:
    """Cache imported modules by fingerprint, as importing twice may fail to re-register classes."""
    return {}


def _may_be_weights(path: Path) -> bool:
    """Accept any file, but a folder only if it has a checkpoint, as `train` may match by chance."""
    try:
        if path.is_dir():
            return any(file.name.endswith(CHECKPOINT_SUFFIXES) for file in path.iterdir())
        return path.is_file()
    except OSError:
        return False
