"""How fast does it encode? Ours and the baselines take turns on the same generated JPEGs.

pip install '.[dev,benchmarks]'; python benchmarks/speed [SECTION]...

It runs offline and without Dagster, on a GPU if there is one.
"""

import os
import sys
import tempfile
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"
sys.path.append(str(Path(__file__).parents[1]))

import buckets
import models
import stages

SECTIONS = {
    "vae": models.compare_vaes,
    "features": models.compare_encoders,
    "buckets": buckets.compare_buckets,
    "pipeline": stages.compare_pipelines,
    "crops": stages.compare_crops,
    "writer": stages.compare_writers,
}

if unknown := set(sys.argv[1:]) - set(SECTIONS):
    sys.exit(f"There is no section {', '.join(unknown)}. Choose from {', '.join(SECTIONS)}.")
for name in sys.argv[1:] or SECTIONS:
    with tempfile.TemporaryDirectory() as folder:
        SECTIONS[name](Path(folder))
