"""This package pairs loose samples with their partners, which are control images and loss masks.

`in_folders` finds a partner by its sample's name, and `in_tables` by a cell of its sample's row.
`finding` applies them when the source is listed, and each shard then stamps and reads its `files`.
"""
