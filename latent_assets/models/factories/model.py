"""This module adapts a user's model to the pipeline's interface for a VAE or feature encoder.

The output's kind and shape are found by a test run, the probe. Its result is cached on disk by the
model's fingerprint, so that a run with nothing to do imports neither the model nor torch.
"""

import uuid
from contextlib import suppress
from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel

from latent_assets.conventions import Conventions
from latent_assets.errors import ModelError, RecipeError
from latent_assets.hashing import digest_json
from latent_assets.models.contract import Description, Network
from latent_assets.models.factories.factory import ModelFactory
from latent_assets.models.host import cache_folder
from latent_assets.models.vaes.families import posterior_conventions
from latent_assets.models.vaes.video import describe_clips, describe_first_frames
from latent_assets.recipe import FeatureSettings, VaeSettings, VideoSettings

if TYPE_CHECKING:
    from latent_assets.models.decoder import Decoder

# Bump this version when the contents of a probe change.
_PROBE_VERSION = 1

OutputKind = Literal["moments", "latents", "codes", "features"]


class Probe(BaseModel):
    """A probe records the results of a test run of the model on square images or clips."""

    image_size: int
    frames: int | None = None
    """The probe's clips had this length. The probe of a model for images has none."""
    kind: OutputKind
    shape: tuple[int, ...]
    """One sample is stored in this shape."""
    has_decoder: bool
    state: str
    """The state is a digest of the module's parameters and buffers."""
    warnings: list[str]

    @property
    def temporal_downsampling(self) -> int:
        assert self.frames
        return max((self.frames - 1) // max(self.shape[1] - 1, 1), 1)

    def latent_frames(self, frames: int) -> int:
        return 1 + (frames - 1) // self.temporal_downsampling


class _FactoryModel:
    description: Description

    def __init__(
        self, factory: ModelFactory, image_size: int, is_vae: bool, frames: int | None = None
    ) -> None:
        self._factory = factory
        sample = [frames, image_size] if frames else image_size
        key = digest_json([factory.settings, sample, is_vae, _PROBE_VERSION])
        self._cached = cache_folder("probes") / f"{key}.json"
        self._probe = self._cached_probe() or self._new_probe(image_size, is_vae, frames)
        factory.doubt(*(f"{factory.name} {warning}" for warning in self._probe.warnings))

    def load(self) -> Network:
        from latent_assets.models.factories import network

        module = network.build(self._factory)
        if network.digest_of_state(module) != self._probe.state:
            self._factory.doubt(
                f"{self._factory.name} has other weights than when it was first run, although its "
                "code, `args` and `files` are the same. So new rows may not match stored ones. "
                "List in `files` everything that it reads, and seed what it draws at random."
            )
            # Under `strict`, `doubt` has raised, so the cached probe stays and the next run fails
            # too.
            with suppress(OSError):
                self._cached.unlink()
        return network.as_network(self._factory, module, self._probe)

    def load_decoder(self) -> "Decoder":
        if not self._probe.has_decoder:
            raise ModelError(
                f"the module that {self._factory.name} returns has no `decode` method."
            )
        from latent_assets.models.factories.network import load_decoder

        return load_decoder(self._factory, is_video=bool(self._probe.frames))

    def _cached_probe(self) -> Probe | None:
        try:
            return Probe.model_validate_json(self._cached.read_bytes())
        except (OSError, ValueError):
            return None

    def _new_probe(self, image_size: int, is_vae: bool, frames: int | None) -> Probe:
        from latent_assets.models.factories.network import run_probe

        probe = run_probe(self._factory, image_size, is_vae, frames)
        # The write is atomic as workers may race, and optional as the cache may not be writable.
        unfinished = self._cached.with_name(f"{uuid.uuid4().hex}.tmp")
        with suppress(OSError):
            self._cached.parent.mkdir(parents=True, exist_ok=True)
            unfinished.write_text(probe.model_dump_json())
            unfinished.replace(self._cached)
        return probe


class FactoryVae(_FactoryModel):
    """This model is a user's VAE, plain autoencoder or discrete tokenizer."""

    def __init__(self, settings: VaeSettings, image_size: int | None, strict: bool) -> None:
        if image_size is None:
            raise RecipeError("the recipe is for audio, but a vae.factory takes images only.")
        super().__init__(
            ModelFactory(settings, settings.pixel_range, strict), image_size, is_vae=True
        )
        kind, shape = self._probe.kind, self._probe.shape
        axes = _axes_of_codes(shape) if kind == "codes" else ("channel", "height", "width")
        lengths = dict(zip(axes, shape, strict=True))
        channels = lengths.get("codebook", 1) if kind == "codes" else shape[0] // 2
        conventions = posterior_conventions(settings, channels, {})
        conventions["pixel_range"] = self._factory.pixel_range
        # Codes that are not a grid get a factor of 1, so any image size is allowed.
        conventions["downsampling"] = max(round(image_size / lengths.get("height", image_size)), 1)
        if kind == "latents":
            conventions["deterministic"] = True
        if kind == "codes":
            conventions["discrete"] = True
            del conventions["first_half"], conventions["second_half"]
        self.description = Description(
            self._factory.settings, conventions, axes, shape, is_posterior=kind != "codes"
        )


class FactoryVideoVae(_FactoryModel):
    """This model is a user's VAE or plain autoencoder for clips (B, 3, F, H, W)."""

    def __init__(self, settings: VaeSettings, video: VideoSettings, strict: bool) -> None:
        # The shortest clip that is no image is the cheapest one that shows the stride in time.
        frames = next((length for length in video.frames if length > 1), 1)
        factory = ModelFactory(settings, settings.pixel_range, strict)
        super().__init__(factory, video.size, is_vae=True, frames=frames)
        probe = self._probe
        channels, latent_frames, height, _ = probe.shape
        if frames != 1 + (latent_frames - 1) * probe.temporal_downsampling:
            raise RecipeError(
                f"{factory.name} turns {frames} frames into {latent_frames}, but a video VAE must "
                "turn 1 + t n frames into 1 + n. Check that video.frames suits the model."
            )
        conventions = posterior_conventions(settings, channels // 2, {})
        conventions["pixel_range"] = factory.pixel_range
        conventions["downsampling"] = max(round(video.size / height), 1)
        conventions["temporal_downsampling"] = probe.temporal_downsampling
        if probe.kind == "latents":
            conventions["deterministic"] = True
        self.description = describe_clips(factory.settings, conventions, video)
        self.first_frame_description = describe_first_frames(self.description, "alone")


class FactoryEncoder(_FactoryModel):
    """This model is a user's feature encoder."""

    def __init__(self, settings: FeatureSettings, image_size: int, strict: bool) -> None:
        factory = ModelFactory(settings, settings.pixel_range or (-1, 1), strict)
        super().__init__(factory, image_size, is_vae=False)
        conventions: Conventions = {
            "model": factory.name,
            "family": "factory",
            "encoder": settings.name,
            "pixel_range": factory.pixel_range,
        }
        shape = self._probe.shape
        axes = ("token", "channel") if len(shape) == 2 else ("channel",)
        self.description = Description(factory.settings, conventions, axes, shape)


def _axes_of_codes(shape: tuple[int, ...]) -> tuple[str, ...]:
    """Name the axes. The probe's images are square, so two equal lengths are taken for a grid."""
    match shape:
        case (_,):
            return ("token",)
        case (first, second):
            return ("height", "width") if first == second else ("codebook", "token")
        case (first, second, third) if first == second != third:
            return ("height", "width", "codebook")
    return ("codebook", "height", "width")
