"""A container's quota of cores. Files stand in for /proc and the cgroup file systems."""

import os
import sys

import pytest
import torch

from latent_assets import cores
from latent_assets.media import ImageLoader
from latent_assets.models.device import find_device
from latent_assets.pipeline.stages.decode import DecodePool
from latent_assets.recipe import ImageSettings
from latent_assets_tests.datasets import write_files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has cgroups.")

VERSION_1 = "30 25 0:26 {root} {at} rw,nosuid shared:9 - cgroup cgroup rw,cpu,cpuacct\n"
VERSION_2 = "31 25 0:27 {root} {at} rw,nosuid - cgroup2 cgroup2 rw,nsdelegate\n"


@pytest.fixture
def contain(tmp_path, monkeypatch):
    """The function puts this process in a cgroup, on a machine of 64 cores."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(cores, "_THIS_PROCESS", tmp_path / "proc", raising=False)

    def contain(membership, mount, files, root="/"):
        mounts = "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n" + mount.format(
            root=root, at=tmp_path / "fs"
        )
        write_files(
            tmp_path / "proc", {"cgroup": membership.encode(), "mountinfo": mounts.encode()}
        )
        write_files(tmp_path / "fs", {name: f"{text}\n".encode() for name, text in files.items()})

    return contain


@pytest.mark.parametrize(
    ("group", "files", "expected"),
    [
        ("/", {"cpu.max": "200000 100000"}, 2),
        ("/", {"cpu.max": "125000 50000"}, 3),
        ("/", {"cpu.max": "10000 100000"}, 1),
        ("/", {"cpu.max": "max 100000"}, 64),
        ("/", {"cpu.max": "9000000 100000"}, 64),
        ("/", {}, 64),
        ("/pod/app", {"pod/cpu.max": "400000 100000", "pod/app/cpu.max": "max 100000"}, 4),
        ("/pod/app", {"pod/cpu.max": "400000 100000", "pod/app/cpu.max": "300000 100000"}, 3),
        ("/pod/app", {"pod/other/cpu.max": "100000 100000"}, 64),
    ],
)
def test_the_lowest_quota_at_or_above_a_cgroup_of_version_2_counts(contain, group, files, expected):
    contain(f"0::{group}\n", VERSION_2, files)
    assert cores.usable_cores() == expected


@pytest.mark.parametrize(
    ("root", "folder", "quota", "expected"),
    [
        ("/", "docker/abc", 200000, 2),
        ("/", "docker", 600000, 6),
        ("/docker/abc", ".", 150000, 2),
        ("/docker/abc", ".", -1, 64),
    ],
)
def test_a_quota_of_version_1_counts_however_it_is_mounted(contain, root, folder, quota, expected):
    files = {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}
    contain("5:cpuset:/elsewhere\n4:cpu,cpuacct:/docker/abc\n0::/\n", VERSION_1, files, root)
    assert cores.usable_cores() == expected


def test_a_small_pod_gets_few_decoders(contain):
    contain("0::/\n", VERSION_2, {"cpu.max": "200000 100000"})
    with DecodePool(ImageLoader(ImageSettings(size=32)), None) as decoders:
        assert decoders.workers == 2


@pytest.mark.parametrize(("variable", "expected"), [("", 2), ("3", 3)])
def test_torch_keeps_to_the_quota_unless_the_user_chose(contain, monkeypatch, variable, expected):
    contain("0::/\n", VERSION_2, {"cpu.max": "200000 100000"})
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setenv("LATENT_ASSETS_TUNE_PROCESS", "1")
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        find_device("cpu")
        assert torch.get_num_threads() == expected
    finally:
        torch.set_num_threads(before)
