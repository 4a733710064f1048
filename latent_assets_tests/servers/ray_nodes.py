"""Runs a Ray cluster of two nodes. It prints the address, and the second node's process id.

`ray start` adds no node to a cluster that is confined to loopback.
"""

import signal

if __name__ == "__main__":
    from ray.cluster_utils import Cluster

    each = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 10**8}
    head = each | {"include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    node = cluster.add_node(**each)
    cluster.wait_for_nodes()
    print(cluster.address, node.all_processes["raylet"][0].process.pid, flush=True)
    signal.pause()
