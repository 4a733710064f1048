"""This script runs a Ray cluster of two nodes, and prints its address and the second's pid.

`ray start` adds no node to a cluster that is confined to loopback.

With `--autoscale` it starts only the head, and plays the autoscaler. Each line on its input makes
it wait until an actor waits for a GPU. If the line is `add`, it then adds a node that has a GPU in
Ray's books, and prints its id. Otherwise it prints `asked`, and waits until the actor is gone.
"""

import os
import signal
import sys

from latent_assets_tests.processes import wait_for

NODE = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 10**8}


def add_node(cluster, **resources):
    node = cluster.add_node(**NODE | resources)
    cluster.wait_for_nodes()
    print(node.all_processes["raylet"][0].process.pid, flush=True)


def autoscale(cluster):
    """Read the cluster's state as Ray's autoscaler does."""
    from ray._raylet import GcsClient
    from ray.autoscaler.v2.sdk import get_cluster_resource_state

    client = GcsClient(address=cluster.address)

    def is_gpu_wanted():
        requests = get_cluster_resource_state(client).pending_resource_requests
        return any("GPU" in pending.request.resources_bundle for pending in requests)

    for line in sys.stdin:
        wait_for(is_gpu_wanted)
        if line.strip() == "add":
            add_node(cluster, num_gpus=1)
        else:
            print("asked", flush=True)
            wait_for(lambda: not is_gpu_wanted())


if __name__ == "__main__":
    from ray.cluster_utils import Cluster

    if scales := "--autoscale" in sys.argv:
        os.environ["RAY_NODE_TYPE_NAME"] = "head"  # KubeRay and `ray up` set this.
    cluster = Cluster(initialize_head=True, head_node_args=NODE | {"include_dashboard": False})
    print(cluster.address, flush=True)
    if scales:
        autoscale(cluster)
    else:
        add_node(cluster)
    signal.pause()
