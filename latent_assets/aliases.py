"""This module keeps deprecated aliases for the names that subpackages exported in past releases.

Each use of such a name gives a `DeprecationWarning` that says what has replaced it. Nothing else in
the package uses them. If the replacement takes different arguments, the alias is an adapter.
"""

import inspect
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import cache, wraps
from operator import attrgetter
from pkgutil import resolve_name
from typing import Any, NamedTuple

# For each package, this table maps a released name to its successor, written as `module:name`.
_SUCCESSORS = {
    "media": {
        "BucketLoader": "media:ImageLoader",
        "CROPS": "media.images.crops:CROP_METHODS",
        "Frame": "media:CropBox",
    },
    "models": {"Encoded": "models:EncodedBatch"},
    "pipeline": {
        "Backlog": "pipeline:prepare_pending_work",
        "Job": "pipeline:PreparedRecipe",
        "MANIFEST": "media:MANIFEST",
        "cached_image_size": "media:cached_image_size",
        "open_job": "pipeline:prepare_run",
        "planned_job": "pipeline:prepare_planned_run",
        "preview_job": "pipeline:prepare_dry_run",
    },
    "pipeline.fleet": {
        "LocalSeat": "pipeline.fleet:LocalSlot",
        "local_seats": "pipeline.fleet:local_slots",
        "ray_seats": "pipeline.fleet:ray_slots",
    },
    "previews": {"Examiner": "previews:PreviewBuilder"},
    "remote": {"Address": "remote:PathOrUrl", "address_of": "remote:as_path_or_url"},
    "sources": {
        "Origin": "sources:SourceContext",
        "Place": "sources:SourcePath",
        "Rules": "sources:SourceOptions",
    },
    "store": {"Collection": "store:GcReport"},
}
# For each class, this table maps a released attribute to today's, or to a function of the instance.
_ATTRIBUTES: dict[str, dict[str, str | Callable[[Any], object]]] = {
    "media:ImageLoader": {
        "decode": "settings.decode",
        "buckets": lambda loader: _buckets_of(loader.settings),
    },
    "models:TextEncoder": {
        "shape": lambda self: _TextShape(self.width, self.layers, self.positions, self.pooled_width)
    },
    "pipeline:PendingWork": {"job": "prepared"},
    "pipeline:PreparedRecipe": {"decoders": "decoder_versions", "outputs": "producers"},
    "pipeline.columns.contract:ColumnProducer": {"storage": "column.dtype"},
    "pipeline.columns.samples:ImportedProducer": {
        "model": lambda _: None,
        "mirrored": lambda self: self.column.name == "moments_flip",
    },
    "pipeline.columns.samples:ModelProducer": {"mirrored": "view.is_mirrored"},
    "pipeline.columns.text:TextProducer": {"mirrored": lambda _: False},
    "pipeline.reports:ColumnReport": {"output": "producer"},
}
# A function that has one of these arguments also takes it under its released name.
RENAMED_ARGUMENTS = {
    "job": "prepared",
    "output": "producer",
    "outputs": "producers",
    "seats": "slots",
}


def keep_released_names(package_name: str) -> None:
    """Install a package's deprecated aliases. The package's `__init__` calls this function last."""
    package, short_name = sys.modules[package_name], package_name.removeprefix("latent_assets.")
    successors = _SUCCESSORS.get(short_name, {})
    if short_name == "pipeline":
        _adapt_prepared_recipe(package.PreparedRecipe)
    for name in package.__all__:
        _accept_released_arguments(package, name)
    for place, attributes in _ATTRIBUTES.items():
        if place.startswith((f"{short_name}:", f"{short_name}.")):
            for old, new in attributes.items():
                setattr(resolve_name(f"latent_assets.{place}"), old, _released_attribute(old, new))

    def find_released_name(name: str) -> object:
        if name not in successors:
            raise AttributeError(f"module {package_name!r} has no attribute {name!r}")
        successor = f"latent_assets.{successors[name]}"
        _warn(f"{package_name}.{name}", successor.replace(":", "."))
        return _ADAPTERS[name]() if name in _ADAPTERS else resolve_name(successor)

    vars(package).update(__getattr__=find_released_name, __all__=[*package.__all__, *successors])


