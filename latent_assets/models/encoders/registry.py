"""This module finds the vision encoder that a recipe names, and describes it from its files."""

import copy
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Self

from latent_assets.conventions import Conventions
from latent_assets.errors import ModelError, RecipeError, get_logger, suggest
from latent_assets.hashing import digest_json
from latent_assets.models.contract import Description, Model, Network, require_multiple
from latent_assets.models.encoders.families import ENCODERS, Encoder, Pixels
from latent_assets.models.encoders.wan_clip import WAN_CLIP, WAN_CLIP_ORIGINAL, WanClip
from latent_assets.models.factories.model import FactoryEncoder
from latent_assets.models.repository import ModelFiles, find_files
from latent_assets.recipe import FeatureOutput, FeatureSettings

logger = get_logger(__name__)

# Bump these versions when a code change alters the computed values.
_REPA_CODE_VERSION = 1
_TIMM_CODE_VERSION = 1

_TIMM = "timm:"
_CROP_PIXELS_PER_TOKEN = 16
_WEIGHT_NAMES = ("model.safetensors", "open_clip_model.safetensors", "pytorch_model.bin")
_POOLED = "the pooled vector that the model's classifier or projection would take"


class VisionEncoder(ABC):
    """A vision encoder gives the patch tokens of square crops, and its copies give other things."""

    _files: ModelFiles
    _pixels: Pixels
    _of_patches: Description
    _class_token: str
    """The conventions describe the class token with these words."""
    _outputs: tuple[FeatureOutput, ...] = ("patches",)
    _bucket_size: int | None = None
    """If the crops are buckets, a square with this side has about their area."""

    @property
    def description(self) -> Description:
        """Describe the first output. On buckets, the shape is that of the square bucket."""
        output, patches = self._outputs[0], self._of_patches
        conventions, dimensions = patches.conventions.copy(), patches.dimensions
        if self._bucket_size or output in ("class", "pooled"):
            conventions.pop("grid", None)
        if output == "patches":  # The default is not recorded, so released columns stay current.
            return replace(patches, conventions=conventions)
        conventions["output"], shape = output, patches.shape
        if output == "class_and_patches":
            conventions["tokens"] = f"the class token, and then {conventions['tokens']}"
            if shape and shape[0]:
                shape = 1 + shape[0], shape[1]
        else:
            conventions["tokens"] = self._class_token if output == "class" else _POOLED
            dimensions, shape = ("channel",), shape[1:] if shape else None
        return Description(patches.settings | {"output": output}, conventions, dimensions, shape)

    def with_outputs(self, *outputs: FeatureOutput) -> Self:
        """Return a copy whose network gives these outputs, as a tuple if there are several."""
        changed = copy.copy(self)
        changed._outputs = outputs
        return changed

    def on_buckets(self, image_size: int, step: int) -> Self:
        """Return a copy that takes buckets, whose sides are multiples of `step`."""
        changed = copy.copy(self)
        changed._bucket_size = image_size
        return changed

    @abstractmethod
    def load(self) -> Network: ...

    def _describe(
        self, settings: dict[str, Any], own: Conventions, shape: tuple[int, int] | None = None
    ) -> Description:
        """Add what all encoders share to an encoder's own settings and conventions."""
        fed = {name: value for name, value in self._pixels._asdict().items() if value is not False}
        settings = settings | {"weights": self._files.digest(), "pixels": fed}
        origin: Conventions = {"model": self._files.name, "revision": self._files.commit}
        conventions = origin | {"pixel_range": [0, 1], "pixels": fed} | own
        return Description(settings, conventions, ("token", "channel"), shape)


