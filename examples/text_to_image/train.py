"""This script trains a small PixArt transformer by flow matching, and decodes samples from it.

    accelerate launch --cpu train.py images.zarr

The store needs a text encoder, and may have aspect buckets. Training loads neither the VAE nor the
text encoder, and opens no image.
"""

import argparse
from itertools import chain, islice, repeat

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from diffusers import FlowMatchEulerDiscreteScheduler, PixArtTransformer2DModel
from diffusers.optimization import get_cosine_schedule_with_warmup
from diffusers.utils import make_image_grid
from torch.nn.functional import mse_loss

import latent_assets as la

TIMESTEPS = 1000
SAMPLING_STEPS = 20
STEPS_IN_A_REPORT = 50


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--batch-size", type=int, default=4, help="the samples of each process")
    parser.add_argument("--out", default="samples.png")
    return parser.parse_args()


def text_of(batch: dict) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the first text encoder's embeddings (B, tokens, width) and their mask (B, tokens)."""
    name = next(iter(batch["text"]))
    return batch["text"][name].float(), batch["text_mask"][name]


def build_model(batch: dict) -> PixArtTransformer2DModel:
    """Return a transformer of about a million weights that suits this batch's latents and text."""
    channels, (text, _) = batch["latents"].shape[1], text_of(batch)
    return PixArtTransformer2DModel(
        in_channels=channels,
        out_channels=channels,
        caption_channels=text.shape[-1],
        sample_size=16,
        num_layers=3,
        num_attention_heads=4,
        attention_head_dim=32,
        cross_attention_dim=128,
    )


def velocity(
    model: torch.nn.Module, noisy: torch.Tensor, timesteps: torch.Tensor, batch: dict
) -> torch.Tensor:
    text, mask = text_of(batch)
    return model(noisy, text, timesteps, encoder_attention_mask=mask).sample


def flow_matching_loss(model: torch.nn.Module, batch: dict) -> torch.Tensor:
    clean = batch["latents"]
    noise, time = torch.randn_like(clean), torch.rand(len(clean), device=clean.device)
    noisy = clean.lerp(noise, time.view(-1, 1, 1, 1))
    return mse_loss(velocity(model, noisy, time * TIMESTEPS, batch), noise - clean)


@torch.no_grad()
def generate(model: torch.nn.Module, batch: dict) -> torch.Tensor:
    """Turn pure noise into latents for the batch's captions, in the shape of its bucket."""
    latents = torch.randn_like(batch["latents"])
    scheduler = FlowMatchEulerDiscreteScheduler(TIMESTEPS)
    scheduler.set_timesteps(SAMPLING_STEPS, latents.device)
    for timestep in scheduler.timesteps:
        predicted = velocity(model, latents, timestep.expand(len(latents)), batch)
        latents = scheduler.step(predicted, timestep, latents).prev_sample
    return latents


def main() -> None:
    arguments, accelerator = parse_arguments(), Accelerator()
    set_seed(0, device_specific=True)
    dataset = la.LatentDataset(arguments.store, normalize="channel")
    if not dataset.store.text_names:
        raise SystemExit("The store has no text embeddings. Add `text` to its recipe.")
    loader = la.LatentLoader(dataset, arguments.batch_size)
    model = build_model(next(iter(loader)))
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, betas=(0.9, 0.95))
    schedule = get_cosine_schedule_with_warmup(optimizer, arguments.steps // 20, arguments.steps)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    batches = chain.from_iterable(repeat(loader))  # Each pass over the loader is the next epoch.
    losses = []
    for step, batch in enumerate(islice(batches, arguments.steps), 1):
        loss = flow_matching_loss(model, batch)
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
        if step % STEPS_IN_A_REPORT == 0:
            mean = accelerator.reduce(torch.stack(losses).mean(), "mean")
            accelerator.print(f"step {step}: loss {mean:.4f}", flush=True)
            losses.clear()

    if accelerator.is_main_process:
        latents = generate(accelerator.unwrap_model(model).eval(), batch)
        images = la.Codec(dataset.store).decode(latents, normalize=dataset)
        make_image_grid(images, rows=1, cols=len(images)).save(arguments.out)
        for key, caption in zip(batch["key"], batch["caption"], strict=True):
            print(f"{arguments.out} shows a sample for {key}: {caption}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
