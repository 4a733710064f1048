"""A fleet runs one pass on several devices or machines, each with a worker that writes shards."""

from latent_assets.aliases import keep_released_names
from latent_assets.pipeline.fleet.devices import LocalSlot, local_slots
from latent_assets.pipeline.fleet.dispatch import Fleet
from latent_assets.pipeline.fleet.ray_cluster import ray_slots

__all__ = ["Fleet", "LocalSlot", "local_slots", "ray_slots"]
keep_released_names(__name__)
