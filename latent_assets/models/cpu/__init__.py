"""This package has layers that compute the same float32 values faster on a CPU."""
