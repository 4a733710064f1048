"""This module identifies a factory by its code, its arguments and its files, and calls it."""

import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import chdir, nullcontext
from operator import attrgetter
from pathlib import Path
from typing import Any

from latent_assets.errors import LatentAssetsError, RecipeError, abridge
from latent_assets.factories.user_code import UserCode
from latent_assets.recipe.sections.factories import FactorySettings


class Factory:
    """A factory takes a snapshot of the user's code on construction, and runs it only later."""

    def __init__(self, settings: FactorySettings) -> None:
        assert settings.factory
        self.name = settings.factory
        self.folder = Path(settings.folder or Path.cwd())
        self.files = [Path(file) for file in settings.files]
        self._module, _, self._function = self.name.partition(":")
        self.code = UserCode(self._module, self.folder)
        self._unlisted: list[Path] = []
        """The arguments would name these paths, which `files` does not cover."""
        self._args = _with_texts(settings.args or {}, self._as_passed)
        self.identity: dict[str, Any] = {
            "factory": self.name,
            "args": _with_texts(self._args, self._as_hashed),
            "source": self.code.digests(),
        }
        """The identity covers the code and the arguments, wherever the project lies."""

    def find_function(self) -> Callable[..., object]:
        """Import the module from within the recipe's folder, and return the factory's function."""
        self.code.require_current(self.identity["source"])
        with self.code.running(f"importing {self._module}"), self.in_folder():
            module = importlib.import_module(self._module)
        try:
            return attrgetter(self._function)(module)  # type: ignore[no-any-return]
        except AttributeError:
            raise RecipeError(
                f"the factory is {self.name}, but {module.__file__} defines no {self._function}."
            ) from None

    def call(self, function: Callable[..., object]) -> object:
        """Call the function in the recipe's folder."""
        with self.code.running(f"the factory {self.name}"), self.in_folder():
            return function(**_with_texts(self._args, str))

    def unlisted_arguments(self, matters: Callable[[Path], bool]) -> list[str]:
        """Return a warning for each path in `args` that matters, but is not in `files`."""
        return [
            f"The args of {self.name} name {path}, which is not in `files`. Add it there, or "
            "changing it will encode nothing again."
            for path in filter(matters, self._unlisted)
        ]

    def unlisted_imports(self) -> Iterator[str]:
        """Yield warnings about imported code that neither the identity nor `files` covers."""
        with self.in_folder():  # The user's code may have put a relative folder on `sys.path`.
            unhashed = {
                "in a way that its source does not show": self.code.unhashed_files(),
                "as a library, which its fingerprint does not cover": self.code.local_libraries(),
            }
        for manner, paths in unhashed.items():
            if unlisted := [str(path) for path in paths if not self.listed_as(path)]:
                yield (
                    f"{self.name} imports {abridge(unlisted)} {manner}. Add that to `files`, or "
                    "editing it will encode nothing again."
                )

    def in_folder(self) -> Any:
        """Change to the recipe's folder if it exists. An installed factory works without it."""
        return chdir(self.folder) if self.folder.is_dir() else nullcontext()

    def listed_as(self, path: Path) -> str | None:
        """Name a path by the entry of `files` that covers it, such as `files.0/config.json`."""
        for number, file in enumerate(self.files):
            if path.is_relative_to(file):
                return Path(f"files.{number}", path.relative_to(file)).as_posix()
        return None

    def walk_files(self, error: type[LatentAssetsError]) -> Iterator[Path]:
        """Yield each file that `files` covers, and raise `error` for an entry that is missing."""
        for entry in self.files:
            if os.path.isfile(entry):
                yield entry
            elif os.path.isdir(entry):
                yield from _files_below(entry)
            else:
                raise error(
                    f"the `files` of {self.name} list {entry}, but there is no such file or folder."
                )

    def _as_passed(self, text: str) -> str:
        """Expand an argument that names a listed file, and note one that may name another file."""
        expanded = os.path.expanduser(os.path.expandvars(text))
        path = Path(os.path.normpath(self.folder / expanded))
        if self.listed_as(path):
            return expanded
        if text and not any(file.is_relative_to(path) for file in self.files):
            self._unlisted.append(path)
        return text

    def _as_hashed(self, text: str) -> str:
        return self.listed_as(Path(os.path.normpath(text))) or text


def _files_below(folder: Path) -> Iterator[Path]:
    """Yield the files, except hidden ones and Python's caches, which tools change at will."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__pycache__":
            continue
        if path.is_dir():
            yield from _files_below(path)
        elif path.is_file():
            yield path


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Return a copy of a JSON value in which `change` has been applied to every string."""
    if isinstance(value, dict):
        return {key: _with_texts(entry, change) for key, entry in value.items()}
    if isinstance(value, list):
        return [_with_texts(entry, change) for entry in value]
    return change(value) if isinstance(value, str) else value
