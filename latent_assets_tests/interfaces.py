"""Describes what the packages export, so that a later release can be held to it.

PYTHONPATH=CHECKOUT python latent_assets_tests/interfaces.py > latent_assets_tests/NAME.json
"""

import dataclasses
import inspect
import json
import pkgutil
import sys
from importlib import import_module

import latent_assets


def parameters_of(function):
    """List the parameters in order. `*` marks a keyword-only one, and `=` an optional one."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # An exception has no signature.
        return []
    return [
        "*" * (each.kind == each.KEYWORD_ONLY) + each.name + "=" * (each.default is not each.empty)
        for each in parameters
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]


def members_of(cls):
    """Map each public field, property and method to its parameters, if it has any."""
    fields = (
        [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    )
    members = dict.fromkeys([*fields, *getattr(cls, "model_fields", ())], ())
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("latent_assets"):
            for name in vars(base).keys() - members.keys():
                member = getattr(cls, name, None)
                members[name] = parameters_of(member) if callable(member) else ()
    return {name: members[name] for name in sorted(members) if not name.startswith(("_", "model_"))}


def describe(value):
    if inspect.isclass(value) and value.__module__.startswith("latent_assets"):
        return {"": parameters_of(value), **members_of(value)}
    return {"": parameters_of(value)} if inspect.isfunction(value) else {}


if __name__ == "__main__":
    found = pkgutil.walk_packages(latent_assets.__path__, "latent_assets.")
    packages = [latent_assets, *(import_module(each.name) for each in found if each.ispkg)]
    lines = [
        f' "{package.__name__}:{name}": {json.dumps(describe(getattr(package, name)))}'
        for package in packages
        for name in getattr(package, "__all__", ())
    ]
    sys.stdout.write("{\n" + ",\n".join(lines) + "\n}\n")
