"""The format `kohya` is the cache of sd-scripts, for SDXL and FLUX.1.

That trainer lists the images in folders such as `10_dog`, and keeps each cache beside its image.
So the export is a `--train_data_dir` of its own, with a link to each image. The captions are
written anew, because a tagger that is pointed at the folder would write through a link.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from latent_assets.conventions import Conventions
from latent_assets.errors import abridge, get_logger
from latent_assets.formats.contract import Format, Rows, UnmetNeed
from latent_assets.formats.destinations import Destination
from latent_assets.formats.needs import cropping_of, needs_vae, vae_conventions
from latent_assets.formats.npz_files import write_npz
from latent_assets.formats.source_files import encoded_files
from latent_assets.formats.text_needs import TrainersEncoder, needs_text, stored_names
from latent_assets.formats.threads import in_threads
from latent_assets.media.contract import CropBox
from latent_assets.store import Store
from latent_assets.store.normalization import Affine

logger = get_logger(__name__)

_Arrays = dict[str, Any]

_DOWNSAMPLING = 8
_USUAL_STEP = 64
_USUAL_MIN_SIDE = 256
_REPEATS_IN_NAME = re.compile(r"([0-9]+)(_[^/]*)?")
_MAX_FOLDER_CHARACTERS = 60
# Without the style, a CLIP reads captions as diffusers does, which serves the trainer as well.
_FREE_FOR_CLIP = "text_mask", "style"


class _Model(NamedTuple):
    """The caches of the trainer's models differ in these ways."""

    preset: str
    channels: int
    step: int
    """The trainer's LoRA script refuses a step of the buckets that is no multiple of this."""
    scaling: Affine | None
    """The trainer has these constants in its code, whatever the VAE's config says."""
    latents_ending: str
    names_have_sides: bool
    """The names of the arrays end in the latents' height and width, as in `latents_96x168`."""
    text_ending: str
    encoders: tuple[TrainersEncoder, ...]
    text_arrays: Callable[[Rows, int, list[str]], _Arrays]


def write_kohya(rows: Rows, out: Destination) -> list[str]:
    model = _model_of(rows.store)
    text_names = stored_names(rows.store, model.encoders) if rows.store.text_names else []
    names = _image_names(rows)
    # The trainer takes each line for one caption.
    captions = ["\n".join(" ".join(text.splitlines()) for text in own) for own in rows.captions]

    def write_caches(row: int) -> None:
        stem, box = posixpath.splitext(names[row])[0], rows.crop_box(row)
        size = f"{box.original_width:04d}x{box.original_height:04d}"
        with out.open(f"{stem}_{size}{model.latents_ending}") as file:
            write_npz(file, _latent_arrays(rows, row, model))
        if text_names:
            with out.open(stem + model.text_ending) as file:
                write_npz(file, model.text_arrays(rows, row, text_names))
        # The trainer fails on a file without a line, and would make up a caption without a file.
        out.write_bytes(f"{stem}.txt", f"{captions[row]}\n".encode(errors="replace"))

    # The trainer would take a size from the name of another image's cache if one stem begins with
    # the other, or from a header without its EXIF rotation. `--cache_info` reads this list instead.
    listed: dict[str, dict[str, Any]] = defaultdict(dict)
    with (
        closing(encoded_files(rows.store, rows.options.source)) as images,
        in_threads(write_caches, range(len(names))) as caches,
    ):
        for row, image, _ in zip(rows.each(), images, caches, strict=True):
            name, box = names[row], rows.crop_box(row)
            if image.path and out.link:
                out.link(name, image.path)
            else:
                out.write_bytes(name, image.read())
            listed[posixpath.dirname(name)][out.path_of(name)] = {
                "caption": captions[row],
                "resolution": (box.original_width, box.original_height),
            }
    for folder, images_listed in listed.items():
        out.write_json(f"{folder}/metadata_cache.json", images_listed)
    return [
        *("--train_data_dir", str(out.path), "--cache_info", "--caption_extension", ".txt"),
        *_image_flags(rows.store, model),
        *_text_flags(rows, model, text_names),
    ]