def _accept_released_arguments(owner: object, name: str) -> None:
    """Let a function, or each method of a class, take its arguments under the released names."""
    member = vars(owner).get(name)
    is_exported_class = inspect.ismodule(owner) and inspect.isclass(member)
    if is_exported_class and member.__module__.startswith("latent_assets"):
        for method in list(vars(member)):
            _accept_released_arguments(member, method)
    if not inspect.isfunction(member):
        return
    parameters = member.__code__.co_varnames[: member.__code__.co_argcount]
    renamed = {old: new for old, new in RENAMED_ARGUMENTS.items() if new in parameters}

    if not renamed:
        return

    @wraps(member)
    def call(*arguments: Any, **keywords: Any) -> Any:
        for old in renamed.keys() & keywords.keys():
            _warn(f"The argument {old} of {member.__qualname__}", renamed[old])
            keywords[renamed[old]] = keywords.pop(old)
        return member(*arguments, **keywords)

    if inspect.ismodule(owner):
        call.__module__ = owner.__name__  # pickle must find this very function by its name.
    setattr(owner, name, call)


def _released_attribute(old: str, new: str | Callable[[Any], object]) -> property:
    def read(instance: object) -> object:
        _warn(
            f"The attribute {old}",
            "the column's or the recipe's settings" if callable(new) else new,
        )
        return new(instance) if callable(new) else attrgetter(new)(instance)

    return property(read)


def _warn(old: str, new: str) -> None:
    warnings.warn(f"{old} is deprecated. Use {new}.", DeprecationWarning, stacklevel=3)


class _TextShape(NamedTuple):
    width: int
    layers: int
    positions: int | None
    pooled_width: int | None


def _buckets_of(image: Any) -> object:
    from latent_assets.media import Buckets

    return Buckets(image.size, image.step, image.max_aspect, image.enlarge)


def _adapt_prepared_recipe(cls: Any) -> None:
    """Restore the class's old `Job` interface. `fresh_stamps` was only a cache, so it is empty."""
    from latent_assets.pipeline import shard_state

    initialise = cls.__init__

    def __init__(
        self: Any,
        recipe: Any,
        ledger: Any,
        producers: Any,
        origin: Any,
        loader: Any,
        shards: Any,
        fresh_stamps: Any = None,
        **others: Any,
    ) -> None:
        initialise(self, recipe, ledger, producers, origin, loader, shards, **others)

    def fresh_stamps(self: Any) -> dict[str, Any]:
        _warn("The attribute fresh_stamps", "the argument stamps of publish")
        return {}

    def current_table(self: Any, shard: str, stamp: Any) -> object:
        _warn("The method current_table", "ShardState.find")
        return shard_state.current_table(self, shard, stamp)

    cls.__init__ = __init__
    cls.fresh_stamps, cls.current_table = property(fresh_stamps), current_table


@cache
def _backlog() -> type:
    from latent_assets.pipeline import PendingWork, prepare_pending_work

    class Backlog(PendingWork):
        __module__, __qualname__ = "latent_assets.pipeline", "Backlog"  # pickle looks there.

        def __init__(self, recipe: Any) -> None:
            super().__init__(**vars(prepare_pending_work(recipe)))

    return Backlog


@cache
def _bucket_loader() -> type:
    from latent_assets.media import Buckets, ImageLoader
    from latent_assets.recipe import ImageSettings

    class BucketLoader(ImageLoader):
        __module__, __qualname__ = "latent_assets.media", "BucketLoader"  # pickle looks there.

        def __init__(self, decode: Any, buckets: Buckets) -> None:
            size, step, max_aspect, enlarge = buckets
            super().__init__(
                ImageSettings(
                    size=size,
                    crop="bucket",
                    decode=decode,
                    step=step,
                    max_aspect=max_aspect,
                    enlarge=enlarge,
                )
            )

    return BucketLoader


@cache
def _square_crops() -> dict[str, Callable[..., Any]]:
    from latent_assets.media.images.crops import adm_crop, bilinear_crop, torchvision_crop

    return {"adm": adm_crop, "bilinear": bilinear_crop, "bicubic": torchvision_crop}


class _Encoded(NamedTuple):
    values: Any
    stats: Any
    precision: str
    seconds: float = 0.0

    @staticmethod
    def joined(parts: Sequence["_Encoded"]) -> "_Encoded":
        from latent_assets.models import EncodedBatch, Usage

        batches = [EncodedBatch(v, s, Usage(frozenset(p.split(", "))), t) for v, s, p, t in parts]
        whole = EncodedBatch.joined(batches)
        return _Encoded(whole.values, whole.stats, whole.precision, whole.seconds)


_ADAPTERS: dict[str, Callable[[], object]] = {
    "Backlog": _backlog,
    "BucketLoader": _bucket_loader,
    "CROPS": _square_crops,
    "Encoded": lambda: _Encoded,
}
