"""Controls and masks are stored beside their targets, and a rerun encodes only what changed."""

import shutil
import signal
import subprocess
from collections import Counter

import numpy as np
import pytest
from PIL import Image, ImageOps

import latent_assets as la
from latent_assets.errors import RecipeError, RunError
from latent_assets.models import KlVae
from latent_assets.models.factories.model import FactoryVae
from latent_assets.pipeline.estimate.dry_run import DryRun
from latent_assets.pipeline.stages.decode import DecodePool
from latent_assets_tests import reference
from latent_assets_tests.cli.calling import as_json, invoke
from latent_assets_tests.crashing import crashing_at
from latent_assets_tests.datasets import (
    call,
    encoded,
    jpeg,
    picture,
    spy,
    tool,
    write_files,
    write_parquet,
)
from latent_assets_tests.processes import started, wait_for
from latent_assets_tests.test_factories import MINE, pooled, write_model
from latent_assets_tests.views import same, view

pytestmark = pytest.mark.usefixtures("networks_loaded_once")

RESNET = {"name": "net", "model": "timm:resnet18", "input_size": 32}
DEPTH = {"name": "depth", "folder": "depth"}
STYLE = {"name": "style", "folder": "style", "fit": "own", "image": {"size": 48}}


def png(image):
    return encoded(image, "PNG", compress_level=1)


def partner_files(stem, seed):
    return {
        f"depth/{stem}.png": png(ImageOps.invert(picture(seed))),
        f"style/{stem}.jpg": jpeg(seed + 50),
        f"masks/{stem}.png": png(picture(seed).convert("L")),
    }


@pytest.fixture
def pairs(project):
    for seed, key in enumerate(project.files):
        write_files(project.folder, partner_files(key.removesuffix(".jpg"), seed))
    project.settings |= {"controls": [DEPTH, STYLE], "mask": "masks"}
    return project


def file_of(project, folder, key):
    (path,) = (project.folder / folder).glob(key.replace(".jpg", ".*"))
    return path


def work(project, **changes):
    """Run, and return how many rows each column has encoded."""
    results, coverage = project.encode(**changes)
    assert coverage.complete
    rows = Counter()
    for result in results.values():
        rows.update({each.producer.column.name: each.encoded for each in result.columns})
    return dict(+rows)


def plan(project, **changes):
    return as_json("plan", project.recipe_file(**changes))


def assert_equals_a_fresh_store(project, **changes):
    project.run(store="fresh.zarr", **changes)
    assert same(view(project.store), view(project.folder / "fresh.zarr"))


def test_the_columns_have_the_values_of_the_reference(pairs, vae_folder):
    with spy(KlVae, "load") as load:
        pairs.run(image={"size": 32, "flip": True}, num_workers=1)
    assert load.call_count == 1
    store = pairs.open()
    assert store.columns == [
        *("moments", "moments_flip", "controls/depth", "controls_flip/depth", "controls/style"),
        "mask",
    ]

    def crops(folder, size):
        files = (file_of(pairs, folder, key).read_bytes() for key in store.keys)
        return np.stack([reference.adm_crop(file, size) for file in files])

    depth = crops("depth", 32)
    expected = {
        "controls/depth": reference.moments(vae_folder, depth),
        "controls_flip/depth": reference.moments(vae_folder, depth[:, :, ::-1]),
        "controls/style": reference.moments(vae_folder, crops("style", 48)),
    }
    for column, moments in expected.items():
        assert reference.worst_error(store.read(column, range(10)), moments) < 1e-4
    np.testing.assert_array_equal(store.read("mask", range(10)), crops("masks", 32)[..., 0])

    both = np.concatenate([expected["controls/depth"], expected["controls_flip/depth"]])
    stats = store.stats("controls/depth")
    np.testing.assert_allclose(
        [stats.mean, stats.std], reference.latent_statistics(both), atol=1e-4
    )
    assert set(store.snapshot.statistics) == {"latents", "controls/depth", "controls/style"}
    assert store.column("controls/style").conventions["fit"] == "own"
    assert as_json("status", pairs.store)["columns"]["mask"]["shapes"] == [[32, 32]]


