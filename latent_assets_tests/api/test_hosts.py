"""The library works in a script, a thread and a notebook, and leaves its host as it was."""

import json
import logging
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import latent_assets as la
from latent_assets_tests.datasets import call, write_files

# The script has no `__main__` guard, so a worker that imported it would start a run of its own.
SCRIPT = """
import logging, os, signal, sys, warnings
import latent_assets as la

def state():
    loggers = [logging.root, logging.getLogger("latent_assets")]
    return (
        dict(os.environ), os.getcwd(), list(warnings.filters), warnings.showwarning,
        [signal.getsignal(number) for number in signal.Signals], sys.stdout, sys.stderr,
        [(logger.level, list(logger.handlers)) for logger in loggers],
    )

la.run
signal.signal(signal.SIGTERM, lambda *_: None)
before = state()
print(la.run("recipe.yaml", num_workers=1).encoded["vae_moments"])
os.unlink("images/cat/0.jpg")
print(la.run("recipe.yaml", progress=False).removed)
for old, new in zip(before, state()):
    assert old == new, (old, new) if not isinstance(old, dict) else old.items() ^ new.items()
print(sys.modules["huggingface_hub"].constants.HF_HUB_DISABLE_TELEMETRY)
"""


def test_a_script_is_warned_and_keeps_its_settings(project, monkeypatch):
    for name in [name for name in os.environ if "TELEMETRY" in name or "TORCHINDUCTOR" in name]:
        monkeypatch.delenv(name)
    project.recipe_file()
    (home := project.folder / "home").mkdir()
    write_files(project.folder, {"script.py": SCRIPT.encode()})
    # Should Dagster ever report its use, it reaches only a closed port of this machine.
    settings = {"DAGSTER_HOME": home, "DAGSTER_TELEMETRY_URL": "http://127.0.0.1:9"}
    result = call(sys.executable, "script.py", cwd=project.folder, HF_HUB_OFFLINE=1, **settings)
    assert (result.returncode, result.stdout.split()) == (0, ["10", "1", "True"]), result.stderr
    assert result.stderr.count("100%") == 1
    assert (
        sum("warning: " in line and "cat/0.jpg" in line for line in result.stderr.split("\n")) == 1
    )
    assert [*home.rglob(".telemetry"), *home.rglob("event.log")] == []


def test_the_hosts_log_file_stays_open(project):
    logger, handler = logging.getLogger("host"), logging.FileHandler(project.folder / "log", "w")
    logger.addHandler(handler)
    try:
        la.run(project.recipe_file())
        logger.warning("after the run")
    finally:
        logger.removeHandler(handler)
        handler.close()
    assert (project.folder / "log").read_text() == "after the run\n"


def test_calls_may_overlap_in_threads(project, monkeypatch):
    monkeypatch.delenv("DAGSTER_DISABLE_TELEMETRY")
    recipe, both_running = project.recipe_file(), threading.Barrier(2, timeout=120)

    def run(name):
        def listen(event):
            assert os.environ["DAGSTER_DISABLE_TELEMETRY"] == "1"
            if not event.samples:
                both_running.wait()

        return la.run(recipe, store=project.folder / name, progress=listen).samples

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(run, ["a.zarr", "b.zarr"])) == [10, 10]
    assert "DAGSTER_DISABLE_TELEMETRY" not in os.environ


@pytest.mark.slow
def test_a_notebook_shows_a_bar_warnings_and_the_preview(project, monkeypatch):
    from jupyter_client.manager import KernelManager

    for name in ("JUPYTER_RUNTIME_DIR", "IPYTHONDIR", "DAGSTER_HOME"):
        (project.folder / name).mkdir()
        monkeypatch.setenv(name, str(project.folder / name))
    project.recipe_file(num_workers=1)
    manager = KernelManager(transport="ipc", ip=str(project.folder / "k"))
    manager.start_kernel(cwd=project.folder)
    client = manager.blocking_client()

    def run_cell(code):
        outputs = []
        reply = client.execute_interactive(code, output_hook=outputs.append, timeout=240)
        assert reply["content"]["status"] == "ok", reply["content"]
        return [(output["msg_type"], json.dumps(output["content"])) for output in outputs]

    def shown(outputs, *kinds):
        return [content for kind, content in outputs if kind in kinds]

    try:
        client.start_channels()
        client.wait_for_ready(120)
        first = run_cell("import latent_assets as la, os\nla.run('recipe.yaml')")
        second = run_cell("os.unlink('images/cat/0.jpg')\nla.run('recipe.yaml', progress=False)")
        third = run_cell("la.preview('store.zarr', samples=1)")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert len(shown(first, "display_data")) == 1
    assert "10 samples" in shown(first, "update_display_data")[-1]
    assert "RunReport(samples=10" in shown(first, "execute_result")[0]
    assert [text for text in shown(first + second, "stream") if "Warning" in text] == []
    assert "cat/0.jpg" in "".join(shown(second, "stream"))
    assert "image/png" in shown(third, "execute_result")[0]
