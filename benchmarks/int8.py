"""This script measures the error of int8 features on the demo's pictures, with published weights.

python benchmarks/int8.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import yaml

from latent_assets import open_store
from latent_assets.demo import prepare_demo

ENCODERS = ["dinov2-vit-s", "dinov2-vit-b"]
TYPES = ["float32", "float16", "int8"]

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        recipe = prepare_demo(Path(folder, "demo"))
        features = [{"name": f"{e}-{t}", "model": e, "storage": t} for e in ENCODERS for t in TYPES]
        settings = yaml.safe_load(recipe.read_text()) | {"features": features, "image": {}}
        recipe.write_text(yaml.safe_dump(settings))
        subprocess.run([Path(sys.executable).with_name("latent-assets"), "run", recipe], check=True)
        store = open_store(recipe.with_name(settings["store"]))
        print("| encoder | storage | relative error | worst token's cosine |\n|---|---|---|---|")
        for encoder in ENCODERS:
            exact, *others = (
                store.read(f"features/{encoder}-{storage}", range(len(store))).astype(np.float64)
                for storage in TYPES
            )
            for storage, found in zip(TYPES[1:], others, strict=True):
                error = np.linalg.norm(found - exact) / np.linalg.norm(exact)
                norms = np.linalg.norm(found, axis=-1) * np.linalg.norm(exact, axis=-1)
                cosine = ((found * exact).sum(-1) / norms).min()
                print(f"| `{encoder}` | {storage} | {error:.2%} | {cosine:.5f} |")