def _unmet_needs(store: Store) -> Iterator[UnmetNeed]:
    model, vae, image = _model_of(store), vae_conventions(store), cropping_of(store)
    fits = (vae.get("latent_channels"), vae.get("downsampling")) == (model.channels, _DOWNSAMPLING)
    wanted = f"an image VAE with {model.channels} channels that downsamples by {_DOWNSAMPLING}"
    yield from needs_vae(store, fits and not vae.get("single_frame"), wanted, model.preset)
    if image.crop != "kohya":
        size = max(image.size, 2 * _USUAL_STEP)
        buckets = {"size": size, "crop": "kohya", "step": _USUAL_STEP, "buckets": "list"}
        buckets["min_side"] = min(_USUAL_MIN_SIDE, size // 2)
        buckets["max_side"] = 2 * max(size, *image.sides)
        yield UnmetNeed(
            f"The trainer has buckets of its own, but the store has `crop: {image.crop}`.",
            {"image": buckets},
        )
    if store.text_names:  # Without embeddings, the trainer runs its text encoders itself.
        yield from needs_text(store, model.encoders)


def _model_of(store: Store) -> _Model:
    """Tell SDXL from FLUX.1 by the recipe's preset, or else by the VAE's channels."""
    for model in (_SDXL, _FLUX):
        if store.snapshot.recipe.get("preset") == model.preset:
            return model
    return _FLUX if vae_conventions(store).get("latent_channels") == _FLUX.channels else _SDXL


def _image_names(rows: Rows) -> list[str]:
    """Return each image's path. The trainer reads only the direct subfolders that have a number."""
    names, unstated = [], set()
    follows_folders = rows.store.snapshot.recipe.get("repeats") is None
    for key, repeats in zip(rows.keys, rows.store.repeats.tolist(), strict=True):
        folder, _, file = key.rpartition("/")
        numbered = _REPEATS_IN_NAME.fullmatch(folder)
        in_name = int(numbered[1]) if numbered else 0
        if follows_folders and in_name > repeats:
            unstated.add(folder)
        elif in_name != repeats:
            words = folder.replace("/", "_")[-_MAX_FOLDER_CHARACTERS:] or "images"
            folder = f"{repeats}_{words}"
        names.append(f"{folder}/{file}")
    if unstated:
        logger.warning(
            "The trainer repeats the images in %s as often as each name says. If the numbers mean "
            "something else, put `repeats: false` in the recipe, and run and export it again. "
            "Only with `repeats: true` does an image without a caption get its folder's words.",
            abridge(sorted(unstated)),
        )
    rows.refuse_collisions(enumerate(f"{posixpath.splitext(name)[0]}.txt" for name in names))
    return names


def _latent_arrays(rows: Rows, row: int, model: _Model) -> _Arrays:
    def latents(column: str) -> NDArray[np.float32]:
        values: NDArray[np.float32] = rows.quick_samples([row], column)[0]
        return model.scaling.apply(values) if model.scaling else values

    box, columns = rows.crop_box(row), rows.store.columns
    arrays: _Arrays = {
        "latents": latents("moments"),
        "original_size": np.array([box.original_width, box.original_height], np.int64),
        "crop_ltrb": _fitted_edges(box),
    }
    if "moments_flip" in columns:
        arrays["latents_flipped"] = latents("moments_flip")
    if "mask" in columns:
        arrays["alpha_mask"] = np.divide(rows.read(row, "mask"), 255, dtype=np.float32)
    if model.names_have_sides:
        _, height, width = arrays["latents"].shape
        return {f"{name}_{height}x{width}": values for name, values in arrays.items()}
    return arrays


def _fitted_edges(box: CropBox) -> NDArray[np.float64]:
    """Return the left, top, right and bottom of the whole image, if it were fitted in its bucket.

    The trainer conditions SDXL on these numbers, and not on the real crop.
    """
    aspect, bucket = box.original_width / box.original_height, np.array([box.width, box.height])
    if box.width / box.height > aspect:
        fitted = np.array([box.height * aspect, box.height])
    else:
        fitted = np.array([box.width, box.width / aspect])
    corner = (bucket - fitted) // 2
    return np.concatenate([corner, corner + fitted])


def _sdxl_text(rows: Rows, row: int, names: list[str]) -> _Arrays:
    first, second = names
    return {
        "hidden_state1": rows.read_text(row, f"text/{first}"),
        "hidden_state2": rows.read_text(row, f"text/{second}"),
        "pool2": rows.read_text(row, f"text_pooled/{second}"),
    }


def _flux_text(rows: Rows, row: int, names: list[str]) -> _Arrays:
    clip, t5 = names
    states = rows.read_text(row, f"text/{t5}")
    return {
        "l_pooled": rows.read_text(row, f"text_pooled/{clip}"),
        "t5_out": states,
        "txt_ids": np.zeros((len(states), 3), np.float32),
        "t5_attn_mask": rows.read_text(row, f"text_mask/{t5}").astype(np.int64),
        "apply_t5_attn_mask": _masks_padding(rows.store.column(f"text/{t5}").conventions),
    }


def _masks_padding(t5: Conventions) -> bool:
    return bool(t5.get("mask_padding"))


def _image_flags(store: Store, model: _Model) -> list[str]:
    """Return the flags with which the trainer puts each image in the bucket that it has here."""
    image = store.moments_column.conventions
    width, height = cropping_of(store).sides
    flags = ["--resolution", f"{width},{height}"]
    if image["buckets"] != "one":
        flags += ["--enable_bucket", "--bucket_reso_steps", str(image["step"])]
        if image["enlarge"]:
            shortest, longest = image["min_side"], image["max_side"]
        else:
            flags.append("--bucket_no_upscale")
            shortest, longest = image["step"], max(width, height)  # These are checked, but unused.
        flags += ["--min_bucket_reso", str(shortest), "--max_bucket_reso", str(longest)]
        if image["step"] % model.step:
            logger.warning(
                "image.step is %d, but the trainer's LoRA script needs a multiple of %d.",
                *(image["step"], model.step),
            )
    flags += ["--cache_latents", "--cache_latents_to_disk"]
    if "moments_flip" in store.columns:
        flags.append("--flip_aug")
    if "mask" in store.columns:
        flags.append("--alpha_mask")
    return flags


def _text_flags(rows: Rows, model: _Model, names: list[str]) -> list[str]:
    has_several = "further captions" in rows.extras
    if not names:
        return ["--enable_wildcard"] if has_several else []
    if has_several:
        rows.dropped.append("the embeddings of each sample's further captions")
    flags = ["--cache_text_encoder_outputs", "--cache_text_encoder_outputs_to_disk"]
    if model is _FLUX:
        t5 = rows.store.column(f"text/{names[1]}").conventions
        flags += ["--t5xxl_max_token_length", str(t5["max_length"])]
        if _masks_padding(t5):
            flags.append("--apply_t5_attn_mask")
    return flags


_SDXL = _Model(
    preset="kohya-sdxl",
    channels=4,
    step=32,
    scaling=None,
    latents_ending="_sdxl.npz",
    names_have_sides=False,
    text_ending="_te_outputs.npz",
    encoders=(
        TrainersEncoder("kohya-sdxl", "clip-l", "clip", 768, (*_FREE_FOR_CLIP, "projection")),
        TrainersEncoder("kohya-sdxl", "clip-g", "clip", 1280, _FREE_FOR_CLIP),
    ),
    text_arrays=_sdxl_text,
)
_FLUX = _Model(
    preset="kohya-flux",
    channels=16,
    step=64,
    scaling=Affine(shift=0.1159, scale=0.3611),
    latents_ending="_flux.npz",
    names_have_sides=True,
    text_ending="_flux_te.npz",
    encoders=(
        # Neither the layer nor the padding changes CLIP's pooled output.
        TrainersEncoder("kohya-flux", "clip", "clip", 768, (*_FREE_FOR_CLIP, "layer", "padded")),
        TrainersEncoder("kohya-flux", "t5", "t5", 4096, ("max_length", "mask_padding")),
    ),
    text_arrays=_flux_text,
)

KOHYA = Format(
    write_kohya,
    (_SDXL.preset, _FLUX.preset),
    other_models=("sdxl-vae", "sdxl-vae-fp16-fix", "FLUX.1-schnell", "ae.safetensors"),
    holds=("buckets", "captions", "further captions", "repeats"),
    unmet_needs=_unmet_needs,
)
