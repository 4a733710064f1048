"""A run says which form each model got, how far off it is, and how many rows were redone."""

import io
import json
import logging
import re

import dagster as dg
import numpy as np
import pytest
from PIL import Image

from latent_assets.cli.terminal import reporting
from latent_assets.defs import definitions_from_environment
from latent_assets.models import FormUsed, Usage
from latent_assets.pipeline import UsageTally
from latent_assets_tests import reference, seeded
from latent_assets_tests.cli.calling import as_json, invoke
from latent_assets_tests.datasets import write_files
from latent_assets_tests.defs.materializing import materialize, materialized


def png(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def with_pictures(project, pictures):
    files = {f"{n}.png": png(pixels) for n, pixels in enumerate(pictures)}
    write_files(project.folder / "pictures", files)
    project.settings["source"] = "pictures"


def noise(count):
    return list(np.random.default_rng(0).integers(0, 256, (count, 32, 32, 3), np.uint8))


def error_of(stored, expected):
    halves = (np.s_[:, :4], np.s_[:, 4:])
    return max(reference.worst_error(stored[half], expected[half]) for half in halves)


def run(project, **changes):
    """Return the JSON, and the lines of the log."""
    result = invoke("run", project.recipe_file(**changes), "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout), result.stderr.splitlines()


@pytest.fixture
def overflowing(project):
    """Of two shards of three pictures, only the second has one that overflows in float16."""
    folder, (dark, bright) = seeded.save_vae_that_overflows_on_white(project.folder / "vae")
    with_pictures(project, [*(np.roll(dark, n, axis=0) for n in range(5)), bright])
    vae = {"model": str(folder), "pixel_range": [0, 1]}
    project.settings |= {"vae": vae, "precision": "float16", "shard_size": 3}
    return project


def test_one_line_and_the_json_give_the_error_of_what_is_stored(project, vae_folder):
    with_pictures(project, pictures := noise(2))
    totals, log = run(project, precision="bfloat16")
    stored = project.open().read("moments", [0, 1])
    error = error_of(stored, reference.moments(vae_folder, pictures))
    assert (totals["precision"], totals["redone"]) == ({"moments": "bfloat16"}, 0)
    assert totals["forms"] == [
        {
            "model": str(vae_folder),
            "precision": "bfloat16",
            "is_rescaled": False,
            "fast_path": None,
            "error": pytest.approx(error, rel=0.01),
            "columns": ["moments"],
        }
    ]
    assert log.count(f"The run used {vae_folder} in bfloat16 (error {error:.1e}).") == 1


def test_only_the_columns_that_were_encoded_are_named(project):
    totals, _ = run(project, precision="tf32")
    assert totals["precision"] == {"moments": "float32"}

    totals, log = run(project, precision="tf32", features=["dinov2-vit-s"])
    assert totals["precision"] == {"features/dinov2-vit-s": "float32"}
    assert [form["columns"] for form in totals["forms"]] == [["features/dinov2-vit-s"]]

    totals, log = run(project, precision="tf32", features=["dinov2-vit-s"])
    assert (totals["precision"], totals["forms"], totals["redone"]) == ({}, [], 0)
    assert not [line for line in log if "The run used" in line]


def test_redone_rows_are_counted_in_each_orientation(overflowing):
    totals, log = run(overflowing, image={"size": 32, "flip": True})
    assert totals["precision"] == dict.fromkeys(["moments", "moments_flip"], "float16, float32")
    assert totals["redone"] == 2
    assert [form["columns"] for form in totals["forms"]] == [["moments", "moments_flip"]]
    assert sum(line.endswith("It redid 2 rows in float32 after an overflow.") for line in log) == 1
    assert sum("overflowed in float16" in line for line in log) == 1


def test_the_assets_show_each_shards_form(overflowing, monkeypatch):
    monkeypatch.setenv("LATENT_ASSETS_RECIPE", str(overflowing.recipe_file()))
    definitions = definitions_from_environment(dg.BackfillPolicy.single_run())
    with dg.instance_for_test() as instance:
        result = materialize(definitions, last="00001", instance=instance)
        log = [entry.user_message for entry in instance.all_logs(result.run_id)]
    first, second = (materialized(result)["vae_moments", shard] for shard in ("00000", "00001"))
    assert (first["precision"], first["redone"]) == ("float16", 0)
    assert (second["precision"], second["redone"]) == ("float16, float32", 1)
    assert 1e-5 < first["error"] < 1e-2
    assert first["forms"] == f"{overflowing.folder}/vae in float16 (error {first['error']:.1e})"
    assert f"The run used {first['forms']}. It redid 1 row in float32 after an overflow." in log

    assert (
        "forms" not in materialized(materialize(definitions, last="00001"))["vae_moments", "00000"]
    )


def test_workers_report_their_forms_and_their_warning_shows_once(project):
    # Beside such a bias, bfloat16 has few digits left for the picture.
    vae_folder = seeded.save_vae(project.folder / "vae")
    seeded.edit_weights(vae_folder, lambda tensors: tensors["encoder.conv_in.bias"].add_(30))
    project.settings["vae"] = {"model": str(vae_folder)}
    with_pictures(project, pictures := noise(4))
    totals, log = run(project, precision="bfloat16", shard_size=2, devices="cpu,cpu")
    stored = project.open().read("moments", range(4))
    expected = reference.moments(vae_folder, pictures)
    errors = [error_of(stored[rows], expected[rows]) for rows in (np.s_[:2], np.s_[2:])]
    (form,) = totals["forms"]
    # One worker may be ready so early that it takes both shards, and measures on only one.
    assert form["error"] in [pytest.approx(error, rel=0.01) for error in errors]
    assert totals["precision"] == {"moments": "bfloat16"}
    assert len([line for line in log if re.match("warning: .* in bfloat16 is .* from", line)]) == 1


def test_warnings_that_differ_only_in_the_error_show_once(capsys):
    logger = logging.getLogger("latent_assets.pipeline.fleet")
    with reporting():
        for model, error in [("vae", "2.1e-02"), ("vae", "1.0e-01"), ("t5", "2.1e-02")]:
            logger.warning("%s in bfloat16 is %s from float32.", model, error)
    assert capsys.readouterr().err.splitlines() == [
        "warning: vae in bfloat16 is 2.1e-02 from float32.",
        "warning: t5 in bfloat16 is 2.1e-02 from float32.",
    ]


@pytest.mark.parametrize(
    ("errors", "worst", "words"),
    [([1e-3, 3e-3, 2e-3], 3e-3, "error 3.0e-03"), ([1e-3, None, 2e-3], None, "overflows")],
)
def test_the_worst_error_of_a_form_stands_for_all_devices(project, errors, worst, words):
    reports, tally = project.encode()[0].values(), UsageTally()
    for report, error in zip(reports, errors, strict=True):
        forms = (FormUsed("vae", "float16", error=error), FormUsed("vae", "tf32", error=1e-4))
        report.usage["moments"] = Usage(frozenset(["float16", "tf32"]), forms)
        tally.add(report)
    assert [form["error"] for form in tally.as_data()["forms"]] == [worst, 1e-4]
    assert (
        tally.describe() == f"The run used vae in float16 ({words}); vae in tf32 (error 1.0e-04)."
    )


def test_a_caption_that_is_redone_counts_once_for_its_two_columns(project, tmp_path):
    text = [seeded.save_clip(tmp_path / "clip")]
    report, tally = project.encode(text=text)[0]["00000"], UsageTally()
    for name in ("text/clip", "text_pooled/clip"):
        report.usage[name] = report.usage[name]._replace(redone=3)
    tally.add(report)
    assert tally.redone == 3


def test_a_run_that_fails_still_says_how_its_finished_shards_were_made(project):
    write_files(project.source, {f"dog/{n}.png": b"" for n in range(5)})
    assert as_json("run", project.recipe_file(), exit_code=1)["precision"] == {"moments": "float32"}
