"""The format `musubi` is the cache of musubi-tuner, for Qwen-Image, its edit models and Wan.

That trainer lists only the caches, so the export needs no source. Each dataset in `dataset.toml`
is a flat folder of images' or of clips' caches, which have one number of repeats.
"""

import json
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from latent_assets.errors import ExportError, get_logger
from latent_assets.formats.contract import Format, Rows, UnmetNeed
from latent_assets.formats.destinations import Destination
from latent_assets.formats.needs import cropping_of, medium_of, needs_vae, vae_conventions
from latent_assets.formats.tensor_files import Tensors, write_tensors
from latent_assets.formats.text_needs import TrainersEncoder, needs_text, stored_names
from latent_assets.formats.threads import in_threads
from latent_assets.formats.values import NormalizedBfloat16, as_bfloat16
from latent_assets.hashing import digest_json
from latent_assets.store import Store

logger = get_logger(__name__)

CONFIG = "dataset.toml"
_FORMAT_VERSION = "1.0.1"
_DOWNSAMPLING, _STEP = 8, 16
_MASK_CHANNELS = 4
_MAX_STEM_BYTES = 200
_UNUSABLE_IN_A_PATH = re.compile(r"[*?[\x00-\x1f\x7f\ud800-\udfff]")
_WARNING = (
    "# Train with this file, but do not give it to musubi-tuner's caching scripts. They would\n"
    "# find no pictures in these folders, and so delete the caches.\n"
)


class _Model(NamedTuple):
    """The caches of the trainer's models differ in these ways."""

    ending: str
    architecture: str
    encoder: TrainersEncoder
    text_tensor: str
    version: str | None
    """Qwen-Image's scripts take this `--model_version`."""


class _Dataset(NamedTuple):
    repeats: int
    medium: str
    """The medium is `image` or `video`, as in the trainer's config."""


def _qwen(ending: str, preset: str, version: str) -> _Model:
    encoder = TrainersEncoder(preset, "qwen", "decoder", 3584, ("text_mask", "max_length"))
    return _Model(ending, "qwen_image", encoder, "varlen_vl_embed_bfloat16", version)


_QWEN = _qwen("qi", "musubi-qwen-image", "original")
_EDIT = _qwen("qie", "musubi-qwen-image-edit", "edit")
_EDIT_PLUS = _qwen("qie", "musubi-qwen-image-edit-plus", "edit-2509")
_UMT5 = TrainersEncoder("wan", "umt5", "umt5", 4096, ("text_mask", "max_length"))
_WAN = _Model("wan", "wan", _UMT5, "varlen_t5_bfloat16", None)


def write_musubi(rows: Rows, out: Destination) -> list[str]:
    _require_plain_path(out.path_of(""))
    model = _model_of(rows.store)
    files = [file for table in rows.store.tables() for file in table.files]
    (text_name,) = stored_names(rows.store, [model.encoder])
    columns, stems = _columns_by_tensor(rows.store, model), _unique_stems(files)
    datasets, has_trainers_buckets = _datasets(rows, files), _has_trainers_buckets(rows.store)
    usual_metadata = {"architecture": model.architecture, "format_version": _FORMAT_VERSION}
    normalize = NormalizedBfloat16(rows.scaling)
    first_captions = ["".join(captions[:1]) for captions in rows.captions]

    def write_text(stem: str, row: int) -> None:
        tensors: Tensors = {
            model.text_tensor: as_bfloat16(rows.read_text(row, f"text/{text_name}"))
        }
        caption = first_captions[row].encode(errors="replace").decode()
        with out.open(f"{stem}_{model.ending}_te.safetensors") as file:
            write_tensors(file, tensors, usual_metadata | {"caption1": caption})

    def write_caches(folder: str, row: int) -> None:
        stem, box = posixpath.join(folder, stems[files[row]]), rows.crop_box(row)
        if row == 0 or files[row - 1] != files[row]:  # A video's clips share one text file.
            write_text(stem, row)
        # The trainer finds a sample's bucket again from the size in the name.
        width, height, metadata = box.width, box.height, dict(usual_metadata)
        if files[row] != rows.keys[row]:
            clip = rows.store.clip(row)
            stem += f"_{clip.start:05d}-{clip.frames:03d}"
            metadata["frame_count"] = str(clip.frames)
        elif has_trainers_buckets:
            width, height = box.original_width, box.original_height
        metadata |= {"width": str(width), "height": str(height)}
        with out.open(f"{stem}_{width:04d}x{height:04d}_{model.ending}.safetensors") as file:
            write_tensors(file, _latent_tensors(rows, row, columns, normalize), metadata)

    config = _WARNING
    for dataset, members in datasets.items():
        folder = f"{dataset.repeats}_{dataset.medium}s" if len(datasets) > 1 else ""
        with in_threads(partial(write_caches, folder), members) as caches:
            for row, _ in zip(members, caches, strict=True):
                rows.count_as_written([row])
        config += _as_toml_table(_config_of(rows, dataset, members, out.path_of(folder)))
    out.write_bytes(CONFIG, config.encode())
    flags = ["--dataset_config", str(out.path / CONFIG)]
    return [*flags, "--model_version", model.version] if model.version else flags


