"""Faster ways to compute the same float32 values on a CPU."""