def test_in_buckets_each_partner_has_its_shape(pairs, vae_folder):
    image = {"size": 64, "crop": "musubi"}
    controls = [DEPTH, STYLE | {"image": {"crop": "whole", "size": 48, "step": 8}}]
    controls.append({"name": "fitted", "folder": "style", "fit": "target"})
    pairs.settings |= {"image": image, "controls": controls}
    pairs.run()
    targets, masks = pairs.by_key(), pairs.by_key("mask")
    assert len({row.shape for row in targets.values()}) > 1
    for column in ["controls/depth", "controls/fitted"]:
        assert all(row.shape == targets[key].shape for key, row in pairs.by_key(column).items())
    for key, row in pairs.by_key("controls/style").items():
        assert masks[key].shape == tuple(8 * side for side in targets[key].shape[1:])
        style = Image.open(file_of(pairs, "style", key))
        scale = 48 / np.sqrt(style.width * style.height)
        whole = style.resize([8 * round(side * scale / 8) for side in style.size], Image.LANCZOS)
        assert reference.worst_error([row], reference.moments(vae_folder, [whole])) < 1e-4

    # A control that fits its target follows the target into another bucket.
    write_files(pairs.source, {"cat/0.jpg": encoded(picture(0).resize((60, 200)))})
    for folder in ["depth", "masks"]:
        path = file_of(pairs, folder, "cat/0.jpg")
        path.write_bytes(png(Image.open(path).resize((60, 200))))
    assert work(pairs) == {"moments": 1, "controls/depth": 1, "controls/fitted": 1}
    assert pairs.by_key("controls/fitted")["cat/0.jpg"].shape == (8, 16, 4)


def test_a_changed_partner_is_named_and_only_it_is_encoded(pairs):
    pairs.run()
    assert (plan(pairs)["changes"], work(pairs)) == ([], {})
    write_files(pairs.folder, {"depth/cat/5.png": png(picture(5))})
    found = plan(pairs)
    assert found["changes"] == ["1 file whose control depth changed"]
    assert found["columns"]["controls/depth"]["why"] == found["changes"]
    assert {name for name, column in found["columns"].items() if column["encoded"]} == {
        "controls/depth"
    }
    assert work(pairs) == {"controls/depth": 1}

    write_files(pairs.folder, {"masks/dog/7.png": png(Image.new("L", picture(7).size, 99))})
    assert plan(pairs)["changes"] == ["1 file whose mask changed"]
    assert work(pairs) == {}
    assert (pairs.by_key("mask")["dog/7.jpg"] == 99).all()

    write_files(pairs.source, {"cat/1.jpg": encoded(ImageOps.flip(picture(1)))})
    assert plan(pairs)["changes"] == ["1 file changed"]
    assert work(pairs) == {"moments": 1}
    assert_equals_a_fresh_store(pairs)


def test_the_ui_names_the_target_of_a_changed_control(pairs):
    pairs.run()
    write_files(pairs.folder, {"depth/cat/5.png": png(picture(5))})
    prepared = pairs.prepared()
    with DecodePool(prepared.loader, 0) as pool:
        dry_run = DryRun(prepared, pool)
        dry_run.assess_shards()
    reason = "1 file whose control depth changed (first: cat/5.jpg)"
    assert dry_run.reasons_by_shard() == {"00001": reason}


