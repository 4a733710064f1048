"""This module identifies a factory by its code, its arguments and its files, and calls it."""

import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import chdir, nullcontext
from functools import lru_cache
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from latent_assets.errors import ModelError, RecipeError, abridge
from latent_assets.hashing import digest_file, digest_json
from latent_assets.models.factories.user_code import UserCode
from latent_assets.recipe.fields import CHECKPOINT_SUFFIXES
from latent_assets.recipe.sections import FactorySettings
from latent_assets.strictness import warn_or_refuse

# Bump this version when a code change alters the computed values.
_CODE_VERSION = 1


class Factory:
    """A factory hashes the user's code and files on construction, and runs the code only later."""

    def __init__(
        self, settings: FactorySettings, pixel_range: tuple[float, float], strict: bool
    ) -> None:
        assert settings.factory
        self.name = settings.factory
        self._strict = strict
        self.pixel_range: list[Any] = [
            int(bound) if bound % 1 == 0 else bound for bound in pixel_range
        ]
        self._folder = Path(settings.folder or Path.cwd())
        self._files = [Path(file) for file in settings.files]
        self._module, _, self._function = self.name.partition(":")
        self.code = UserCode(self._module, self._folder)
        self._statuses = self._file_statuses()
        self._args = _with_texts(settings.args or {}, self._as_passed)
        self.settings: dict[str, Any] = {
            "factory": self.name,
            "args": _with_texts(self._args, self._as_hashed),
            "source": self.code.digests(),
            "weights": self._digest_of_files(),
            "pixel_range": self.pixel_range,
            "code_version": _CODE_VERSION,
        }
        """These settings decide the model's values, and hold no absolute path of a listed file."""
        self.code.modules = _modules_of(self._folder, digest_json(self.settings))

    def find_function(self) -> Callable[..., object]:
        """Import the module from within the recipe's folder, and return the factory's function."""
        self.code.require_current(self.settings["source"])
        with self.code.running(f"importing {self._module}"), self._in_folder():
            module = importlib.import_module(self._module)
        try:
            return attrgetter(self._function)(module)  # type: ignore[no-any-return]
        except AttributeError:
            raise RecipeError(
                f"the factory is {self.name}, but {module.__file__} defines no {self._function}."
            ) from None

    def call(self, function: Callable[..., object]) -> object:
        """Call the function in the recipe's folder, then check for changed or unhashed files."""
        with self.code.running(f"the factory {self.name}"), self._in_folder():
            built = function(**_with_texts(self._args, str))
        if self._file_statuses() != self._statuses:
            if self._digest_of_files() != self.settings["weights"]:
                raise ModelError(f"the files of {self.name} changed during the run. Run it again.")
            self._statuses = self._file_statuses()
        with self._in_folder():  # The user's code may have put a relative folder on `sys.path`.
            unhashed = {
                "in a way that its source does not show": self.code.unhashed_files(),
                "as a library, which its fingerprint does not cover": self.code.local_libraries(),
            }
        for manner, paths in unhashed.items():
            if unlisted := [str(path) for path in paths if not self._listed_as(path)]:
                self.doubt(
                    f"{self.name} imports {abridge(unlisted)} {manner}. Add that to `files`, or "
                    "editing it will encode nothing again."
                )
        return built

    def doubt(self, *doubts: str) -> None:
        """Warn of mistakes that could spoil the store, or under `strict` refuse the model."""
        warn_or_refuse(*doubts, strict=self._strict, error=ModelError)

    def _in_folder(self) -> Any:
        """Change to the recipe's folder if it exists. An installed factory works without it."""
        return chdir(self._folder) if self._folder.is_dir() else nullcontext()

    def _as_passed(self, text: str) -> str:
        """Expand an argument that names a listed file, and warn of one that names another file."""
        expanded = os.path.expanduser(os.path.expandvars(text))
        path = Path(os.path.normpath(self._folder / expanded))
        if self._listed_as(path):
            return expanded
        if text and _may_be_weights(path) and not any(f.is_relative_to(path) for f in self._files):
            self.doubt(
                f"The args of {self.name} name {path}, which is not in `files`. Add it there, or "
                "changing it will encode nothing again."
            )
        return text

    def _as_hashed(self, text: str) -> str:
        return self._listed_as(Path(os.path.normpath(text))) or text

    def _listed_as(self, path: Path) -> str | None:
        """Name a path by the entry of `files` that covers it, such as `files.0/config.json`."""
        for number, file in enumerate(self._files):
            if path.is_relative_to(file):
                return Path(f"files.{number}", path.relative_to(file)).as_posix()
        return None

    def _walk_files(self) -> Iterator[Path]:
        for entry in self._files:
            if os.path.isfile(entry):
                yield entry
            elif os.path.isdir(entry):
                yield from _files_below(entry)
            else:
                raise ModelError(
                    f"the `files` of {self.name} list {entry}, but there is no such file or folder."
                )

    def _digest_of_files(self) -> str:
        return digest_json([(self._listed_as(f), digest_file(f)) for f in self._walk_files()])

    def _file_statuses(self) -> list[tuple[int, int, int]]:
        """Return each file's inode, size and ctime, to detect a change without hashing again."""
        return [(s.st_ino, s.st_size, s.st_ctime_ns) for s in map(os.stat, self._walk_files())]


@lru_cache(maxsize=16)
def _modules_of(folder: Path, fingerprint: str) -> dict[str, ModuleType]:
    """Cache imported modules by fingerprint, as importing twice may fail to re-register classes."""
    return {}


def _files_below(folder: Path) -> Iterator[Path]:
    """Yield the files, except hidden ones and Python's caches, which tools change at will."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__pycache__":
            continue
        if path.is_dir():
            yield from _files_below(path)
        elif path.is_file():
            yield path


def _may_be_weights(path: Path) -> bool:
    """Accept any file, but a folder only if it has a checkpoint, as `train` may match by chance."""
    try:
        if path.is_dir():
            return any(file.name.endswith(CHECKPOINT_SUFFIXES) for file in path.iterdir())
        return path.is_file()
    except OSError:
        return False


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Return a copy of a JSON value in which `change` has been applied to every string."""
    if isinstance(value, dict):
        return {key: _with_texts(entry, change) for key, entry in value.items()}
    if isinstance(value, list):
        return [_with_texts(entry, change) for entry in value]
    return change(value) if isinstance(value, str) else value
