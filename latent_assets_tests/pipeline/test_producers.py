"""Every kind of column producer is held to the same contract. A new one needs a line in `CASES`."""

import numpy as np
import pytest

from latent_assets.pipeline import STAGES
from latent_assets.pipeline.columns.contract import ColumnProducer
from latent_assets.pipeline.columns.model_pool import ModelPool
from latent_assets.pipeline.columns.samples import SampleProducer
from latent_assets.pipeline.columns.text import CaptionProducer
from latent_assets_tests.datasets import jpeg, npy, write_files

T5 = {"name": "t5", "model": "google-t5/t5-small", "max_length": 8}
RESNET = {"name": "net", "model": "timm:resnet18", "input_size": 32}


def image(number):
    return {"jpg": jpeg(number)}


def captioned(number):
    return {"jpg": jpeg(number), "txt": f"It has {number} legs.".encode()}


def cached(number):
    return {"npy": npy(np.full((8, 4, 4), number + 1, "f4"))}


# For each column, this gives the recipe's settings and the files of a numbered sample.
CASES = {
    "moments_flip": ({"image": {"size": 32, "flip": True}}, image),
    "features/net": ({"features": [RESNET]}, image),
    "text/t5": ({"text": [T5]}, captioned),
    "text_mask/t5": ({"text": [T5 | {"padded": True, "text_mask": True}]}, captioned),
    "controls/control": ({"controls": "partners"}, image),
    "mask": ({"mask": "partners"}, image),
    "moments": ({"cache_format": "edm2", "vae": {"model": "builtin:tiny"}}, cached),
}


def fill(project, column, numbers):
    settings, files_of = CASES[column]
    project.settings |= settings | {"source": "samples", "shard_size": 8}
    for place, number in enumerate(numbers):
        files = {f"samples/{place}.{suffix}": data for suffix, data in files_of(number).items()}
        write_files(project.folder, files | {f"partners/{place}.jpg": jpeg(number)})
    return next(p for p in project.prepared().producers if p.column.name == column)


def test_every_stage_and_every_class_has_a_case(tmp_path, project):
    producers, settings = [], project.settings
    for number, column in enumerate(CASES):
        project.folder, project.settings = tmp_path / str(number), dict(settings)
        producers.append(fill(project, column, [0]))
    assert {producer.stage for producer in producers} == set(STAGES)
    bases = {ColumnProducer, SampleProducer, CaptionProducer}
    classes = {subclass for base in bases for subclass in base.__subclasses__()}
    assert set(map(type, producers)) == classes - bases


@pytest.mark.parametrize("column", CASES)
def test_the_rows_are_as_described_and_carried_rows_equal_new_ones(project, column):
    producer = fill(project, column, [0, 1, 2, 3])
    project.run()
    before = project.by_key(column)
    shape = producer.sample_shape(ModelPool(project.prepared().recipe))
    for row in before.values():
        assert row.dtype == producer.column.dtype
        assert [
            found if wanted else None for found, wanted in zip(row.shape, shape, strict=True)
        ] == [*shape]
    assert producer.reads_captions == producer.column.is_of_captions

    assert fill(project, column, [3, 4, 1, 0]).column == producer.column
    results, _ = project.encode()
    (report,) = (each for each in results["00000"].columns if each.producer.column.name == column)
    assert report.receipt.provenance["carried_over"] == 3
    assert report.encoded == int(producer.runs_a_model)

    updated = project.by_key(column)
    project.store = project.folder / "fresh.zarr"
    project.run(store="fresh.zarr")
    for key, row in project.by_key(column).items():
        np.testing.assert_allclose(updated[key], row, atol=1e-4)