def test_partners_come_and_go_without_encoding_a_target(pairs, caplog):
    assert work(pairs, controls=None, mask=None) == {"moments": 10}
    assert plan(pairs, controls=[DEPTH])["columns"]["mask"]["why"] == ["a new column"]
    assert work(pairs, controls=[DEPTH]) == {"controls/depth": 10}
    assert work(pairs) == {"controls/style": 10}
    assert work(pairs, controls=[STYLE, DEPTH]) == {}
    assert "WARNING" not in caplog.text
    assert work(pairs, controls=None, mask=None) == {}
    assert pairs.open().columns == ["moments"]
    assert "lacks the published controls/style, controls/depth" in caplog.text
    assert work(pairs) == {}
    assert_equals_a_fresh_store(pairs)

    controls = [DEPTH | {"fit": "target"}, STYLE | {"image": {"size": 64}}]
    found = plan(pairs, controls=controls, mask="alpha")
    assert found["changes"] == []
    assert {name: column["why"] for name, column in found["columns"].items()} == {
        "moments": [],
        "controls/depth": ["controls.depth.fit aligned → target"],
        "controls/style": ["controls.style.image.size 48 → 64"],
        "mask": ["mask.channel red → alpha"],
    }
    # The rows have 8 channels of 8x8 float32 values, or 32x32 bytes, and a checksum.
    sizes = [found["columns"][name]["bytes"] for name in ("controls/style", "mask")]
    assert sizes == [10 * (2048 + 20), 10 * (1024 + 20)]


def test_a_sample_with_a_wrong_partner_is_rejected_until_that_is_mended(pairs):
    path = pairs.folder / "depth/cat/2.png"
    sound, (width, height) = path.read_bytes(), picture(2).size
    path.write_bytes(png(picture(2).resize((50, 40))))
    pairs.run()
    assert f"is 50x40, but its target is {width}x{height}" in pairs.open().rejects["cat/2.jpg"]
    (pairs.folder / "masks/dog/6.png").unlink()
    with pytest.raises(RunError, match=r"2 of 10 .*dog/6\.jpg \(its mask is unusable: there is no"):
        pairs.run()
    write_files(pairs.folder, partner_files("dog/6", 6) | {"depth/cat/2.png": sound})
    assert work(pairs) == {"moments": 1, "controls/depth": 1, "controls/style": 1}
    assert_equals_a_fresh_store(pairs)


def test_one_target_with_two_controls_is_no_duplicate(pairs):
    write_files(pairs.source, {"dog/again.jpg": jpeg(9)})
    write_files(pairs.folder, partner_files("dog/again", 9) | {"style/dog/again.jpg": jpeg(77)})
    assert pairs.encode()[1].duplicates == 0
    write_files(pairs.folder, partner_files("dog/again", 9))
    assert pairs.encode()[1].duplicates == 1


def test_an_alpha_mask_needs_no_vae_and_follows_its_target(project):
    def cutout(alpha):
        image = picture(0)
        image.putalpha(alpha)
        return {"cat/cutout.png": png(image)}

    project.settings |= {"mask": "alpha", "vae": "none", "features": [RESNET]}
    for alpha in (40, 80):
        write_files(project.source, cutout(alpha))
        project.run()
        found = {key: np.unique(mask).tolist() for key, mask in project.by_key("mask").items()}
        assert found == {key: [255] for key in project.files} | {"cat/cutout.png": [alpha]}


def test_controls_come_from_a_column_of_a_parquet_file(project, vae_folder):
    after, before = ([{"bytes": jpeg(n + first)} for n in range(4)] for first in (0, 20))
    project.settings |= {"source": "rows", "controls": {"column": "before", "fit": "target"}}
    write_parquet(project.folder / "rows/0.parquet", {"after": after, "before": before})
    project.run()
    before[2] = {"bytes": jpeg(99)}
    write_parquet(project.folder / "rows/0.parquet", {"after": after, "before": before})
    assert work(project) == {"controls/control": 1}
    expected = reference.moments(vae_folder, [reference.adm_crop(c["bytes"], 32) for c in before])
    assert reference.worst_error(project.open().read("controls/control", range(4)), expected) < 1e-4