def _unmet_needs(store: Store) -> Iterator[UnmetNeed]:
    model, vae, cropping = _model_of(store), vae_conventions(store), cropping_of(store)
    fits = _vae_class(store) in ("AutoencoderKLQwenImage", "AutoencoderKLWan")
    wanted = "the VAE of Qwen-Image or of Wan 2.1"
    preset = model.encoder.preset
    yield from needs_vae(store, fits and vae["downsampling"] == _DOWNSAMPLING, wanted, preset)
    # The trainer takes a clip's bucket from the file's name, so any bucket rule will do for video.
    has_usable_clips = medium_of(store) == "video" and vae.get("step", _STEP) % _STEP == 0
    if not (has_usable_clips or _has_trainers_buckets(store)):
        size = max(cropping.size, 2 * _STEP)
        yield UnmetNeed(
            f"The trainer has buckets of its own, which `crop: musubi` gives at a step of {_STEP}.",
            {"image": {"size": size, "crop": "musubi", "step": _STEP, "buckets": "list"}},
        )
    yield from needs_text(store, [model.encoder])


def _model_of(store: Store) -> _Model:
    """Choose the model by the medium, the text encoder's style and the number of controls."""
    recipe = store.snapshot.recipe
    styles = {entry.get("style") for entry in recipe.get("text", ())}
    controls = recipe.get("controls", ())
    if medium_of(store) == "video" or "wan" in styles:
        return _WAN
    if not styles and not controls and _vae_class(store) == "AutoencoderKLWan":
        return _WAN
    if not controls:
        return _QWEN
    return _EDIT_PLUS if len(controls) > 1 or "qwen-image-edit-plus" in styles else _EDIT


def _vae_class(store: Store) -> str | None:
    return (
        store.moments_column.settings.get("model", {}).get("class") if store.has_moments else None
    )


def _has_trainers_buckets(store: Store) -> bool:
    image = cropping_of(store)
    is_usual = image.step in (None, _STEP) and image.buckets in (None, "list", "one")
    return image.crop == "musubi" and is_usual


def _columns_by_tensor(store: Store, model: _Model) -> dict[str, str]:
    """Return the column for each tensor of a latent file, by the beginning of the tensor's name."""
    columns = {"latents": "moments"}
    if model in (_EDIT, _EDIT_PLUS):
        for number, control in enumerate(store.snapshot.recipe["controls"]):
            columns[f"latents_control_{number}"] = f"controls/{control['name']}"
    if "first_frame" in store.columns:
        columns["latents_image"] = "first_frame"
        features = (store.column(f"features/{name}") for name in store.feature_names)
        by_encoder = {column.conventions.get("encoder"): column.name for column in features}
        if clip := by_encoder.get("wan-clip-original") or by_encoder.get("wan-clip"):
            columns["clip"] = clip
        else:
            logger.warning(
                "This export serves Wan 2.2's image-to-video model only. Wan 2.1's also needs "
                "`features: [wan-clip-original]` in the recipe."
            )
    return columns


