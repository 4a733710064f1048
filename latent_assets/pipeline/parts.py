"""A part is one of several processes that divide the shards, and share nothing but the store."""

import re
from collections import deque
from typing import NamedTuple, Self

from latent_assets.errors import RecipeError
from latent_assets.pipeline.prepared import PreparedRecipe
from latent_assets.pipeline.running import encode_shards


class Part(NamedTuple):
    number: int
    total: int

    @classmethod
    def parse(cls, text: str) -> Self:
        found = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
        if not found or int(found[1]) >= int(found[2]):
            raise RecipeError(f"--part is {text!r}. Use I/N, with I from 0 up to N-1, such as 0/8.")
        return cls(int(found[1]), int(found[2]))

    def __str__(self) -> str:
        return f"{self.number}/{self.total}"

    def has(self, shard: str) -> bool:
        return self.owner_of(shard) == self.number

    def owner_of(self, shard: str) -> int:
        # The name alone decides, so that parts which see plans of different lengths agree.
        return int(shard) % self.total


def recognize_other_shares(prepared: PreparedRecipe, part: Part) -> None:
    """If the other parts seem done, recheck their shards against this node's view of the files.

    Otherwise, a node with its own copy of the source would see other mtimes and never publish.
    """
    others = [shard for shard in prepared.shards if not part.has(shard)]

    def seems_done(shard: str) -> bool:
        if not (table := prepared.ledger.tables(shard).newest()):
            return False
        return all(prepared.receipt(each, shard, table.record) for each in prepared.producers)

    if all(prepared.ledger.files.map(seems_done, others)):
        # The results are dropped, since a shard that fails is reported by its own part.
        deque(encode_shards(prepared, others, stages=()), maxlen=0)
