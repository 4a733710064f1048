"""A plan says which files belong to which shard."""

from latent_assets.store.records.base import Record


class PlannedShard(Record):
    """A planned shard has its files, as paths below the source's root, and their kind."""

    kind: str
    files: list[str]


class Plan(Record):
    """A plan has the shards that one step of planning added, by name."""

    shards: dict[str, PlannedShard]
