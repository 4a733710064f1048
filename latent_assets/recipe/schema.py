"""The recipe's keys, their types and their defaults."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)

from latent_assets.errors import suggest
from latent_assets.recipe.fields import (
    ColumnName,
    Compile,
    Count,
    Devices,
    LocalPath,
    ModelLocation,
    Number,
    PathOrUrl,
    Positive,
    RayAddress,
    Share,
    StoreLocation,
    TimeZone,
    as_list,
)

Attention = Literal["full", "neighborhood", "none"]
CacheFormat = Literal["repa", "edm2", "npz", "audio-npy"]
Compression = Literal["none", "zstd"]
Crop = Literal["adm", "bilinear", "bicubic", "fast", "bucket"]
Precision = Literal["auto", "float32", "float16", "bfloat16"]
FloatType = Literal["float16", "float32"]
StoredType = Literal[FloatType, "int8"]

MAX_IMAGE_SIZE = 16384
BUCKET_KEYS = {"step", "max_aspect", "enlarge"}

_ABOUT_THE_RUN = (
    *("compile", "batch_size", "num_workers", "check_room"),
    *("devices", "ray", "schedule", "min_psnr"),
)


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if data is None:  # a heading with every line below it commented out
            return {}
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(
                    f"has an unknown key {key!r}. {suggest(str(key), cls.model_fields)}"
                )
        return data


class ImageSettings(_Section):
    size: Annotated[Count, Field(le=MAX_IMAGE_SIZE)] = 256
    crop: Crop = "adm"
    flip: bool = False
    decode: Literal["corrected", "plain"] = "corrected"
    step: Count | None = None
    """What a bucket's sides are multiples of."""
    max_aspect: Annotated[Number, Field(ge=1)] = 4.0
    enlarge: bool = True

    @model_validator(mode="after")
    def _check_buckets(self) -> Self:
        if self.crop != "bucket" and (
            changed := self.model_dump(include=BUCKET_KEYS, exclude_defaults=True)
        ):
            raise ValueError(f"has {min(changed)}, which is for `crop: bucket` only.")
        return self


class AudioSettings(_Section):
    max_seconds: Positive = 600.0


class MemberSettings(_Section):
    """WebDataset's names for a sample's members: what follows the stem and its dot."""

    sample: str | None = None
    label: str | None = None
    caption: str | None = None

    @field_validator("sample", "label", "caption")
    @classmethod
    def _as_an_ending(cls, name: str | None) -> str | None:
        return name and name.lstrip(".").lower()


class ColumnSettings(_Section):
    """The columns of Parquet files. `caption` also names the field in JSON and metadata files."""

    image: str | None = None
    caption: str | None = None
    label: str | None = None
    key: str | None = None


class VaeSettings(_Section):
    model: ModelLocation = "stabilityai/sd-vae-ft-mse"
    subfolder: str | None = None
    revision: str | None = None
    variant: str | None = None
    attention: Attention = "full"
    pixel_range: tuple[Number, Number] = (-1, 1)
    cast_pixels_first: bool = False
    """Whether pixels go to half precision before they are stretched to that range."""
    assumed_scaling_factor: Positive | None = None
    """For a 4-channel checkpoint that could be SD 1.x's or SDXL's."""
    # These four replace the values in the model's config.
    scaling_factor: Positive | None = None
    shift_factor: Number | None = None
    latents_mean: tuple[Number, ...] | None = None
    latents_std: tuple[Positive, ...] | None = None

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        if self.pixel_range not in ((-1, 1), (0, 1)):
            raise ValueError(
                f"has the pixel_range {list(self.pixel_range)}. Use [-1, 1] or [0, 1]."
            )
        if (self.latents_mean is None) != (self.latents_std is None):
            raise ValueError("has only one of latents_mean and latents_std. Give both or neither.")
        return self


class FeatureSettings(_Section):
    name: ColumnName
    """What the column is called."""
    model: str | None = None
    """Which encoder computes it, if the name does not say."""
    weights: ModelLocation | None = None
    storage: StoredType | None = None
    input_size: Count | None = None
    """The side that a `timm:` model is fed, if not the one that it was trained on."""

    @model_validator(mode="before")
    @classmethod
    def _accept_a_bare_name(cls, data: Any) -> Any:
        return {"name": data} if isinstance(data, str) else data


class TextSettings(_Section):
    name: ColumnName
    model: ModelLocation
    subfolder: str | None = None
    tokenizer: str | None = None
    """Its subfolder, if not the usual one."""
    revision: str | None = None
    max_length: Annotated[Count, Field(ge=2)] | None = None
    layer: Annotated[int, Field(strict=True)] | None = None
    """An index into transformers' `hidden_states`, instead of the last hidden state."""
    padded: bool = False
    """Whether padding up to `max_length` is encoded and stored as if it were text."""
    projection: bool | None = None


class ScheduleSettings(_Section):
    cron: str
    timezone: TimeZone = "UTC"

    @model_validator(mode="before")
    @classmethod
    def _accept_a_bare_cron(cls, data: Any) -> Any:
        return {"cron": data} if isinstance(data, str) else data


class Recipe(_Section):
    """A checked recipe, with every path absolute."""

    preset: str | None = None
    source: Annotated[tuple[PathOrUrl, ...], BeforeValidator(as_list)]
    split: str | None = None
    members: MemberSettings = MemberSettings()
    columns: ColumnSettings = ColumnSettings()
    captions: bool = True
    label_map: LocalPath | None = None
    cache_format: CacheFormat | None = None
    """Set if the source holds another tool's moments, which are then taken over."""
    store: StoreLocation
    shard_size: Count = 4096
    image: ImageSettings = ImageSettings()
    audio: AudioSettings | None = None
    vae: VaeSettings = VaeSettings()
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
    """Below this many decibels, the check of the reconstructions fails."""
    check_room: bool = True
    """Whether to refuse a run whose results would not fit on the store's disk."""

    @model_validator(mode="after")
    def _check_medium(self) -> Self:
        if self.audio and "image" in self.model_fields_set:
            raise ValueError("has settings for both `image` and `audio`, its preset's included.")
        if self.audio and self.features:
            raise ValueError("has `audio` and `features`, but the encoders take images only.")
        if self.image.crop == "bucket" and (self.features or self.cache_format):
            other = "features" if self.features else "cache_format"
            raise ValueError(f"has `crop: bucket` and `{other}`, which is for square crops only.")
        if self.text and not self.captions:
            raise ValueError("has `text`, but `captions: false` leaves it nothing to encode.")
        if self.cache_format and bool(self.audio) != (self.cache_format == "audio-npy"):
            medium = "audio" if self.audio else "images"
            raise ValueError(
                f"is for {medium}, which a cache in {self.cache_format} does not hold."
            )
        return self

    @model_validator(mode="after")
    def _check_lists(self) -> Self:
        if not self.source:
            raise ValueError("has an empty source. Name a folder, an archive or a pattern.")
        if self.devices and self.ray:
            raise ValueError(
                "has both `devices` and `ray`, which uses the whole cluster. Keep one."
            )
        features, texts = [f.name for f in self.features], [text.name for text in self.text]
        for plural, names in {"features": features, "texts": texts}.items():
            if repeated := next((name for name in names if names.count(name) > 1), None):
                raise ValueError(f"has two {plural} named {repeated!r}. Give each its own name.")
        return self

    def recorded(self) -> dict[str, Any]:
        """As JSON that validates again, without the settings that only change how a run goes."""
        unused = "image" if self.audio else "audio"
        return self.model_dump(mode="json", exclude={unused, *_ABOUT_THE_RUN})