def _require_plain_path(path: str) -> None:
    if _UNUSABLE_IN_A_PATH.search(path):
        raise ExportError(
            f"the trainer would find no files in {path}, since it takes the path for a pattern in "
            "UTF-8. Choose a place without *, ?, [, control characters and other encodings."
        )


def _unique_stems(files: list[str]) -> dict[str, str]:
    """Keep each file's stem, as the trainer would, unless it cannot serve in a flat folder."""
    stems = {file: posixpath.splitext(posixpath.basename(file))[0] for file in files}
    uses = Counter(stem.casefold() for stem in stems.values())
    for file, stem in stems.items():
        is_too_long = len(stem.encode(errors="replace")) > _MAX_STEM_BYTES
        if uses[stem.casefold()] > 1 or is_too_long or stem.startswith("."):
            stems[file] = f"{stem.lstrip('.')[:40]}-{digest_json(file)[:16]}"
    return stems


def _datasets(rows: Rows, files: list[str]) -> dict[_Dataset, list[int]]:
    datasets = defaultdict(list)
    for row, repeats in enumerate(rows.store.repeats.tolist()):
        medium = "image" if files[row] == rows.keys[row] else "video"
        datasets[_Dataset(repeats, medium)].append(row)
    return datasets


def _latent_tensors(
    rows: Rows, row: int, columns: Mapping[str, str], normalize: NormalizedBfloat16
) -> Tensors:
    """Return a latent file's tensors. The trainer takes each posterior's mean."""
    tensors: Tensors = {}
    for name, column in columns.items():
        if name == "clip":
            # The trainer's CLIP runs in float16, but the tensor is named after the latents' type.
            tensors["clip_bfloat16"] = rows.as_float16(row, rows.read(row, column))
            continue
        moments = rows.read(row, column)
        channels, *_, height, width = moments.shape
        latents = normalize(moments[: channels // 2]).reshape(channels // 2, -1, height, width)
        frames = latents.shape[1]  # An image is a clip of one frame.
        if name == "latents_image":
            is_given = np.zeros((_MASK_CHANNELS, frames, height, width), np.float32)
            is_given[:, 0] = 1
            latents = np.concatenate([as_bfloat16(is_given), latents])
        tensors[f"{name}_{frames}x{height}x{width}_bfloat16"] = latents
    return tensors


def _config_of(rows: Rows, dataset: _Dataset, members: list[int], folder: str) -> dict[str, Any]:
    """Return the keys with which the trainer batches only the samples that have one shape."""
    cropping = cropping_of(rows.store)
    config: dict[str, Any] = {
        f"{dataset.medium}_directory": folder,
        "cache_directory": folder,
        "batch_size": 1,
        "num_repeats": dataset.repeats,
        "resolution": cropping.sides,
        "enable_bucket": cropping.buckets != "one",
        "bucket_no_upscale": not cropping.enlarge,
    }
    if dataset.medium == "video" or not _has_trainers_buckets(rows.store):
        # Without upscaling, every size within the resolution's area is a bucket of its own.
        sizes = [(box.width, box.height) for box in map(rows.crop_box, members)]
        config["resolution"] = max([cropping.sides, *sizes], key=lambda size: size[0] * size[1])
        config["enable_bucket"] = config["bucket_no_upscale"] = True
    if dataset.medium == "video":
        config["target_frames"] = sorted({rows.store.clip(row).frames for row in members})
    return config


def _as_toml_table(config: Mapping[str, Any]) -> str:
    """Write one of the config's datasets. JSON and TOML spell these kinds of value alike."""
    lines = (f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in config.items())
    return "\n[[datasets]]\n" + "".join(lines)


MUSUBI = Format(
    write_musubi,
    tuple(model.encoder.preset for model in (_QWEN, _EDIT, _EDIT_PLUS, _WAN)),
    media=("images", "video"),
    holds=("buckets", "captions", "repeats"),
    unmet_needs=_unmet_needs,
)
