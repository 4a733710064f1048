"""In one pass, data goes through these stages in turn: read, decode, infer and write.

`overlap.py` runs them at the same time, with bounded queues between them.
"""
