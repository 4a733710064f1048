"""This package works out what `plan` shows: what a run would do and why, its size and its time."""