class RepaVit(VisionEncoder):
    """This model gives a vision transformer's tokens as REPA computes them."""

    def __init__(self, name: str, encoder: Encoder, weights: str | None, image_size: int) -> None:
        step, family = _CROP_PIXELS_PER_TOKEN, encoder.family
        require_multiple(image_size, step, f"{name} gives a token for every {step} pixels")
        if not (location := weights or encoder.published):
            raise RecipeError(
                f"{name} has no weights on the hub. Download its authors' checkpoint, and name "
                f"it: `features: [{{name: {name}, weights: FILE}}]`, or `--enc-type {name}=FILE`."
            )
        grid = image_size // step
        self._name, self._encoder = name, encoder
        self._files = find_files(location, _WEIGHT_NAMES)
        # REPA does not antialias here, and doing so would move the features by 3%.
        self._pixels = Pixels(grid * family.patch, *family.normalization, antialias=False)
        settings = {"architecture": encoder.architecture, "code_version": _REPA_CODE_VERSION}
        if encoder.heads:
            settings["heads"] = encoder.heads
        if not family.final_norm:
            settings["final_norm"] = False
        place = "after" if family.final_norm else "before"
        conventions: Conventions = {"family": family.name, "encoder": name, "grid": [grid, grid]}
        conventions["tokens"] = f"patches in row-major order, {place} the final norm"
        self._class_token = f"the class token, {place} the final norm"
        self._of_patches = self._describe(settings, conventions, (grid * grid, encoder.width))

    def with_outputs(self, *outputs: FeatureOutput) -> Self:
        wants_class_token = {"class", "class_and_patches"}.intersection(outputs)
        if wants_class_token and not self._encoder.family.has_class_token:
            raise RecipeError(
                f"{self._name} has no class token. Use `output: pooled`, which is the mean of its "
                "patches, or `output: patches`."
            )
        return super().with_outputs(*outputs)

    def on_buckets(self, image_size: int, step: int) -> Self:
        if step % _CROP_PIXELS_PER_TOKEN:
            raise RecipeError(
                f"the buckets' sides are multiples of {step}, but {self._name} gives a token for "
                f"every {_CROP_PIXELS_PER_TOKEN} pixels. Set image.step to "
                f"{math.lcm(step, _CROP_PIXELS_PER_TOKEN)}."
            )
        return super().on_buckets(image_size, step)

    def load(self) -> Network:
        from latent_assets.models.encoders.network import load_repa_vit

        return load_repa_vit(
            self._files, self._encoder, self._pixels, self._outputs, self._bucket_size
        )


class TimmModel(VisionEncoder):
    """This model computes any timm model's features, with the input settings of its training."""

    _class_token = "the class token of forward_features"

    def __init__(self, name: str, weights: str | None, input_size: int | None) -> None:
        self._files = _find_timm_files(name, weights)
        trained = self._files.config["pretrained_cfg"]
        channels, height, width = trained["input_size"]
        if channels != 3 or (height != width and not input_size):
            raise RecipeError(
                f"timm:{name} takes {channels} channels of {width}x{height} (width x height), "
                "not an RGB square."
            )
        if "QuickGELU" in str(trained.get("notes")) and "quickgelu" not in name:
            logger.warning("timm:%s has the wrong activation. Use its `quickgelu` variant.", name)
        self._name = name
        side = input_size or height
        self._pixels = Pixels(side, list(trained["mean"]), list(trained["std"]), antialias=True)
        self._arguments = dict(self._files.config.get("model_args", {}))
        if trained.get("fixed_input_size"):
            self._arguments["img_size"] = side
        settings: dict[str, Any] = {"timm": name.partition(".")[0], "arguments": self._arguments}
        conventions: Conventions = {"family": "timm", "encoder": f"timm:{name}"}
        conventions["tokens"] = "forward_features in row-major order, without prefix tokens"
        settings["code_version"] = _TIMM_CODE_VERSION
        self._of_patches = self._describe(settings, conventions)

    def on_buckets(self, image_size: int, step: int) -> Self:
        changed = super().on_buckets(image_size, step)
        trained = self._files.config["pretrained_cfg"]
        if trained.get("fixed_input_size"):
            # The model keeps its trained grid of positions, so each bucket resamples it only once.
            any_size = {"img_size": list(trained["input_size"][1:]), "dynamic_img_size": True}
            changed._arguments = self._arguments | any_size
        return changed

    def load(self) -> Network:
        from latent_assets.models.encoders.network import load_timm_model

        return load_timm_model(
            self._files, self._name, self._arguments, self._pixels, self._outputs, self._bucket_size
        )


