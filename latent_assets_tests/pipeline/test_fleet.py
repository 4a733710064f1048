"""Several workers, on CPUs."""

import json
import logging
import os
import subprocess
import threading
from queue import SimpleQueue

import pytest

from latent_assets.errors import ModelError, RunError
from latent_assets.models import device
from latent_assets.pipeline import STAGES, encode_shards
from latent_assets.pipeline.fleet import Fleet, local_slots
from latent_assets.pipeline.fleet import dispatch as dispatching
from latent_assets.pipeline.fleet.worker import Done, Ready, ShardAssignment, WorkerConfig
from latent_assets.pipeline.shard_state import WriteTask
from latent_assets.pipeline.stages.overlap import Finished
from latent_assets.processes import DiedError
from latent_assets.sources import Stamp
from latent_assets_tests import seeded
from latent_assets_tests.cli.calling import invoke
from latent_assets_tests.datasets import jpeg, tool, write_files
from latent_assets_tests.processes import free_port, started, wait_for, writing_worker
from latent_assets_tests.views import same, view


@pytest.mark.slow
def test_two_workers_give_the_store_of_one_process_although_one_is_killed(project):
    write_files(project.source, {f"dog/{n}.jpg": jpeg(n) for n in range(10, 200)})
    project.settings |= {"shard_size": 40, "image": {"size": 128}}
    project.run(store="alone.zarr")
    command = tool("latent-assets"), "run", project.recipe_file(), "--devices", "cpu,cpu", "--json"
    with started(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as run:
        wait_for(lambda: writing_worker(run), step=0.01).kill()
        output, log = run.communicate(timeout=200)
    assert run.returncode == 0, log
    assert "The worker on cpu was lost with shard" in log
    assert json.loads(output)["seconds"]["model"] > 0
    assert same(view(project.store), view(project.folder / "alone.zarr"))


def test_a_worker_with_other_weights_stops_the_run(project):
    vae = seeded.save_vae(project.folder / "vae")
    prepared = project.prepared(vae={"model": str(vae)}, devices="cpu,cpu")
    seeded.edit_weights(vae, lambda tensors: tensors["quant_conv.bias"].add_(1))
    with pytest.raises(ModelError, match="would get other values than here"):
        list(encode_shards(prepared, prepared.shards, STAGES))


def test_a_run_waits_for_a_device_that_another_has(project, caplog):
    caplog.set_level(logging.INFO)
    (held,) = local_slots(["cpu:0"])
    assert held.claim()
    run = threading.Thread(target=project.run, kwargs={"devices": "cpu:0"}, daemon=True)
    run.start()
    wait_for(lambda: "Another run has cpu:0" in caplog.text)
    assert not (project.store / "columns").exists()
    held.release()
    run.join(120)
    assert len(project.open()) == 10
    assert held.claim()
    held.release()


def test_a_gpu_is_one_slot_under_every_number(monkeypatch):
    first, second = device.Gpu("uuid-a", "4"), device.Gpu("uuid-b", "7")
    monkeypatch.setattr(device, "visible_gpus", lambda: {"cuda:0": first, "cuda:1": second})
    ours = local_slots(None)
    assert [(slot.name, slot.selector) for slot in ours] == [("cuda:0", "4"), ("cuda:1", "7")]
    monkeypatch.setattr(device, "visible_gpus", lambda: {"cuda:0": second})
    (theirs,) = local_slots(None)
    assert [theirs.claim(), *(slot.claim() for slot in ours)] == [True, True, False]
    for slot in [theirs, *ours]:
        slot.release()


@pytest.mark.parametrize(
    ("variables", "gpus", "is_shared"),
    [
        ({"SLURM_JOB_ID": "1", "SLURM_SHARDS_ON_NODE": "2"}, 1, True),
        ({"SLURM_JOB_ID": "1", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "25"}, 1, True),
        ({"SLURM_JOB_ID": "1", "SLURM_STEP_NUM_TASKS": "4"}, 1, True),
        ({"SLURM_JOB_ID": "1", "SLURM_STEP_NUM_TASKS": "4"}, 2, False),
        ({"SLURM_JOB_ID": "1", "SLURM_STEP_NUM_TASKS": "1"}, 1, False),
        ({"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": "25"}, 1, False),
    ],
)
def test_tasks_do_not_wait_for_a_gpu_that_slurm_shares(monkeypatch, variables, gpus, is_shared):
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    visible = {f"cuda:{n}": device.Gpu(f"uuid-{n}", str(n)) for n in range(gpus)}
    monkeypatch.setattr(device, "visible_gpus", lambda: visible)
    slots = [local_slots(None)[0] for _ in range(2)]
    claims = [slot.claim() for slot in slots]
    for slot in slots:
        slot.release()
    assert claims == [True, is_shared]


@pytest.mark.parametrize("count", ["two", "-1", "5000"])
def test_a_wrong_number_of_gpus_for_ray_is_a_wrong_call(project, monkeypatch, count):
    monkeypatch.setenv("LATENT_ASSETS_RAY_GPUS", count)
    result = invoke("run", project.recipe_file(), "--ray", f"127.0.0.1:{free_port()}")
    assert result.exit_code == 2
    assert f"LATENT_ASSETS_RAY_GPUS is '{count}'. Use a number" in result.stderr


def test_a_gpu_that_is_not_there_is_a_wrong_call(project):
    result = invoke("run", project.recipe_file(), "--devices", "99")
    assert result.exit_code == 2
    assert "devices names cuda:99, but the visible GPUs are" in result.stderr


class ScriptedSlot:
    """The slot's worker calls `encode` with each shard, or None to load, and dies on False."""

    cores, is_spare = 1, False

    def __init__(self, name, encode=lambda shard: True, is_free=True):
        self.name, self.encode, self.is_free = name, encode, is_free
        self.done, self.starts = [], 0

    def claim(self):
        return self.is_free

    def start(self):
        self.starts += 1
        self.inbox = SimpleQueue()
        return self

    def send(self, message):
        self.inbox.put(message)

    def receive(self):
        match self.inbox.get(timeout=60):
            case WorkerConfig() if self.encode(None):
                return Ready()
            case ShardAssignment(shard=shard) if self.encode(shard):
                self.done.append(shard)
                return Finished(shard, "a table", {})
            case None:
                return Done({}, False, 0)
        raise DiedError

    def kill(self):
        self.inbox.put("killed")

    def close(self):
        pass

    release = close


def dispatch(project, *slots):
    prepared = project.prepared(shard_size=1)
    events = Fleet(prepared, slots, {}).run(
        [WriteTask(shard, Stamp("", 1), []) for shard in prepared.shards]
    )
    return {event.shard: event.outcome for event in events if isinstance(event, Finished)}


def test_a_slow_worker_holds_up_only_what_it_has(project):
    has_begun = threading.Event()

    def slowly(shard):
        return not shard or has_begun.set() or wait_for(lambda: len(fast.done) == 8, 20, 0.01)

    slow, fast = ScriptedSlot("slow", slowly), ScriptedSlot("fast", lambda _: has_begun.wait(20))
    assert len(dispatch(project, slow, fast)) == 10
    assert (len(slow.done), len(fast.done), slow.starts, fast.starts) == (2, 8, 1, 1)


def test_a_slot_that_another_run_has_is_left_alone(project):
    taken, free = ScriptedSlot("taken", is_free=False), ScriptedSlot("free")
    assert len(dispatch(project, taken, free)) == len(free.done) == 10
    assert taken.starts == 0


def test_a_shard_that_kills_its_workers_fails_alone(project):
    slot = ScriptedSlot("only", lambda shard: shard != "00003")
    outcomes = dispatch(project, slot)
    assert "3 workers died with it" in str(outcomes.pop("00003"))
    assert list(outcomes.values()) == ["a table"] * 9
    assert slot.starts == 4


def test_workers_that_never_get_ready_end_the_run(project):
    slots = [ScriptedSlot(name, lambda _: False) for name in "ab"]
    with pytest.raises(RunError, match="keep dying before they have loaded"):
        dispatch(project, *slots)
    assert [slot.starts for slot in slots] == [3, 3]


def test_a_spare_slot_without_room_does_not_keep_a_hopeless_run_waiting(project):
    spare = ScriptedSlot("spare")
    spare.is_spare, spare.send = True, lambda _: None
    with pytest.raises(RunError, match="keep dying before they have loaded"):
        dispatch(project, spare, ScriptedSlot("dying", lambda _: False))
    assert spare.starts == 1


def test_a_worker_that_finds_no_room_holds_back_no_other(project, monkeypatch):
    monkeypatch.setattr(dispatching, "SECONDS_TO_START", 0.1)
    prepared, pending, free = project.prepared(), ScriptedSlot("pending"), ScriptedSlot("free")
    pending.send, free.claim = lambda _: None, lambda: bool(pending.starts)
    pending.kill = lambda: pending.inbox.put("killed")
    list(Fleet(prepared, [pending, free], {}).run([WriteTask("00000", Stamp("", 1), [])]))
    assert (pending.starts, free.done) == (1, ["00000"])
