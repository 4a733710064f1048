"""Train `builtin:tiny`, the demo VAE, on the CPU, and print its PSNR on a held-out photo.

pip install scikit-image
python scripts/train_tiny_vae.py              # train, save and evaluate
python scripts/train_tiny_vae.py --evaluate   # only evaluate the saved model
"""

import argparse
import json
import math
import random
from pathlib import Path

import skimage.data
import torch
from diffusers import AutoencoderKL
from safetensors.torch import save_file
from torch.nn import functional

FOLDER = Path(__file__).parents[1] / "latent_assets" / "models" / "vaes" / "tiny"

# All these photos are CC0 or in the public domain; latent_assets/demo/CREDITS.md credits them.
TRAINING_PHOTOS = {"astronaut": 5, "chelsea": 3, "rocket": 3, "hubble_deep_field": 1, "retina": 1}
HELD_OUT_PHOTO = "coffee"

# Small crops teach cheaply; large ones then settle GroupNorm on whole-picture statistics.
# Each stage has its share of the steps, its crops' side and its batch size.
CURRICULUM = [(0.6, 48, 8), (0.3, 96, 3), (0.1, 192, 2)]
KL_WEIGHT = 1e-5


def build() -> AutoencoderKL:
    return AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(16, 32, 48, 64),
        layers_per_block=1,
        latent_channels=4,
        norm_num_groups=4,
        mid_block_add_attention=False,
        sample_size=256,
    )


def load_photo(name: str) -> torch.Tensor:
    """Return a scikit-image photo as (3, H, W) in [-1, 1]."""
    return torch.from_numpy(getattr(skimage.data, name)()).permute(2, 0, 1) / 127.5 - 1


def random_view(photo: torch.Tensor, side: int) -> torch.Tensor:
    """Return a random crop, turned and recoloured so that five photos stand in for many."""
    _, height, width = photo.shape
    span = random.randint(side, min(height, width, 3 * side))
    top, left = random.randint(0, height - span), random.randint(0, width - span)
    view = photo[None, :, top : top + span, left : left + span]
    view = functional.interpolate(view, size=side, mode="bilinear", antialias=True)[0]
    view = view.rot90(random.randrange(4), (1, 2))
    if random.random() < 0.5:
        view = view[torch.randperm(3)]
    return (view * random.uniform(0.8, 1.3) + 0.1 * torch.randn(3, 1, 1)).clamp(-1, 1)


def random_batch(photos: list[torch.Tensor], side: int, size: int) -> torch.Tensor:
    chosen = random.choices(photos, weights=list(TRAINING_PHOTOS.values()), k=size)
    return torch.stack([random_view(photo, side) for photo in chosen])


def train(steps: int) -> AutoencoderKL:
    random.seed(0)
    torch.manual_seed(0)
    photos = [load_photo(name) for name in TRAINING_PHOTOS]
    vae = build().to(memory_format=torch.channels_last)
    stages = [(side, size) for share, side, size in CURRICULUM for _ in range(round(share * steps))]
    optimizer = torch.optim.AdamW(vae.parameters(), betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 1.5e-3, total_steps=len(stages), pct_start=0.05, cycle_momentum=False
    )
    for step, (side, size) in enumerate(stages):
        pixels = random_batch(photos, side, size).contiguous(memory_format=torch.channels_last)
        posterior = vae.encode(pixels).latent_dist
        error = functional.smooth_l1_loss(vae.decode(posterior.sample()).sample, pixels, beta=0.1)
        loss = error + KL_WEIGHT * posterior.kl().mean() / posterior.mean[0].numel()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(vae.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 250 == 0:
            print(f"step {step}: error {error.item():.4f}", flush=True)

    with torch.no_grad():
        latents = vae.encode(random_batch(photos, 256, 32)).latent_dist.sample()
    vae.register_to_config(scaling_factor=round(1 / latents.std().item(), 5))
    return vae


def save(vae: AutoencoderKL) -> None:
    """Write a diffusers folder, in float16 to halve what the package carries."""
    weights = {name: tensor.half().contiguous() for name, tensor in vae.state_dict().items()}
    save_file(weights, FOLDER / "diffusion_pytorch_model.safetensors")
    config = json.loads(vae.to_json_string())
    (FOLDER / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def psnr(picture: torch.Tensor, original: torch.Tensor) -> float:
    return 10 * math.log10(4 / functional.mse_loss(picture.clamp(-1, 1), original).item())


@torch.no_grad()
def evaluate() -> None:
    vae = AutoencoderKL.from_pretrained(FOLDER)
    photo = load_photo(HELD_OUT_PHOTO)[None]
    reconstruction = vae.decode(vae.encode(photo).latent_dist.mean).sample
    thumbnail = functional.interpolate(photo, scale_factor=1 / 8, mode="bicubic", antialias=True)
    enlarged = functional.interpolate(thumbnail, scale_factor=8, mode="bicubic")
    print(f"{HELD_OUT_PHOTO}, held out: PSNR {psnr(reconstruction, photo):.1f} dB")
    print(f"a 1/8 thumbnail, enlarged: PSNR {psnr(enlarged, photo):.1f} dB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train the demo VAE.")
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--evaluate", action="store_true", help="skip the training")
    arguments = parser.parse_args()
    if not arguments.evaluate:
        save(train(arguments.steps))
    evaluate()
