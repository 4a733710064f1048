"""The library's functions take Python's values, and give typed reports and exceptions."""

import inspect
import json
import os
import pickle
import pkgutil
import re

import pytest

import latent_assets as la
from latent_assets.demo import DEFAULT_FOLDER, prepare_demo
from latent_assets_tests.cli.calling import as_json
from latent_assets_tests.datasets import (
    REPOSITORY,
    contents,
    jpeg,
    python_examples,
    write_files,
    write_tar,
)

pytestmark = pytest.mark.usefixtures("networks_loaded_once")

FUNCTIONS = ["export", "gc", "import_cache", "plan", "preview", "run", "status", "verify"]


def test_a_recipe_may_be_a_path_a_mapping_an_object_or_keywords(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    report = la.run(str(project.recipe_file()))
    assert (report.samples, report.encoded["vae_moments"], report.complete) == (10, 10, True)
    assert repr(report) == (
        "RunReport(samples=10, rejected=0, complete=True, snapshot=1, "
        "encoded={'vae_moments': 10, 'encoder_features': 0})"
    )
    for recipe in (project.recipe_file(), project.settings, la.Recipe(**project.settings)):
        assert la.run(recipe, store=project.open()).encoded["vae_moments"] == 0
        assert la.plan(recipe, image={"size": 16}).to_encode["vae_moments"] == 10
    assert la.run(**project.settings).snapshot == 1


def test_reports_have_the_keys_of_the_commands_and_declare_each(project, tmp_path):
    recipe, store = project.recipe_file(limit=9), project.store
    first = la.run(recipe)
    pairs = [
        (la.run(recipe), ["run", recipe]),
        (la.status(store), ["status", store]),
        (la.verify(store), ["verify", store]),
        (la.gc(store, dry_run=True), ["gc", store, "--dry-run"]),
        (la.preview(store, tmp_path / "a.png"), ["preview", store, "--out", tmp_path / "a.png"]),
    ]
    for report, command in pairs:
        assert report.as_dict() == as_json(*command)
    for report in [first, la.plan(recipe, limit=3, time=True), *(report for report, _ in pairs)]:
        assert (
            json.loads(json.dumps(report.as_dict())).keys() <= type(report).__annotations__.keys()
        )
        assert all(hasattr(report, name) for name in type(report).__annotations__)
        assert pickle.loads(pickle.dumps(report)) == report


@pytest.mark.parametrize(
    ("function", "keywords", "message"),
    [
        ("run", {"batchsize": 2}, "Did you mean 'batch_size'"),
        ("run", {"rehsh": True}, "Did you mean 'rehash'"),
        ("plan", {"timed": True}, "Did you mean 'time'"),
        ("plan", {"part": "0/2"}, "all parts together"),
        ("run", {"part": (2, 2)}, "Use I/N"),
        ("run", {"part": 0}, "Use I/N"),
        ("run", {"progress": "yes"}, "True, False or a function"),
    ],
)
def test_a_wrong_keyword_is_named(project, function, keywords, message):
    with pytest.raises(la.RecipeError, match=message):
        getattr(la, function)(project.recipe_file(), **keywords)


def test_a_wrong_argument_changes_nothing(project):
    project.run()
    before, out = contents(project.folder), project.folder / "out"
    for call in [
        lambda: la.gc(project.store, keep=0),
        lambda: la.export(project.store, "edm2", out, seed=-1),
        lambda: la.export(project.store, "edm2", out, default_label=1.5),
        lambda: la.preview(project.store, samples=65),
    ]:
        with pytest.raises(la.RecipeError, match="must be an integer"):
            call()
    assert contents(project.folder) == before


def test_parts_and_devices_as_keywords(project):
    recipe = project.recipe_file(ray="auto")
    assert not la.run(recipe, part=(1, 2), devices="cpu").complete
    assert la.run(recipe, part="0/2", devices="cpu").complete


def test_a_failed_run_carries_its_partial_report(project):
    write_tar(project.source / "good.tar", {"x.jpg": jpeg(0)})
    write_files(project.source, {"bad.tar": b"x" * 600})
    with pytest.raises(la.RunError, match="cut short") as caught:
        la.run(project.recipe_file())
    report = pickle.loads(pickle.dumps(caught.value)).report
    assert (report.samples, report.encoded["vae_moments"], report.complete) == (11, 11, False)


def test_progress_goes_to_a_bar_a_function_or_nowhere(project, capsys):
    events = []
    la.run(project.recipe_file(), progress=events.append)
    assert [(e.samples, e.fraction) for e in (events[0], events[-1])] == [(0, 0), (10, 1)]
    assert events == sorted(events)
    la.verify(project.store, progress=False)
    assert capsys.readouterr() == ("", "")
    la.verify(project.store)
    out, err = capsys.readouterr()
    assert (out, "100% 10 samples" in err) == ("", True)


@pytest.mark.parametrize("stop", [KeyboardInterrupt, ZeroDivisionError])
def test_a_progress_function_can_stop_a_run(project, stop):
    def listen(event):
        if event.samples == 10:
            raise stop

    with pytest.raises(stop) as caught:
        la.run(project.recipe_file(), progress=listen)
    assert not caught.value.report.complete
    assert la.run(project.recipe_file()).complete


def test_damage_raises_unless_it_is_being_repaired(project, caplog):
    project.run()
    assert la.verify(project.open())
    os.truncate(next(project.store.rglob("c.0*")), 10)
    with pytest.raises(la.DamagedStoreError, match="repair=True") as caught:
        la.verify(project.store)
    assert (bool(caught.value.report), len(caught.value.report.damage)) == (False, 1)
    assert not la.verify(project.store, repair=True)
    assert "Run the recipe to mend it" in caplog.text
    la.run(project.recipe_file())
    assert la.verify(str(project.store)).ok


def test_an_open_store_exports_its_own_snapshot(project, tmp_path):
    project.run()
    earlier = project.open()
    write_files(project.source, {"dog/new.jpg": jpeg(50)})
    project.run()
    assert (
        la.export(earlier, format="repa", out=tmp_path / "a", source=project.source).samples == 10
    )
    assert la.status(earlier).samples == 11
    vae = project.settings["vae"]
    report = la.import_cache(tmp_path / "a", "repa", tmp_path / "b", vae=vae, num_workers=0)
    assert (report.samples, report.encoded["vae_moments"]) == (10, 0)


def test_every_public_name_is_listed_and_no_module_can_shadow_one():
    assert set(la.__all__) <= set(dir(la))
    assert not set(la.__all__) & {module.name for module in pkgutil.iter_modules(la.__path__)}
    page = (REPOSITORY / "docs/library.md").read_text()
    for name in la.__all__:
        assert getattr(la, name).__name__ == name
        assert re.search(rf"`(la\.)?{name}\b", page)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_documents_each_argument_and_gives_an_example(name):
    function = getattr(la, name)
    documented = re.findall(r"^    \**([a-z_]+): ", inspect.getdoc(function), re.M)
    assert documented == list(inspect.signature(function).parameters)
    assert f">>> la.{name}(" in function.__doc__.replace("report = ", "")


def test_the_manuals_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prepare_demo(DEFAULT_FOLDER)
    names = {}
    for example in python_examples("library.md"):
        exec(example, names)
    assert len(list(tmp_path.glob("cache/*/*.npz"))) == len(la.open_store("photos.zarr")) == 32


def test_an_import_records_or_refuses_each_setting(project, tmp_path):
    project.run()
    cache, store = la.export(project.store, "edm2", tmp_path / "cache").path, tmp_path / "new"
    declared = {"vae": project.settings["vae"], "preset": None, "num_workers": 0}
    for wrong, message in [
        ({"storage": "float16", "features": ["dinov2-vit-s"]}, "Leave out features, storage"),
        ({"image": {"size": 64}}, "is for 32 px, not 64"),
    ]:
        with pytest.raises(la.RecipeError, match=message):
            la.import_cache(cache, "edm2", store, **declared, **wrong)
    la.import_cache(cache, "edm2", store, **declared, image={"crop": "bicubic"})
    assert la.status(store).columns["moments"]["conventions"]["crop"] == "bicubic"


def test_an_export_stays_out_of_a_moved_source(project):
    project.run()
    moved = project.source.rename(project.folder / "moved")
    with pytest.raises(la.RecipeError, match="only read"):
        la.export(project.store, "repa", moved / "out", source=moved)
