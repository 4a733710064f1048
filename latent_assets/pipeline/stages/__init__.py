"""These are the stages of one pass, in the order that data takes: read, decode, infer and write.

`overlap.py` runs them at the same time, with bounded queues between them.
"""
