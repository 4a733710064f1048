"""This script times the three kinds of attention, on SDXL's architecture with seeded weights.

python benchmarks/attention.py [SIDE]
"""

import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import get_args

import torch
from speed.networks import Vae

from latent_assets.models import find_vae, host
from latent_assets.models.device import find_device
from latent_assets.recipe import Attention, VaeSettings

ROUNDS = 3


@torch.inference_mode()
def seconds(module: torch.nn.Module, inputs: torch.Tensor) -> float:
    start = time.perf_counter()
    module(inputs).sum().item()  # Reading the sum waits for a GPU.
    return time.perf_counter() - start


def main(side: int) -> None:
    device = find_device()
    with tempfile.TemporaryDirectory() as folder:
        Vae.save_seeded(Path(folder))
        encoders = {
            mode: find_vae(VaeSettings(model=folder, attention=mode), side).load().body
            for mode in get_args(Attention)
        }
    pixels = torch.rand(1, 3, side, side, device=device.torch_device)
    features = torch.randn(1, 512, side // 8, side // 8, device=device.torch_device)
    blocks, wholes = defaultdict(list), defaultdict(list)
    # The kinds take turns, so that a drift in the machine's speed reaches all three.
    for _ in range(ROUNDS):
        for mode, encoder in encoders.items():
            block = encoder.to(device.torch_device).get_submodule("encoder.mid_block.attentions.0")
            blocks[mode].append(seconds(block, features))
            wholes[mode].append(seconds(encoder, pixels))

    def cell(times: dict[str, list[float]], mode: str) -> str:
        median, full = statistics.median(times[mode]), statistics.median(times["full"])
        spread = f"{min(times[mode]):.3g} to {max(times[mode]):.3g}"
        return f"{median:.3g} s ({spread}), {full / median:.2f}x"

    print(f"{side} px, float32, {device.name}, median of {ROUNDS}\n")
    print("| attention | the attention block | the whole encoder |\n|---|---|---|")
    for mode in encoders:
        print(f"| `{mode}` | {cell(blocks, mode)} | {cell(wholes, mode)} |")


if __name__ == "__main__":
    with host.keeping_freed_memory():
        main(int(sys.argv[1]) if len(sys.argv) > 1 else 1024)
