"""Reads a store's first row with zarr-python alone: python examples/read_with_zarr.py STORE"""

import sys

import zarr

root = zarr.open_group(sys.argv[1], mode="r")
snapshot = root["snapshots"][max(root["snapshots"].group_keys())].attrs
shard = next(shard for shard in snapshot["shards"] if shard["rows"])
keys = root[f"samples/{shard['name']}/{shard['table']:06d}"].attrs["keys"]
receipts = root[f"columns/moments/{snapshot['columns'][0]['fingerprint']}/{shard['name']}"]
moments = root[receipts[f"{shard['receipts']['moments']:06d}"].attrs["arrays"][0]["path"]]
print(keys[0], moments[0].shape, moments[0].mean(dtype="float64"))
