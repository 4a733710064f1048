"""This script trains a diffusion transformer from a store, with REPA's loss, on the CPU.

    python examples/train_dit.py latent-assets-demo/demo.zarr
    torchrun --nproc-per-node 2 examples/train_dit.py latent-assets-demo/demo.zarr

With --checkpoint, a run resumes in mid-epoch, on any number of processes.
"""

import argparse
import os
from itertools import chain, islice, repeat
from pathlib import Path

import torch
from dit import DiT
from torch import distributed
from torch.nn.functional import cosine_similarity, mse_loss
from torch.nn.parallel import DistributedDataParallel

from latent_assets import LatentDataset, LatentLoader

ALIGNMENT_WEIGHT = 0.5


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--steps", type=int, default=100, help="the step at which to stop")
    parser.add_argument("--batch-size", type=int, default=8, help="samples over all processes")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--checkpoint", type=Path, help="a file to resume from and to save to")
    return parser.parse_args()


def losses(model: torch.nn.Module, batch: dict) -> torch.Tensor:
    """Return the flow-matching loss, and the loss of alignment with the first encoder's tokens."""
    clean, (features, *_) = batch["latents"], batch["features"].values()
    noise, time = torch.randn_like(clean), torch.rand(len(clean))
    velocity, projected = model(clean.lerp(noise, time.view(-1, 1, 1, 1)), time, batch["label"])
    alignment = 1 - cosine_similarity(projected, features.float(), dim=-1).mean()
    return torch.stack([mse_loss(velocity, noise - clean), alignment])


def main() -> None:
    arguments = parse_arguments()
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1:
        distributed.init_process_group("gloo")
    dataset = LatentDataset(arguments.store, normalize="channel")
    if not dataset.store.feature_names or arguments.batch_size % ranks:
        raise SystemExit(f"The store needs features, and --batch-size a multiple of {ranks}.")
    loader = LatentLoader(dataset, arguments.batch_size // ranks, num_workers=arguments.workers)

    first, classes = dataset[0], int(dataset.store.labels.max()) + 1
    features = first["features"][dataset.store.feature_names[0]]
    torch.manual_seed(0)
    model = DiT(*first["latents"].shape[:2], classes, features.shape[-1])
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    done = 0
    if arguments.checkpoint and arguments.checkpoint.exists():
        saved = torch.load(arguments.checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loader"])
        done = saved["step"]

    trained = DistributedDataParallel(model) if ranks > 1 else model
    batches = chain.from_iterable(repeat(loader))  # Each pass over the loader is the next epoch.
    remaining = islice(batches, max(arguments.steps - done, 0))
    for step, batch in enumerate(remaining, done + 1):
        if step == done + 1:
            print(f"rank {rank} starts with {batch['key'][0]}\n", end="", flush=True)
        torch.manual_seed(step * ranks + rank)
        denoising, alignment = losses(trained, batch)
        optimizer.zero_grad()
        (denoising + ALIGNMENT_WEIGHT * alignment).backward()
        optimizer.step()
        if rank == 0:
            print(f"step {step}: denoising {denoising:.4f}, alignment {alignment:.4f}", flush=True)
        if rank == 0 and step == arguments.steps and arguments.checkpoint:
            saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(saved | {"loader": loader.state_dict(), "step": step}, arguments.checkpoint)
    if ranks > 1:
        distributed.destroy_process_group()


if __name__ == "__main__":
    main()
