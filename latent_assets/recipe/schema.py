"""This module defines `Recipe`: its keys, and the settings that follow from them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    SerializerFunctionWrapHandler,
    SkipValidation,
    ValidationError,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from latent_assets.conventions import MAIN_VIEW, MASK, Compression, control_input
from latent_assets.errors import abridge
from latent_assets.recipe.combinations import check_combinations
from latent_assets.recipe.fields import (
    Compile,
    Count,
    Devices,
    GitignorePattern,
    LocalPath,
    ModelLocation,
    Number,
    PresetName,
    RayAddress,
    Share,
    StoreLocation,
    as_list,
    recipe_folder,
)
from latent_assets.recipe.file_names import with_paths_as_text
from latent_assets.recipe.messages import InvalidRecipeError, warn_of_null_vae
from latent_assets.recipe.overlays import as_plain, overlay, without
from latent_assets.recipe.presets import PRESETS, preset_settings
from latent_assets.recipe.sections.audio import AudioSettings
from latent_assets.recipe.sections.base import Section
from latent_assets.recipe.sections.images import ImageSettings
from latent_assets.recipe.sections.models import (
    FeatureSettings,
    FloatType,
    Precision,
    VaeSettings,
)
from latent_assets.recipe.sections.partners import ControlSettings, MaskSettings, PartnerSettings
from latent_assets.recipe.sections.schedule import ScheduleSettings
from latent_assets.recipe.sections.sources import (
    CacheFormat,
    CaptionSettings,
    ColumnSettings,
    DatasetSettings,
    LabelSettings,
    MemberSettings,
)
from latent_assets.recipe.sections.text import TextSettings
from latent_assets.recipe.sections.video import VideoSettings
from latent_assets.recipe.views import Views, overridden

_ABOUT_THE_RUN = (
    *("compile", "batch_size", "num_workers", "check_room", "check_inodes", "strict"),
    *("devices", "ray", "schedule", "min_psnr", "accept"),
    "preset_model",  # A recorded recipe names each of its models.
)
# A crash loses the unfinished shard, and a video takes hundreds of times as long as an image.
_VIDEOS_IN_A_SHARD = 256


@dataclass(frozen=True)
class _Provenance:
    """These fields are needed to apply overrides, and are ignored when recipes are compared."""

    folder: Path = field(compare=False)
    from_preset: dict[str, Any] = field(compare=False)


class Recipe(Section):
    """A recipe says what to encode, with which models, and where to store the result.

    `Recipe` takes the keys of a recipe file, and gives what that file would give. A section is a
    dict, and a path is a string or a `pathlib.Path`. Relative paths start at the working directory,
    and become absolute. docs/recipe.md has the keys of each section.

    Args:
        source: A folder, an archive, a pattern or a URL, or a list of these. A dict names the
            `factory` that builds your own dataset.
        store: The folder or `s3://` URL of the Zarr store.
        preset: The name of a preset, such as "repa-256". The other keys override it field by field.
        preset_model: A folder or a hub name that replaces the model of the preset's VAE and of its
            text encoders, such as a local copy of a diffusers pipeline.
        split: A subfolder of the source, or the split that its folders and archives are named for.
        exclude: Patterns, as in gitignore, of the keys to leave out.
        members: Which members of an archive are the `sample`, the `label` and the `caption`.
        columns: Which Parquet columns are the `image`, `caption`, `label` and `key`.
        captions: Where the captions are, such as their `table`, or whether to read any. Unless this
            is left out or False, a caption that cannot be used is an error.
        labels: Where the classes are, such as their `level` or `table`. False gives no labels.
        label_map: A file that gives each class its number.
        repeats: Whether an epoch has the samples of a folder such as `10_dog` ten times.
        cache_format: The format of the source, if it holds another tool's moments to take over.
        shard_size: How many loose files make a shard. The default is 4096, or 256 for `video`.
        limit: How many samples to take from the start of the plan, for a trial.
        image: The `size`, `crop`, `flip` and `decode` of images.
        views: Further crops of each image. Each name has the keys of `image` that it overrides.
        controls: Each sample's control or reference images, each as a folder or as a dict.
        mask: Each sample's loss mask, as "alpha", as a folder or as a dict.
        audio: The settings for sound, in the place of `image`.
        video: The `size`, `frames` and `fps` of clips, in the place of `image`.
        vae: The autoencoder's `model`, or the `factory` that builds your own. With "none",
            only features or text are stored.
        features: The vision encoders, each as a name or as a dict.
        text: The text encoders, each as a dict with `name` and `model`.
        precision: "auto", "float32", "tf32", "float16" or "bfloat16".
        storage: The stored type, "float16" or "float32".
        compression: "none" or "zstd".
        compile: Whether to use `torch.compile`: True, False or "auto".
        batch_size: How many samples go through a model at once. By default a run finds this.
        num_workers: How many processes decode samples. By default a run finds this.
        devices: The devices that each get a worker, such as "0,1". The default is all GPUs.
        ray: The address of a Ray cluster to run on, in the place of `devices`.
        schedule: A cron expression, for the Dagster daemon to bring the store up to date.
        max_rejected: The share of rejected samples above which a run fails.
        min_psnr: The decibels below which the check of the reconstructions fails.
        check_room: Whether to refuse a run whose results would not fit on the store's disk.
        check_inodes: Whether to hash a file again when only its inode number has changed.
        strict: Whether a warning about the source's layout or about lost samples is an error.
        accept: The names of the warnings about the source that are not to be given.

    Raises:
        RecipeError: A setting is wrong. The error is also a `pydantic.ValidationError`.

    Example:
        >>> recipe = Recipe(preset="repa-256", source="train", store="s.zarr", image={"flip": True})
        >>> recipe.image.size, recipe.image.flip, recipe.storage
        (256, True, 'float32')
    """

    later_keys = (
        *("limit", "exclude", "labels", "accept", "views"),
        *("repeats", "controls", "mask", "video", "preset_model"),
    )

    preset: PresetName | None = None
    preset_model: ModelLocation | None = None
    source: Annotated[
        tuple[str, ...] | DatasetSettings,
        SkipValidation,
        BeforeValidator(DatasetSettings.or_locations),
    ]
    split: str | None = None
    exclude: Annotated[tuple[GitignorePattern, ...], BeforeValidator(as_list)] = ()
    members: MemberSettings = MemberSettings()
    columns: ColumnSettings = ColumnSettings()
    captions: Annotated[
        bool | CaptionSettings | None, BeforeValidator(CaptionSettings.or_switch)
    ] = None
    labels: Annotated[bool | LabelSettings | None, BeforeValidator(LabelSettings.or_switch)] = None
    label_map: LocalPath | None = None
    repeats: bool | None = None
    cache_format: CacheFormat | None = None
    store: StoreLocation
    shard_size: Count = 4096
    limit: Count | None = None
    image: ImageSettings = ImageSettings()
    views: Views = None
    controls: Annotated[tuple[ControlSettings, ...], BeforeValidator(as_list)] = ()
    mask: MaskSettings | None = None
    audio: AudioSettings | None = None
    video: VideoSettings | None = None
    vae: VaeSettings | None = VaeSettings()
    features: Annotated[tuple[FeatureSettings, ...], BeforeValidator(as_list)] = ()
    text: Annotated[tuple[TextSettings, ...], BeforeValidator(as_list)] = ()
    precision: Precision = "auto"
    storage: FloatType = "float16"
    compression: Compression = "none"
    compile: Compile = "auto"
    batch_size: Count | None = None
    num_workers: Annotated[int, Field(strict=True, ge=0)] | None = None
    devices: Devices = None
    ray: RayAddress | None = None
    schedule: ScheduleSettings | None = None
    max_rejected: Share = 0.1
    min_psnr: Number = 15.0
    check_room: bool = True
    check_inodes: bool = True
    strict: bool = False
    accept: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()

    _provenance: _Provenance = PrivateAttr(default_factory=lambda: _Provenance(Path(), {}))

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise InvalidRecipeError.from_exception_data(error.title, error.errors()) from None  # type: ignore[arg-type]

    # Without this mark, `model_validate` would call the constructor, and lose the recipe's folder.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @model_validator(mode="wrap")
    @classmethod
    def _apply_preset(
        cls, data: Any, validate: ModelWrapValidatorHandler[Self], info: ValidationInfo
    ) -> Self:
        """Merge the settings over the preset. A recorded recipe overrides every preset key."""
        if not isinstance(data, Mapping):
            return validate(data)
        given = as_plain(data)
        if given.get("vae", "") is None:
            warn_of_null_vae()
        preset = given.get("preset")
        settings = given
        if isinstance(preset, str) and preset in PRESETS:
            settings = overlay(preset_settings(preset, given.get("preset_model")), given)
        if settings.get("video") is not None:
            settings = {"shard_size": _VIDEOS_IN_A_SHARD} | settings
        recipe = validate(settings)
        said = {key: value for key, value in given.items() if value is not None}
        # No preset has views, and validation may have turned their names from numbers into text.
        from_preset = without(as_plain(recipe), said | {"views": None}) if preset else {}
        recipe._provenance = _Provenance(recipe_folder(info), from_preset)
        return recipe

    @field_validator("vae", mode="before")
    @classmethod
    def _read_none(cls, vae: Any) -> Any:
        """Turn the word `none` into None. A null stands for an empty section."""
        if vae is False or (isinstance(vae, str) and vae.lower() == "none"):
            return None
        return {} if vae is None else vae

    @field_serializer("vae", mode="wrap")
    def _write_none(self, vae: VaeSettings | None, serialize: SerializerFunctionWrapHandler) -> Any:
        return "none" if vae is None else serialize(vae)

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        check_combinations(self)
        return self

    @property
    def cropping(self) -> ImageSettings:
        """Return the section that says how pictures are cropped, which is `video` or `image`."""
        return self.video or self.image

    @property
    def partners(self) -> dict[str, PartnerSettings]:
        """Return the settings of each control and of the mask, by the name of its input."""
        partners: dict[str, PartnerSettings] = {control_input(c.name): c for c in self.controls}
        if self.mask:
            partners[MASK] = self.mask
        return partners

    def image_of(self, control: ControlSettings) -> ImageSettings:
        """Return the settings with which a control image is decoded, cropped and mirrored."""
        if control.fit == "own":
            return overridden(self.image, (control.image or {}) | {"flip": False})
        return self.image

    def by_input(self) -> dict[str, Self]:
        """Return what `by_view` does, and for each partner the recipe with its `image`."""
        recipes = self.by_view()
        for control in self.controls:
            changes = {"image": self.image_of(control)}
            recipes[control_input(control.name)] = self.model_copy(update=changes)
        if self.mask:
            recipes[MASK] = self
        return recipes

    @property
    def source_names(self) -> tuple[str, ...]:
        """Return the source's paths and URLs, or the name of its factory."""
        return (self.source.factory,) if isinstance(self.source, DatasetSettings) else self.source

    @property
    def needs_captions(self) -> bool:
        """Tell whether a caption that cannot be used is an error, and not only a warning."""
        signs = self.text, self.members.caption, self.columns.caption, self.cropping.has_buckets
        return any(signs) if self.captions is None else bool(self.captions)

    @property
    def folder(self) -> Path:
        """Return the folder against which the recipe's relative paths were resolved."""
        return self._provenance.folder

    @property
    def views_with_buckets(self) -> list[str]:
        """Return the names, as in `by_view`, of the views that have aspect buckets."""
        return [view for view, own in self.by_view().items() if own.cropping.has_buckets]

    @property
    def inputs_with_buckets(self) -> list[str]:
        """Return the names, as in `by_input`, of the views and partners that have buckets."""
        return [name for name, own in self.by_input().items() if own.cropping.has_buckets]

    @property
    def keeps_all_captions(self) -> bool:
        return isinstance(self.captions, CaptionSettings) and self.captions.several == "all"

    def by_view(self) -> dict[str, Self]:
        """Return for each view the recipe that has it as its `image`. The first has no name."""
        if not self.views:
            return {MAIN_VIEW: self}
        return {
            view: self.model_copy(update={"image": overridden(self.image, keys), "views": None})
            for view, keys in {MAIN_VIEW: {}, **self.views}.items()
        }

    def own_settings(self) -> dict[str, Any]:
        """Return the settings that were given, without the defaults and the preset's values."""
        return without(as_plain(self), self._provenance.from_preset, if_equal=True)

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        for key, value in self.own_settings().items():
            if key == "source":
                value = abridge(self.source_names, 3)
            yield key, value

    def recorded(self) -> dict[str, Any]:
        """Return the recipe as JSON that can be reloaded, without the run-only settings."""
        unused = set() if self.audio else {"audio"}
        if self.audio or self.video:
            unused.add("image")
        settings = self.model_dump(mode="json", exclude={*unused, *_ABOUT_THE_RUN})
        for view, keys in (self.views or {}).items():
            settings["views"][view] = overridden(self.image, keys).model_dump(mode="json")
        return with_paths_as_text(settings)
