"""Rewrites constraints.txt, so that it pins every package that `make` installs.

Run it with `make constraints`. It keeps each pinned version that still fits pyproject.toml, unless
`ARGS=--upgrade` or `ARGS='--upgrade-package NAME'` asks for newer ones.
"""

import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]
CONSTRAINTS = REPOSITORY / "constraints.txt"
HEADER = """\
# `make` installs these versions, and CI tests them. pyproject.toml has the ranges for users.
# `make constraints` writes this file.
"""
# Daft needs an older pyarrow than users get, and its extra must not hold the tests back.
UNPINNED_EXTRA = "benchmarks"


def resolve(options: list[str]) -> list[str]:
    """Returns one set of pins that serves every platform and every supported Python."""
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    extras = [extra for extra in project["optional-dependencies"] if extra != UNPINNED_EXTRA]
    with tempfile.TemporaryDirectory() as folder:
        # uv prefers the versions that it finds in its output file.
        output = Path(shutil.copy(CONSTRAINTS, folder))
        command = [
            *(sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml"),
            *(f"--extra={extra}" for extra in extras),
            *("--universal", "--fork-strategy", "fewest"),
            *("--python-version", project["requires-python"].removeprefix(">=")),
            *("--quiet", "--no-annotate", "--no-header", "--output-file", output, *options),
        ]
        if status := subprocess.run(command, cwd=REPOSITORY).returncode:
            sys.exit(status)
        return output.read_text().splitlines()


if __name__ == "__main__":
    pins = resolve(sys.argv[1:])
    CONSTRAINTS.write_text(HEADER + "".join(f"{pin}\n" for pin in pins))
    print(f"constraints.txt now has {len(pins)} pins.")
