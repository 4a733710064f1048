"""Reads only the start of an archive, for a trial that ends inside it."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice

from latent_assets.hashing import digest_json
from latent_assets.sources import Sample, ShardSource, Stamp


class FirstSamples:
    """Offers the first `count` samples of an archive that holds more, as if they were all."""

    def __init__(self, archive: ShardSource, count: int) -> None:
        self._archive = archive
        self._count = count
        self._unread: Iterator[Sample] = iter(())

    def stamp(self) -> Stamp:
        return self._marked(self._archive.stamp())

    def samples(self, stamp: Stamp | None = None) -> Iterator[Sample]:
        self._unread = self._archive.samples()
        for sample in islice(self._unread, self._count):
            yield replace(sample, share=1 / self._count)

    def stamp_as_read(self, seen: Mapping[str, str]) -> Stamp | None:
        self._pass_over_the_rest()
        stamp = self._archive.stamp_as_read(seen)
        return self._marked(stamp) if stamp else None

    def label(self, key: str) -> int:
        self._pass_over_the_rest()
        return self._archive.label(key)

    def caption(self, key: str) -> str | None:
        self._pass_over_the_rest()
        return self._archive.caption(key)

    def _marked(self, stamp: Stamp) -> Stamp:
        """Change the digest, so that no run takes this part's sample table for the whole's."""
        return stamp._replace(digest=digest_json([stamp.digest, self._count]))

    def _pass_over_the_rest(self) -> None:
        """Read on without decoding, since an archive's labels and captions may come last."""
        deque(self._unread, maxlen=0)
