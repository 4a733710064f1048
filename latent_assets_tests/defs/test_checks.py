"""Each check passes on a sound store, and fails on the fault that it is for."""

import base64
import io
import re
from unittest import mock

import dagster as dg
import numpy as np
import pytest
from PIL import Image

from latent_assets.defs import checks, inspection, steps
from latent_assets.previews import PreviewBuilder
from latent_assets.sources.loose import LooseFiles
from latent_assets.store import ColumnWriter
from latent_assets_tests.datasets import contents, jpeg, spy, write_files
from latent_assets_tests.defs.materializing import materialize, materialized

TRAINED = {"vae": {"model": "builtin:tiny"}, "image": {"size": 64}}


def failed(result):
    """Return the faults of each failed check."""
    return {
        check.check_name: [row.data["fault"] for row in check.metadata["first_faults"].records]
        for check in result.get_asset_check_evaluations()
        if not check.passed and "first_faults" in check.metadata
    }


def picture_in(markdown):
    (data,) = re.findall(r"base64,([^)]+)\)", markdown)
    assert len(data) < 40_000
    return Image.open(io.BytesIO(base64.b64decode(data)))


def test_a_sound_run_passes_every_check_and_shows_its_pictures(define, project):
    result = materialize(define(**TRAINED, features=["dinov2-vit-s"]))
    evaluations = result.get_asset_check_evaluations()
    assert {(c.asset_key.path[-1], c.check_name, c.passed) for c in evaluations} == {
        (check.asset, check.name, True)
        for check in checks.CHECKS
        if check.asset not in ("text_embeddings", "control_moments", "loss_masks")
    }
    found = materialized(result)
    for asset in ("vae_moments", "encoder_features"):
        for shard, width, key in [("00000", 468, "1. `cat/0.jpg`"), ("00002", 236, "2. `dog/9")]:
            assert picture_in(found[asset, shard]["preview"]).width == width
            assert key in found[asset, shard]["preview"]
    stats = found["channel_stats", None]
    assert picture_in(stats["latents_chart"]).width == 468

    mean, log_variance = np.split(project.open().read("moments", range(10)).astype(float), 2, 1)
    assert stats["suggested_shift"] == float(f"{mean.mean():.4e}")
    scale = (mean.var() + np.exp(log_variance).mean()) ** -0.5
    assert stats["suggested_scale"] == float(f"{scale:.4e}")
    scale = project.open().column("moments").conventions["scaling_factor"]
    assert stats["model_scale"] == float(f"{scale:.4e}")


def test_a_sample_that_goes_missing(define, project):
    samples = LooseFiles.samples
    with mock.patch.object(LooseFiles, "samples", lambda *given: iter([*samples(*given)][1:])):
        found = failed(materialize(define(), last="00000", selection=["raw_shards"]))
    assert found == {
        "samples_accounted_for": ["shard 00000: cat/0.jpg in only one of the source and the store"]
    }


def test_too_many_rejects(define, project):
    write_files(project.source, {"cat/0.jpg": b"", "cat/1.jpg": b""})
    found = failed(materialize(define(), selection=["raw_shards"]))
    assert found == {
        "reject_share": [
            "2 of 10 inputs (20.0%) are rejected, but max_rejected allows 10%. Among them: "
            "cat/0.jpg (the file is empty), cat/1.jpg (the file is empty)"
        ]
    }


@pytest.mark.parametrize("is_published", [False, True])
def test_the_share_of_rejects_is_the_whole_stores(define, project, is_published):
    write_files(project.source, {"cat/0.jpg": b""})
    if is_published:
        project.run()
    result = materialize(define(), last="00000", selection=["raw_shards"])
    *_, check = result.get_asset_check_evaluations()
    assert (check.passed, check.metadata["share"].value) == (True, 0.1)


def test_a_column_that_was_left_behind(define, project):
    project.run(**TRAINED, features=["dinov2-vit-s"])
    write_files(project.source, {"cat/5.jpg": jpeg(50)})
    result = materialize(define(**TRAINED, features=["dinov2-vit-s"]), selection=["vae_moments"])
    assert failed(result) == {
        "columns_aligned": [
            "shard 00001: features/dinov2-vit-s is of files that have changed since (cat/5.jpg)"
        ]
    }


