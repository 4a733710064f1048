"""One pass over several devices or machines. Each has a worker, which writes to the store."""

from latent_assets.pipeline.fleet.devices import LocalSeat, local_seats
from latent_assets.pipeline.fleet.dispatch import Fleet
from latent_assets.pipeline.fleet.ray_cluster import ray_seats

__all__ = ["Fleet", "LocalSeat", "local_seats", "ray_seats"]
