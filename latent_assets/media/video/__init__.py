"""This package cuts videos into clips of RGB frames. `modality.py` is the place to start."""
