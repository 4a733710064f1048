"""Only `defs/unstable_api.py` may use what Dagster does not mark as public."""

import ast
import inspect
import re

import dagster as dg
import pytest
from dagster._annotations import is_public

from latent_assets_tests.datasets import REPOSITORY

DEFS = REPOSITORY / "latent_assets/defs"
# The package gives each of Dagster's objects one of these names.
CLASSES = {
    "instance": [dg.DagsterInstance],
    "DagsterInstance": [dg.DagsterInstance],
    "run": [dg.DagsterRun],
    "repository": [dg.RepositoryDefinition],
    "entry": [dg.EventLogEntry],
    "context": [
        dg.AssetExecutionContext,
        dg.ComponentLoadContext,
        dg.InitResourceContext,
        dg.ScheduleEvaluationContext,
        dg.SensorEvaluationContext,
    ],
}


def is_marked_public(cls, name):
    annotations = (vars(base).get("__annotations__", {}).get(name) for base in cls.__mro__)
    is_public_field = any("public" in repr(annotation).lower() for annotation in annotations)
    return is_public_field or is_public(inspect.getattr_static(cls, name, None) or object)


def unstable_uses(source):
    """Yield the private imports, the system tags and the unmarked members that the code names."""
    for node in ast.walk(ast.parse(source)):
        text = ast.unparse(node)
        if isinstance(node, ast.Import | ast.ImportFrom):
            if re.search(r"(from|import) dagster", text) and text != "import dagster as dg":
                yield text
        elif isinstance(node, ast.Constant) and re.match(r"'\.?dagster/", text):
            yield text
        elif isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value).rpartition(".")[2].lstrip("_")
            classes = [cls for cls in CLASSES.get(owner, ()) if hasattr(cls, node.attr)]
            if classes and not any(is_marked_public(cls, node.attr) for cls in classes):
                yield text


def test_only_one_module_uses_dagsters_unstable_members():
    found = {path.name: list(unstable_uses(path.read_text())) for path in DEFS.rglob("*.py")}
    assert found.pop("unstable_api.py")
    assert {name: uses for name, uses in found.items() if uses} == {}


@pytest.mark.parametrize(
    "source",
    [
        "from dagster._core import events",
        "self._instance.get_backfills()",
        "context.instance.is_ephemeral",
        "found.run.asset_selection",
        "tags['dagster/partition']",
    ],
)
def test_an_unstable_use_is_noticed(source):
    assert len(list(unstable_uses(source))) == 1
