"""A team's Dagster project caches its photos at two sizes, and trains on one of the stores.

The executor, the resource and the assets `photos` and `denoiser` are the team's own.
"""

import shutil
from importlib.resources import files
from pathlib import Path

import dagster as dg

import latent_assets as la
from latent_assets.defs import build_definitions

HERE = Path(__file__).parent


class Checkpoints(dg.ConfigurableResource):
    folder: str

    def path(self, name: str) -> Path:
        Path(self.folder).mkdir(exist_ok=True)
        return Path(self.folder, name)


class TrainingConfig(dg.Config):
    steps: int = 30


@dg.asset
def photos() -> None:
    """Fill the folder that both recipes read, here with the photos that latent-assets bundles."""
    bundled = files("latent_assets") / "demo" / "photos"
    shutil.copytree(str(bundled), HERE / "photos", dirs_exist_ok=True)


@dg.asset(deps=[["small", "channel_stats"]], pool="gpu")
def denoiser(config: TrainingConfig, checkpoints: Checkpoints) -> dg.MaterializeResult:
    """Train a tiny flow-matching model, which turns stale when the store gets a new snapshot."""
    import torch  # Loading the definitions stays quick without torch.

    torch.manual_seed(0)
    loader = la.LatentLoader(la.LatentDataset(HERE / "small.zarr"), batch_size=4)
    channels = next(iter(loader))["latents"].shape[1]
    model = torch.nn.Sequential(
        torch.nn.Conv2d(channels, 32, 3, padding=1),
        torch.nn.SiLU(),
        torch.nn.Conv2d(32, channels, 3, padding=1),
    )
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=1e-2), []
    while len(losses) < config.steps:
        for batch in loader:
            latents = batch["latents"]
            noise, time = torch.randn_like(latents), torch.rand(len(latents), 1, 1, 1)
            loss = (model(latents.lerp(noise, time)) - (noise - latents)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    torch.save(model.state_dict(), checkpoints.path("denoiser.pt"))
    return dg.MaterializeResult(metadata={"first_loss": losses[0], "last_loss": losses[-1]})


# Dagster loads a module only if it has a single `Definitions` at its top level.
defs = dg.Definitions.merge(
    dg.Definitions(
        assets=[photos, denoiser],
        resources={"checkpoints": Checkpoints(folder=str(HERE / "checkpoints"))},
        executor=dg.multiprocess_executor.configured({"max_concurrent": 2}),
    ),
    build_definitions(HERE / "small.yaml", key_prefix="small", pool="gpu"),
    build_definitions(HERE / "large.yaml", key_prefix="large", pool="gpu"),
)
