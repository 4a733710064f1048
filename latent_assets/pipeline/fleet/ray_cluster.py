"""Seats on a Ray cluster: an actor for each GPU, or for each node if there are none."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from latent_assets.errors import RecipeError, RunError
from latent_assets.pipeline.fleet.devices import SERVING
from latent_assets.pipeline.processes import DiedError, Process

logger = logging.getLogger(__name__)

_SECONDS_TO_CONNECT = 10


class EncodingActor(Process):
    """Its models live in a child, which can give them a main thread and still take orders."""

    def __init__(self, cores: int) -> None:
        super().__init__(SERVING, {"OMP_NUM_THREADS": str(cores)})


class _ActorWorker:
    def __init__(self, ray: Any, actor: Any) -> None:
        self._ray = ray
        self._actor = actor

    def send(self, message: object) -> None:
        self._result_of(self._actor.send.remote(message))

    def receive(self) -> Any:
        return self._result_of(self._actor.receive.remote())

    def kill(self) -> None:
        self._ray.kill(self._actor)

    close = kill

    def _result_of(self, call: Any) -> Any:
        errors = self._ray.exceptions
        try:
            return self._ray.get(call)
        except errors.RayError as error:
            cause = getattr(error, "cause", None)
            failed_to_start = isinstance(error, errors.RayActorError) and error.actor_init_failed
            if failed_to_start or not isinstance(cause, DiedError | None):
                raise RunError(
                    f"a Ray actor failed. Does every node have this release installed?\n{error}"
                ) from None
            raise DiedError from None


@dataclass(frozen=True)
class _RaySeat:
    """It belongs to no node: Ray puts each new actor where there is room."""

    ray: Any
    name: str
    cores: int
    has_gpu: bool

    def claim(self) -> bool:
        return True

    def release(self) -> None:
        pass

    def start(self) -> _ActorWorker:
        needs = {"num_gpus": 1, "num_cpus": 0} if self.has_gpu else {"num_cpus": self.cores}
        actor = self.ray.remote(EncodingActor).options(**needs).remote(self.cores)
        return _ActorWorker(self.ray, actor)


@contextmanager
def ray_seats(address: str) -> Iterator[list[_RaySeat]]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise RecipeError("`ray` needs the extra latent-assets[ray]. Install it.") from None
    is_callers = ray.is_initialized()
    try:
        if not is_callers:
            _connect(ray, address)
        yield _seats(ray, address)
    finally:
        if not is_callers:
            with suppress(Exception):  # it must not hide what ended the work
                ray.shutdown()


def _connect(ray: Any, address: str) -> None:
    try:
        if address != "auto":  # Ray itself would keep trying for many minutes
            server = urlsplit(f"//{address.removeprefix('ray://')}")
            socket.create_connection((server.hostname, server.port), _SECONDS_TO_CONNECT).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, RuntimeError, ray.exceptions.RayError) as error:
        raise RunError(f"cannot join the Ray cluster at {address}: {error}") from None


def _seats(ray: Any, address: str) -> list[_RaySeat]:
    resources = (node["Resources"] for node in ray.nodes() if node["Alive"])
    nodes = [(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in resources]
    with_gpus = [max(cores // gpus, 1) for cores, gpus in nodes for _ in range(gpus)]
    if not (shares := with_gpus or [cores for cores, _ in nodes if cores]):
        raise RunError(f"the Ray cluster at {address} has no node with a GPU or a CPU. Add one.")
    logger.info("Ray has %d %s.", len(shares), "GPUs" if with_gpus else "nodes, and no GPU")
    return [_RaySeat(ray, f"Ray's seat {n}", c, bool(with_gpus)) for n, c in enumerate(shares)]
