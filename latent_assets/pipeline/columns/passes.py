"""This module divides columns among passes, so that a large text encoder has the device alone.

A pass of its own costs such an encoder next to nothing, because the sample tables hold the captions
and no image is read again. So the rule need not know how much memory the devices have.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable

from latent_assets.pipeline.columns.contract import ColumnProducer
from latent_assets.pipeline.columns.text import TextProducer

MAX_SHARING_BYTES = 4 * 2**30
"""A text encoder whose weights take more of a device than this shares it with no other model."""


def needs_the_device_alone(producer: ColumnProducer) -> bool:
    return isinstance(producer, TextProducer) and producer.model.device_bytes > MAX_SHARING_BYTES


def in_passes(producers: Iterable[ColumnProducer]) -> list[list[ColumnProducer]]:
    """Group the columns by pass. Those whose models share the device come first."""
    sharing: list[ColumnProducer] = []
    alone: dict[Hashable, list[ColumnProducer]] = defaultdict(list)
    for producer in producers:
        if needs_the_device_alone(producer):
            alone[producer.model_call].append(producer)
        else:
            sharing.append(producer)
    return [group for group in (sharing, *alone.values()) if group]
