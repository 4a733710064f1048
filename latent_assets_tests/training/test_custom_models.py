"""A user's own models may store integer codes, or one vector of features for each sample."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, StackDataset

from latent_assets import LatentDataset, LatentLoader, ResumableSampler
from latent_assets.store import ColumnWriter, Ledger, PublishedShard, Snapshot
from latent_assets_tests.store.building import NO_STATS, SHARD, column, random_rows, table


def publish(path, columns, conventions, frames=()):
    """Publish a store. `columns` maps each column's name to the list of its rows."""
    ledger = Ledger(path)
    ledger.create()
    samples = table(len(columns["moments"])).model_copy(update={"frames": list(frames)})
    committed, described, versions = ledger.tables(SHARD).commit(samples), [], {}
    for n, (name, rows) in enumerate(columns.items()):
        fields = {"name": name, "fingerprint": f"{n:032}", "conventions": conventions}
        one = column(rows[0].dtype.name, "abc"[: rows[0].ndim]).model_copy(update=fields)
        writer = ColumnWriter(ledger, one, SHARD, "none")
        for row in rows:
            writer.append(row[None], NO_STATS)
        receipt = writer.commit(committed, {})
        described.append(one)
        versions[name] = ledger.find_receipt(one, SHARD, receipt.content).version
    fields = {name: getattr(receipt, name) for name in ("rows", "content", "table")}
    shard = PublishedShard(name=SHARD, rejected=0, receipts=versions, **fields)
    ledger.snapshots.commit(
        Snapshot(recipe={}, classes=[], columns=described, shards=[shard], statistics={})
    )
    return path


def codes(*shape):
    return np.random.default_rng(shape).integers(2**30, size=shape, dtype=np.int32)


def code_store(path, rows, frames=()):
    columns = {"moments": rows, "moments_flip": [row + 1 for row in rows]}
    return publish(path, columns, {"discrete": True}, frames)


def assert_holds_each_row(batches, rows):
    assert sorted(row for batch in batches for row in batch["label"]) == [*range(len(rows))]
    assert 0 < sum(batch["flipped"].sum() for batch in batches) < len(rows)
    for batch in batches:
        for row, flipped, found in zip(
            *map(batch.get, ("label", "flipped", "latents")), strict=True
        ):
            wanted = rows[row].astype(np.int64) + int(flipped)
            np.testing.assert_array_equal(found.numpy(), wanted, strict=True)


@pytest.mark.parametrize(("shape", "workers"), [((5,), 0), ((3, 5), 0), ((3, 32, 32), 1)])
def test_codes_come_as_they_were_stored(tmp_path, shape, workers):
    rows = codes(12, *shape)
    dataset = LatentDataset(code_store(tmp_path, rows))
    assert_holds_each_row(list(LatentLoader(dataset, 5, num_workers=workers)), rows)
    sampler = ResumableSampler(dataset, 4)
    assert_holds_each_row(list(DataLoader(dataset, batch_sampler=sampler)), rows)
    first = dataset[0]["latents"]
    torch.testing.assert_close([dataset.normalize(first), dataset.denormalize(first)], [first] * 2)


def test_codes_in_buckets_are_kept_apart_but_two_stores_share_a_bucket(tmp_path):
    def dataset(name, sides):
        frames = [[8 * h, 8 * w, 8 * h, 8 * w, 0, 0, 0] for h, w in sides]
        rows = [codes(*side) + n for n, side in enumerate(sides)]
        return LatentDataset(code_store(tmp_path / name, rows, frames)), rows

    first, rows = dataset("first", [(2, 3), (3, 2)] * 6)
    assert_holds_each_row(list(LatentLoader(first, 4)), rows)
    assert_holds_each_row([pair[0] for pair in LatentLoader(StackDataset(first, rows), 4)], rows)
    joined = first + dataset("second", [(3, 2), (2, 3)])[0]
    shapes = sorted(batch["latents"].shape for batch in LatentLoader(joined, 7))
    assert shapes == [(7, 2, 3), (7, 3, 2)]


@pytest.mark.parametrize(
    "call",
    [
        lambda path: LatentDataset(path, "channel"),
        lambda path: LatentDataset(path, latents="mean"),
        lambda path: LatentDataset(path, latents="moments"),
        lambda path: LatentDataset(path).sample(torch.zeros(2, 4)),
    ],
)
def test_what_makes_no_sense_for_codes_is_refused(tmp_path, call):
    with pytest.raises(ValueError, match="holds a tokenizer's integer codes"):
        call(code_store(tmp_path, codes(2, 4)))


def test_features_may_be_one_vector_for_each_sample(tmp_path):
    plain, levels = random_rows(6, 5), np.arange(30, dtype=np.int8).reshape(6, 5)
    scales = np.arange(1, 7, dtype="<f4")[:, None]
    columns = {
        "moments": random_rows(6, 2, 2, 2),
        "features/plain": plain,
        "features/int8": np.concatenate([levels, scales.view(np.int8)], axis=1),
    }
    (batch,) = LatentLoader(LatentDataset(publish(tmp_path, columns, {}), "none"), 6, shuffle=False)
    np.testing.assert_array_equal(batch["features"]["plain"], plain)
    np.testing.assert_array_equal(batch["features"]["int8"], levels * scales)