@pytest.mark.parametrize(
    ("harm", "check", "fault"),
    [
        (lambda rows: rows * np.nan, "values_finite", "not finite for cat/0.jpg"),
        (lambda rows: rows[::-1], "reconstruction_psnr", "is below 20"),
    ],
)
def test_rows_that_are_spoilt_on_their_way_to_the_store(define, harm, check, fault):
    append, definitions = ColumnWriter.append, define(**TRAINED, min_psnr=20, batch_size=4)
    with mock.patch.object(
        ColumnWriter, "append", lambda it, rows, *more: append(it, harm(rows), *more)
    ):
        assert fault in failed(materialize(definitions))[check][0]


def test_a_lost_file(define, project):
    project.run()
    next(project.store.glob("columns/moments/*/00000/*/c.*")).unlink()
    assert "is missing; `latent-assets verify" in failed(materialize(define()))["values_finite"][0]


def test_previews_stay_within_their_share_of_the_time(project, monkeypatch):
    results, _ = project.encode()
    clock, examine = mock.Mock(now=0.0), PreviewBuilder.examine
    clock.perf_counter = lambda: clock.now
    monkeypatch.setattr(inspection, "time", clock)

    def examine_slowly(*arguments):
        clock.now += 5
        return examine(*arguments)

    monkeypatch.setattr(PreviewBuilder, "examine", examine_slowly)
    inspecting = inspection.Inspection(project.prepared())
    for _ in range(200):
        clock.now += 10
        inspecting.inspect(results["00000"], draws=True, is_last=False)
    assert 10 <= clock.now - 2000 <= 0.011 * 2000


def test_a_run_that_encodes_nothing_draws_nothing(define, project):
    project.run()
    with spy(PreviewBuilder, "examine") as examine:
        assert materialize(define()).success
    assert not examine.called


def test_a_long_run_logs_its_progress(define, monkeypatch, capsys):
    monkeypatch.setattr(steps, "SECONDS_BETWEEN_REPORTS", 0)
    materialize(define())
    lines = re.findall(r"(\d+)%: (\d+) samples, .*(?:/s|image), .* left", capsys.readouterr().err)
    assert lines[0][1] == "3"
    assert lines[-1] == ("100", "10")


def test_checks_run_alone_on_what_is_finished(define, project):
    project.run()
    write_files(project.source, {"cat/0.jpg": jpeg(50)})
    definitions, before = define(), sorted(project.store.rglob("zarr.json"))
    selection = dg.AssetSelection.checks_for_assets("vae_moments")
    result = dg.materialize(
        definitions.assets, resources=definitions.resources, selection=selection
    )
    found = {check.check_name: check for check in result.get_asset_check_evaluations()}
    assert found["values_finite"].metadata["shards"].value == 2
    assert not found["reconstruction_psnr"].passed  # the weights are random
    assert "in shard 00001](data:image" in found["reconstruction_psnr"].metadata["preview"].value
    assert sorted(project.store.rglob("zarr.json")) == before


def test_the_checks_of_channel_stats_run_alone_and_write_nothing(define, project):
    def execute():
        definitions, selection = define(), dg.AssetSelection.checks_for_assets("channel_stats")
        given = {"resources": definitions.resources, "selection": selection}
        result = dg.materialize(definitions.assets, **given)
        assert not result.get_asset_materialization_events()
        return {c.check_name: c.passed for c in result.get_asset_check_evaluations()}

    assert execute() == {"store_complete": False, "up_to_date": False}
    assert not project.store.exists()
    project.run()
    assert execute() == {"store_complete": True, "up_to_date": True}
    write_files(project.source, {"cat/0.jpg": jpeg(50), "dog/new.jpg": jpeg(51)})
    before = contents(project.store)
    assert execute() == {"store_complete": False, "up_to_date": False}
    assert contents(project.store) == before


def test_text_embeddings_are_an_asset_of_their_own_and_captions_stay_text(define, project):
    write_files(project.source, {"cat/0.txt": b"![x](y) <b>=1+1"})
    text = {"name": "t5", "model": "google-t5/t5-small"}
    definitions = define(text=text, image={"size": 64, "crop": "bucket"})
    alone = materialize(definitions, selection=["text_embeddings"])
    assert [check.passed for check in alone.get_asset_check_evaluations()] == [True]
    assert materialized(alone)["text_embeddings", "00000"]["encoded"] == 4
    assert not (project.store / "columns/moments").exists()

    found = materialized(materialize(definitions))
    assert found["text_embeddings", "00000"]["encoded"] == 0
    shown = found["raw_shards", "00000"]["captions"].records[0]
    assert shown.data == {"key": "cat/0.jpg", "caption": "![x](y) <b>=1+1"}
    totals = found["channel_stats", None]
    assert totals["missing_captions"] == 9
    assert sum(row.data["samples"] for row in totals["buckets"].records) == 10