def test_a_factorys_vae_is_loaded_once_for_targets_and_controls(pairs, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_model(pairs.folder)
    with spy(FactoryVae, "load") as load:
        pairs.run(vae=MINE)
    assert load.call_count == 1
    for key, row in pairs.by_key("controls/style").items():
        crop = reference.adm_crop(file_of(pairs, "style", key).read_bytes(), 48)
        np.testing.assert_allclose(row[:3], pooled([crop])[0], atol=1e-5)


def test_a_controls_size_must_suit_the_vae(pairs):
    with pytest.raises(RecipeError, match=r"for the control style, image\.size is 50"):
        pairs.run(controls=STYLE | {"image": {"size": 50}})


def test_gc_keeps_the_partners_and_a_repair_restores_them(pairs):
    pairs.run()
    write_files(pairs.folder, {"depth/cat/5.png": png(picture(5))})
    pairs.run()
    before, files = view(pairs.store), set(pairs.store.rglob("c.*"))
    as_json("gc", pairs.store, "--keep", "1")
    (removed,) = files - set(pairs.store.rglob("c.*"))
    assert "controls/depth" in str(removed)
    assert invoke("verify", pairs.store).exit_code == 0

    for column in ["mask", "controls/style"]:
        damaged = min((pairs.store / "columns" / column).rglob("c.*"))
        damaged.write_bytes(b"\xff\0" + damaged.read_bytes()[2:][::-1])
    assert invoke("verify", pairs.store, "--repair").exit_code == 1
    assert plan(pairs)["columns"]["mask"]["why"] == ["1 shard damaged"]
    assert set(work(pairs)) == {"controls/style"}
    assert same(view(pairs.store), before)


@pytest.mark.slow
def test_a_crash_anywhere_leaves_readers_the_old_or_the_new_pairs(pairs):
    pairs.run()
    old, start = view(pairs.store), shutil.copytree(pairs.store, pairs.folder / "start")
    write_files(pairs.folder, {"depth/cat/5.png": png(picture(5))})
    write_files(pairs.folder, {"masks/cat/5.png": png(picture(5))})
    pairs.run()
    new, crashed, operation = view(pairs.store), True, 0
    while crashed:
        shutil.rmtree(pairs.store)
        shutil.copytree(start, pairs.store)
        operation += 3
        with crashing_at(operation) as crashed:
            pairs.run()
        assert same(view(pairs.store), old) or same(view(pairs.store), new)
        assert work(pairs) in ({}, {"controls/depth": 1})
        assert same(view(pairs.store), new)
    assert operation > 30


@pytest.mark.slow
def test_a_killed_run_is_finished_on_two_devices(pairs):
    for seed in range(10, 100):
        files = partner_files(f"dog/{seed}", seed) | {f"images/dog/{seed}.jpg": jpeg(seed)}
        write_files(pairs.folder, files)
    command = tool("latent-assets"), "run", pairs.recipe_file()
    with started(*command, stderr=subprocess.DEVNULL) as run:
        wait_for(lambda: any(pairs.store.glob("columns/mask/*/00002")), step=0.002)
        run.kill()
        assert run.wait() == -signal.SIGKILL
    report = la.run(pairs.recipe_file(), devices="cpu,cpu")
    assert 0 < report.encoded["control_moments"] < 100
    assert_equals_a_fresh_store(pairs)


@pytest.mark.slow
def test_dagster_materializes_each_asset_alone(pairs):
    def materialize(asset, *partitions):
        definitions = "-m", "latent_assets.definitions"
        arguments = "asset", "materialize", *definitions, "--select", asset, *partitions
        result = call(tool("dagster"), *arguments, LATENT_ASSETS_RECIPE=pairs.recipe_file())
        assert result.returncode == 0, result.stderr
        return {path.name for path in pairs.store.glob("columns/*")} - {"zarr.json"}

    assert materialize("loss_masks", "--partition-range", "00000...00002") == {"mask"}
    assert materialize("control_moments", "--partition-range", "00000...00002") == {
        "mask",
        "controls",
    }
    assert work(pairs) == {"moments": 10}
    assert_equals_a_fresh_store(pairs)