def _find_timm_files(name: str, weights: str | None) -> ModelFiles:
    """Find the files and a timm config. timm is slow to import, so it is only the fallback."""
    files = find_files(weights, _WEIGHT_NAMES) if weights else _find_published(name)
    if files.config.get("pretrained_cfg", {}).keys() >= {"input_size", "mean", "std"}:
        return files
    return replace(files, config=files.config | {"pretrained_cfg": _registered(name)})


def _find_published(name: str) -> ModelFiles:
    with suppress(ModelError):
        return find_files(f"timm/{name}", _WEIGHT_NAMES, cached_only=True)
    if not (repository := _registered(name)["hf_hub_id"]):
        raise RecipeError(f"timm:{name} has no weights on the hub. Name a checkpoint in `weights`.")
    return find_files(repository, _WEIGHT_NAMES)


def _registered(name: str) -> dict[str, Any]:
    import timm

    with suppress(RuntimeError):  # timm raises this for an unknown tag.
        if registered := timm.get_pretrained_cfg(name):
            return asdict(registered)
    known = timm.list_pretrained() if "." in name else timm.list_models()
    raise RecipeError(f"timm has no model {name!r}. {suggest(name, known)}")


# Each entry takes the user's weights, or None for the published ones, and the crop's side.
FEATURE_MODELS: dict[str, Callable[[str | None, int], Model]] = {
    name: partial(RepaVit, name, encoder) for name, encoder in ENCODERS.items()
}


def find_feature_model(
    feature: FeatureSettings, image_size: int, strict: bool = False, bucket_step: int | None = None
) -> Model:
    """Describe one entry of `features`. `bucket_step` is None if the crops are squares."""
    model = _find_patch_model(feature, image_size, strict)
    if isinstance(model, VisionEncoder):
        encoder = model.with_outputs(feature.output or "patches")
        return encoder.on_buckets(image_size, bucket_step) if bucket_step else encoder
    if feature.output not in (None, "patches"):
        raise RecipeError(f"{feature.model or feature.name} offers no choice of `output`.")
    return model


def find_feature_models(
    features: Sequence[FeatureSettings],
    image_size: int,
    strict: bool = False,
    bucket_step: int | None = None,
) -> list[tuple[Model, Description]]:
    """Return each entry's model and the description of its column.

    Entries that differ only in their name, `storage` or `output` get the same model, whose network
    gives all their outputs in one call.
    """
    models = [find_feature_model(feature, image_size, strict, bucket_step) for feature in features]
    groups: dict[str, list[int]] = defaultdict(list)
    for number, model in enumerate(models):
        groups[digest_json(model.description.settings | {"output": None})].append(number)
    found = {}
    for numbers in groups.values():
        wanted = {number: features[number].output or "patches" for number in numbers}
        shared, outputs = models[numbers[0]], list(dict.fromkeys(wanted.values()))
        if isinstance(shared, VisionEncoder):
            shared = shared.with_outputs(*outputs)
        for number, output in wanted.items():
            described = replace(models[number].description, output_index=outputs.index(output))
            found[number] = shared, described
    return [found[number] for number in range(len(features))]


def _find_patch_model(feature: FeatureSettings, image_size: int, strict: bool) -> Model:
    if feature.factory:
        return FactoryEncoder(feature, image_size, strict)
    name = feature.model or feature.name
    if name.startswith(_TIMM):
        return TimmModel(name.removeprefix(_TIMM), feature.weights, feature.input_size)
    if name in (WAN_CLIP, WAN_CLIP_ORIGINAL):
        if feature.input_size:
            raise RecipeError(f"input_size is for {_TIMM} models. That of {name} is in its config.")
        return WanClip(name, feature.weights)
    if name not in FEATURE_MODELS:
        hint = suggest(name, [*FEATURE_MODELS, WAN_CLIP, WAN_CLIP_ORIGINAL, f"{_TIMM}NAME"])
        raise RecipeError(f"features names the encoder {name!r}. {hint}")
    if feature.input_size:
        raise RecipeError(f"input_size is for {_TIMM} models. That of {name} follows image.size.")
    return FEATURE_MODELS[name](feature.weights, image_size)
