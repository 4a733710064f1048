"""This module finds slots on a Ray cluster: one for each GPU, or else one for each node."""

import logging
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any
from urllib.parse import urlsplit

from latent_assets.errors import Lines, RecipeError, RunError, get_logger
from latent_assets.pipeline.fleet.devices import WORKER_MODULE
from latent_assets.pipeline.fleet.worker import WorkerConfig
from latent_assets.processes import DiedError, Process
from latent_assets.remote.telemetry import TELEMETRY_OFF, turn_off_telemetry

logger = get_logger(__name__)

_SECONDS_TO_CONNECT = 10
_GPUS_VARIABLE = "LATENT_ASSETS_RAY_GPUS"
_MAX_GPUS = 4096
# KubeRay and `ray up` give their nodes this label, and a node that is started by hand lacks it.
_NODE_GROUP_LABEL = "ray.io/node-group"
_ONLY_ON_A_NODE = (
    "HOST:PORT and `auto` work only on one of the cluster's nodes. From another machine, use "
    "ray://HOST:10001, or start the run with `ray job submit`."
)


class EncodingActor(Process):
    """The actor relays messages to a worker subprocess, so the models can run on a main thread."""

    def __init__(self) -> None:
        ray = import_module("ray")
        # The driver cannot know the cores, since the node may have been added for this actor.
        own_id = ray.get_runtime_context().get_node_id()
        (node,) = (node for node in ray.nodes() if node["NodeID"] == own_id)
        self._cores = max(_count(node, "CPU") // max(_count(node, "GPU"), 1), 1)
        super().__init__(WORKER_MODULE, TELEMETRY_OFF | {"OMP_NUM_THREADS": str(self._cores)})

    def send(self, message: object) -> None:
        if isinstance(message, WorkerConfig):
            message = message._replace(cores=self._cores)
        super().send(message)


@dataclass(eq=False)
class _ActorWorker:
    ray: Any
    actor: Any

    def send(self, message: object) -> None:
        self._result_of(self.actor.send.remote(message))

    def receive(self) -> Any:
        return self._result_of(self.actor.receive.remote())

    def kill(self) -> None:
        self.ray.kill(self.actor)

    close = kill

    def _result_of(self, call: Any) -> Any:
        errors = self.ray.exceptions
        try:
            return self.ray.get(call)
        except errors.RayError as error:
            cause = getattr(error, "cause", None)
            failed_to_start = isinstance(error, errors.RayActorError) and error.actor_init_failed
            if failed_to_start or not isinstance(cause, DiedError | None):
                advice = "a Ray actor failed. Does every node have this release installed?"
                raise RunError(Lines(advice, *str(error).splitlines())) from None
            raise DiedError from None


@dataclass
class _RaySlot:
    """A slot on Ray belongs to no node, since Ray puts each new actor where there is room."""

    ray: Any
    name: str
    cores: int = 0
    """The actor reserves this many CPUs. An actor with a GPU reserves none."""
    has_gpu: bool = False
    is_spare: bool = False

    def claim(self) -> bool:
        return True

    def release(self) -> None:
        pass

    def start(self) -> _ActorWorker:
        needs = {"num_gpus": int(self.has_gpu), "num_cpus": self.cores}
        return _ActorWorker(self.ray, self.ray.remote(EncodingActor).options(**needs).remote())


@contextmanager
def ray_slots(address: str) -> Iterator[list[_RaySlot]]:
    """Connect to the cluster, unless the caller is already connected, and yield its slots."""
    turn_off_telemetry()
    wanted_gpus = _wanted_gpus()
    try:
        import ray
    except ImportError:
        raise RecipeError("`ray` needs the extra latent-assets[ray]. Install it.") from None
    is_callers = ray.is_initialized()
    try:
        if not is_callers:
            _connect(ray, address)
        yield _slots(ray, wanted_gpus)
    finally:
        if not is_callers:
            with suppress(Exception):  # A failed shutdown must not mask the original error.
                ray.shutdown()


def _connect(ray: Any, address: str) -> None:
    try:
        if address != "auto":  # Fail fast, since Ray itself would retry for many minutes.
            server = urlsplit(f"//{address.removeprefix('ray://')}")
            socket.create_connection((server.hostname, server.port), _SECONDS_TO_CONNECT).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, RuntimeError, ray.exceptions.RayError) as error:
        fixes = [] if address.startswith("ray://") else [_ONLY_ON_A_NODE]
        problem = f"cannot join the Ray cluster at {address}: {error}"
        raise RunError(Lines(*problem.splitlines(), *fixes)) from None


def _slots(ray: Any, wanted_gpus: int | None) -> list[_RaySlot]:
    """Return the slots. An autoscaler adds a GPU node only for an actor that waits for a GPU."""
    alive = [node for node in ray.nodes() if node["Alive"]]
    cores = [_count(node, "CPU") for node in alive]
    present = sum(_count(node, "GPU") for node in alive)
    gpus = present if wanted_gpus is None else wanted_gpus
    if gpus:
        logger.info("The run asks Ray for %d GPUs, and %d are up.", gpus, present)
        return [_RaySlot(ray, f"Ray's GPU {n}", has_gpu=True) for n in range(gpus)]
    on_cpus = [_RaySlot(ray, f"Ray's node {n}", count) for n, count in enumerate(cores) if count]
    may_scale_up = any(_NODE_GROUP_LABEL in node.get("Labels", ()) for node in alive)
    if not on_cpus and (wanted_gpus == 0 or not may_scale_up):
        raise RunError(
            "the Ray cluster has no node with a CPU or a GPU that the run may use. "
            f"Add one, or set {_GPUS_VARIABLE} to the number of GPUs to wait for."
        )
    if wanted_gpus == 0:
        return on_cpus
    # The label is only a hint, so always request a GPU. A pending request blocks no other actor.
    logger.log(
        logging.WARNING if may_scale_up else logging.INFO,
        "Ray has no GPU up. The run %s one GPU, which an autoscaler may add. "
        "Set %s to the number of GPUs to wait for, or to 0 to use only CPUs.",
        "encodes on the nodes' CPUs, and asks for" if on_cpus else "waits for",
        _GPUS_VARIABLE,
    )
    return [*on_cpus, _RaySlot(ray, "Ray's GPU 0", has_gpu=True, is_spare=bool(on_cpus))]


def _wanted_gpus() -> int | None:
    if not (text := os.environ.get(_GPUS_VARIABLE)):
        return None
    if not (re.fullmatch("[0-9]{1,4}", text) and int(text) <= _MAX_GPUS):
        raise RecipeError(f"{_GPUS_VARIABLE} is {text!r}. Use a number from 0 to {_MAX_GPUS:,}.")
    return int(text)


def _count(node: dict[str, Any], resource: str) -> int:
    return int(node["Resources"].get(resource, 0))
