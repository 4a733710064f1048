"""Every name that a package of a release exported keeps its arguments and its members."""

import json
import warnings
from importlib import import_module
from pathlib import Path

import pytest

from latent_assets.aliases import RENAMED_ARGUMENTS
from latent_assets_tests.interfaces import describe

RELEASED = json.loads(Path(__file__).with_name("released_names.json").read_text())


def accepts(now, then):
    """Tell whether each call that fits the parameters `then` also fits the parameters `now`."""
    positional = [name.rstrip("=") for name in then if not name.startswith("*")]
    names_now, names_then = ({name.strip("*="): name for name in each} for each in (now, then))
    required = {name for name, marked in names_now.items() if not marked.endswith("=")}
    return (
        [name.rstrip("=") for name in now[: len(positional)]] == positional
        and names_then.keys() <= names_now.keys()
        and not any(names_then.get(name, "=").endswith("=") for name in required)
    )


@pytest.mark.parametrize("place", RELEASED)
def test_a_released_name_keeps_its_arguments_and_members(place):
    package, name = place.split(":")
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        now = describe(getattr(import_module(package), name))
    for member, parameters in RELEASED[place].items():
        assert member in now
        parameters = [RENAMED_ARGUMENTS.get(name, name) for name in parameters]
        assert accepts(now[member], parameters), f"{member}: {parameters} became {now[member]}"
