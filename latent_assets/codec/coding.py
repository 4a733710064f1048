"""`Codec` runs a store's VAE in both directions, with the crop and the scaling that it recorded.

torch is imported only when something is encoded or decoded.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from latent_assets.codec.samples import Sample, SampleReader
from latent_assets.errors import ModelError, RecipeError, abridge, get_logger
from latent_assets.hashing import digest_json
from latent_assets.media import modality_of
from latent_assets.models.contract import Vae
from latent_assets.models.memory import BatchLimit
from latent_assets.pipeline.stored_source import recorded_recipe, stored_vae
from latent_assets.recipe import StoredType, VaeSettings
from latent_assets.store import NORMALIZATIONS, Normalize, Store, open_store

if TYPE_CHECKING:
    import torch

    from latent_assets.models.decoder import Decoder
    from latent_assets.models.device import Device
    from latent_assets.models.runner import Runner
    from latent_assets.training import LatentDataset, LatentSubset

logger = get_logger(__name__)

# A trainer's own model shares the device, so a batch has only about this many pixels.
_PIXELS_PER_BATCH = 8 * 256**2


class Codec:
    """A codec encodes and decodes with a store's own preprocessing, VAE and scaling.

    The codec needs the store and the VAE's weights, but not the source. Each half of the VAE is
    loaded when it is first used. Calls leave the random generators and the grad mode as they were.

    If a `factory` made the store, the codec imports and runs the code that the store names, which
    merely opening a store never does. Use a codec only on stores that you trust.

    Args:
        store: The store's folder, its URL, or an open `Store`.
        view: The name of one of the recipe's `views`, whose crop and statistics are then used.
        device: The torch device for the VAE, such as "cuda:1" or 1. The default is the current GPU,
            or else the CPU. Any other kind of device only decodes.
        vae: The folder, file or hub name where the weights are now, if they have moved. For a
            factory, this is the folder that now holds its module and its `files`.

    Raises:
        StoreError: There is no published store at that place, or it lacks moments or the view.

    Example:
        >>> codec = la.Codec("train.zarr", device="cuda")
        >>> codec.encode(["cat.jpg"]).shape
        (1, 8, 32, 32)
        >>> codec.decode(batch["latents"], normalize="model")[0].save("sample.png")
    """

    def __init__(
        self,
        store: str | os.PathLike[str] | Store,
        *,
        view: str | None = None,
        device: "str | int | torch.device | None" = None,
        vae: str | os.PathLike[str] | None = None,
    ) -> None:
        self.store = store if isinstance(store, Store) else open_store(store)
        if view is not None:
            self.store = self.store.view(view)
        self._column = self.store.moments_column
        self._device_name = f"cuda:{device}" if isinstance(device, int) else device
        recipe = recorded_recipe(self.store)
        assert recipe.vae
        if vae is None:
            # A branch of the hub may have moved on since the store was written.
            revision = self._column.conventions.get("revision") or recipe.vae.revision
            settings = recipe.vae.model_copy(update={"revision": revision})
        else:
            settings = _relocated(recipe.vae, os.fspath(vae))
        # The source of an imported store held moments, but a codec is given images or clips.
        self._recipe = recipe.model_copy(update={"vae": settings, "cache_format": None})
        self._reader = SampleReader(self._recipe, self._column.conventions)
        pixels = modality_of(self._recipe).pixels_per_sample
        self._batches = BatchLimit(max(_PIXELS_PER_BATCH // pixels, 1))

    def __repr__(self) -> str:
        image, conventions = self._recipe.cropping, self._column.conventions
        samples = f"{image.size} px, crop {image.crop}"
        if video := self._recipe.video:
            samples += f", {' or '.join(map(str, video.frames))} frames at {video.fps:g} fps"
        if self._recipe.audio:
            samples = f"{conventions['sampling_rate']} Hz"
        device = f", on {self._device_name}" if self._device_name else ""
        return f"<Codec of {str(self.store.path)!r}: {conventions['model']}, {samples}{device}>"

    def __getstate__(self) -> dict[str, Any]:
        """Omit the loaded models when pickling. The copy reloads them on first use."""
        loaded = ("_vae", "_torch_device", "_device", "_runner", "_decoder")
        return {name: value for name, value in vars(self).items() if name not in loaded}

    def encode(self, samples: Iterable[Sample], *, mirrored: bool = False) -> NDArray[Any]:
        """Return the rows that the store would hold for these samples.

        Args:
            samples: PIL images, paths of files, or the bytes of files. A PIL image is not changed.
                For an audio store, a sample may be a waveform (channels, time) at the model's rate.
                For a video store, a file gives its first clip, and a path such as `a.mp4#17` gives
                the clip with that start. A sample may also be a clip's frames at the store's `fps`,
                as a list of PIL images or as (frames, height, width, 3) in uint8.
            mirrored: Whether to encode the mirror images, as the column `moments_flip` has them.

        Returns:
            The unscaled moments (N, 2C, ...) in the store's type, with the means before the
            log-variances. For a tokenizer, the rows are its integer codes.

        Raises:
            LatentAssetsError: A run would reject one of the samples.
            ValueError: The samples fall into different buckets, or are clips of different lengths.
            ModelError: The weights cannot be found, or are not those that made the store.

        Example:
            >>> mean, log_variance = np.split(codec.encode([image, "dog.png"]), 2, axis=1)
        """
        if isinstance(samples, Image.Image | str | os.PathLike | bytes):
            raise TypeError("encode takes a list of samples. Write encode([sample]) for one.")
        if mirrored and self._recipe.audio:
            raise ValueError(f"mirrored is for images, but {self.store.path} holds audio.")
        names, inputs = [], []
        for number, sample in enumerate(samples):
            is_path = isinstance(sample, str | os.PathLike)
            names.append(str(sample) if is_path else f"sample {number}")
            inputs.append(self._reader.load(sample, names[-1]))
        if not inputs:
            raise ValueError("encode was given no samples. Give at least one.")
        if len(shapes := {each.shape: None for each in inputs}) > 1:
            axes = "(channels, time)" if self._recipe.audio else "(height, width, channels)"
            if self._recipe.video:
                axes = "(frames, height, width, channels)"
            raise ValueError(
                f"the samples have the shapes {abridge(map(str, shapes))} once they are prepared, "
                f"as {axes}, "
                "so their moments do not fit in one array. Encode each by itself: "
                "[codec.encode([sample])[0] for sample in samples]."
            )

        def encode_part(part: slice) -> NDArray[Any]:
            batch = self._device.upload(inputs[part])
            return self._runner.start(batch.flip(-1) if mirrored else batch, names[part])().values

        with self._isolated_from_caller():
            return np.concatenate(self._batches.in_parts(encode_part, names))

    def decode(
        self,
        latents: "torch.Tensor | NDArray[Any]",
        normalize: "Normalize | LatentDataset | LatentSubset" = "model",
        *,
        target_std: float | None = None,
    ) -> list[Any]:
        """Undo a dataset's scaling of these latents, and decode them in float32.

        Args:
            latents: A batch (N, C, ...) like a dataset's `batch["latents"]`, or a tokenizer's
                codes. A tensor may be on any device and of any floating type.
            normalize: The `normalize` of the dataset that the model was trained on: "model",
                "channel" or "none". A mixture has a scaling of its own, so give the mixture
                itself. Any other dataset may be given too.
            target_std: The `target_std` of that dataset, if it has one.

        Returns:
            A list of RGB PIL images. For video, each clip is a list of its frames as such images.
            For audio, the list has float32 arrays (channels, time).

        Raises:
            ValueError: The latents have a wrong shape, or the scaling does not exist.
            ModelError: The weights cannot be found, are not those that made the store, or hold no
                decoder.

        Example:
            >>> images = codec.decode(torch.randn(4, 4, 32, 32), normalize="model")
        """
        import torch

        from latent_assets.training import LatentDataset, LatentSubset
        from latent_assets.training.latents import latent_transform

        is_tensor = isinstance(latents, torch.Tensor)
        batch = torch.as_tensor(latents if is_tensor else np.array(latents)).detach()
        if isinstance(normalize, LatentDataset | LatentSubset):
            unscaled = normalize.denormalize(batch if self._column.is_discrete else batch.float())
            return self.decode(unscaled, "none", target_std=target_std)
        if normalize not in NORMALIZATIONS:
            raise ValueError(f"normalize is {normalize!r}. Use 'model', 'channel' or 'none'.")
        transform = latent_transform(self.store, "sample", normalize, target_std)
        self._check_latents(batch, normalize)
        dtype = torch.int64 if self._column.is_discrete else torch.float32

        def decode_part(part: slice) -> NDArray[Any]:
            # A factory's decoder may overwrite its input, so it gets a copy.
            unscaled = transform.denormalize(batch[part].to(self._torch_device, dtype, copy=True))
            with self._device.arithmetic("float32", is_recurring=False):
                return self._decoder.decode_batch(unscaled).cpu().numpy()

        with self._isolated_from_caller():
            parts = self._batches.in_parts(decode_part, [f"sample {n}" for n in range(len(batch))])
        decoded = [sample for part in parts for sample in part]
        if self._recipe.video:
            return [[_as_image(frame) for frame in clip.swapaxes(0, 1)] for clip in decoded]
        return decoded if self._recipe.audio else [_as_image(pixels) for pixels in decoded]

    def _check_latents(self, batch: "torch.Tensor", normalize: Normalize) -> None:
        """Raise ValueError, with the likely fix, unless the batch has this store's layout."""
        axes, shape = list(self._column.dimensions), tuple(batch.shape)
        fits, hint = batch.ndim == len(axes) + 1, ""
        if self._column.is_discrete:
            if batch.is_floating_point():
                raise ValueError(f"the latents are {batch.dtype}, but a tokenizer's are integers.")
        else:
            stored = self._column.conventions["latent_channels"]
            channels = stored * NORMALIZATIONS[normalize](self.store).fold ** 2
            axes[0] = str(channels)
            if fits and shape[1] == 2 * stored:
                hint = f" For moments, decode their means: moments[:, :{stored}], normalize='none'."
            fits = fits and shape[1] == channels
        if batch.ndim == len(axes):
            hint = " For one sample, add the batch axis: latents[None]."
        if not fits:
            raise ValueError(
                f"the latents have the shape {shape}, but with normalize={normalize!r} those of "
                f"this store have (N, {', '.join(axes)}).{hint}"
            )

    @contextmanager
    def _isolated_from_caller(self) -> Iterator[None]:
        """Select the device, suspend the caller's autocast, and restore its random generators."""
        import torch

        from latent_assets.models.factories.network import seeded_generators

        device = self._torch_device
        with ExitStack() as stack:
            stack.enter_context(seeded_generators(0))
            for kind in {"cpu", device.type}:
                stack.enter_context(torch.autocast(kind, enabled=False))
            if device.type == "cuda":
                stack.enter_context(torch.cuda.device(device))
                stack.enter_context(torch.random.fork_rng([device]))
            yield

    @cached_property
    def _torch_device(self) -> "torch.device":
        import torch

        device = torch.device(self._device_name or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type != "cuda":
            return device
        if (device.index or 0) >= (count := torch.cuda.device_count()):
            raise ModelError(f"the device is {device}, but torch sees {count} GPUs. Try 'cpu'.")
        if device.index is None:
            return torch.device("cuda", torch.cuda.current_device())
        return device

    @cached_property
    def _device(self) -> "Device":
        from latent_assets.models.device import find_device

        return find_device("cuda" if self._torch_device.type == "cuda" else "cpu")

    @cached_property
    def _vae(self) -> Vae:
        try:
            vae = stored_vae(self._recipe, self._column)
        except (ModelError, RecipeError) as error:
            raise ModelError(
                f"the VAE of {self.store.path} cannot be used: {error} If the one that made the "
                "store is elsewhere, name it with Codec(store, vae=...)."
            ) from None
        now, used = vae.description.settings, self._column.settings.get("model", {})
        if changed := [key for key in used if digest_json(used[key]) != digest_json(now.get(key))]:
            logger.warning(
                "%s has the weights that made the store, but differs in its %s. So its values may "
                "not match the stored ones.",
                vae.description.conventions["model"],
                " and ".join(changed),
            )
        return vae

    @cached_property
    def _runner(self) -> "Runner":
        from latent_assets.models.runner import Runner

        precision = self._column.settings.get("precision", self._recipe.precision)
        return Runner(self._vae, self._device, precision, cast(StoredType, self._column.dtype))

    @cached_property
    def _decoder(self) -> "Decoder":
        decoder = self._vae.load_decoder()
        decoder.module.to(self._torch_device)
        return decoder


def _relocated(recorded: VaeSettings, location: str) -> VaeSettings:
    """Return the recorded settings with the weights, or the factory's project, at a new place."""
    place = Path(location).expanduser().absolute()
    if recorded.factory:
        before = Path(recorded.folder or "")
        files = [
            str(place / file.relative_to(before) if file.is_relative_to(before) else file)
            for file in map(Path, recorded.files)
        ]
        return recorded.model_copy(update={"folder": str(place), "files": tuple(files)})
    changes: dict[str, str | None] = {"model": location, "revision": None}
    if place.exists() or location.startswith((".", "~")):
        changes["model"] = str(place)
    if not (place / (recorded.subfolder or "")).is_dir():
        changes["subfolder"] = None  # The usual subfolders are tried.
    return recorded.model_copy(update=changes)


def _as_image(pixels: NDArray[Any]) -> Image.Image:
    """Turn (3, H, W) in about [0, 1] into an RGB image. A diverged model's NaN becomes black."""
    levels = np.nan_to_num(pixels).clip(0, 1) * 255
    return Image.fromarray(levels.round().astype(np.uint8).transpose(1, 2, 0))
