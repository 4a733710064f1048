"""Cache VAE moments and encoder features in a Zarr store, and read them for training.

The names in `__all__` are the public library, which docs/library.md describes.

Example:
    >>> import latent_assets as la
    >>> la.run(preset="repa-256", source="imagenet/train", store="train.zarr")
    >>> loader = la.LatentLoader(la.LatentDataset("train.zarr"), batch_size=64)
"""

import importlib as _importlib
import typing as _typing

# A new public name goes into these imports, which type checkers read, and into the two lists below.
if _typing.TYPE_CHECKING:
    from latent_assets.api import (
        ExportReport,
        GcReport,
        PlanReport,
        PreviewReport,
        Progress,
        RunReport,
        StatusReport,
        VerifyReport,
        export,
        gc,
        import_cache,
        plan,
        preview,
        run,
        status,
        verify,
    )
    from latent_assets.codec import Codec
    from latent_assets.errors import (
        DamagedStoreError,
        ExportError,
        FactoryError,
        LatentAssetsError,
        ModelError,
        RecipeError,
        RemoteError,
        RunError,
        SourceError,
        StoreError,
    )
    from latent_assets.recipe import Recipe
    from latent_assets.store import Store, open_store
    from latent_assets.training import LatentDataset, LatentLoader, ResumableSampler

__all__ = [
    "Codec",
    "DamagedStoreError",
    "ExportError",
    "ExportReport",
    "FactoryError",
    "GcReport",
    "LatentAssetsError",
    "LatentDataset",
    "LatentLoader",
    "ModelError",
    "PlanReport",
    "PreviewReport",
    "Progress",
    "Recipe",
    "RecipeError",
    "RemoteError",
    "ResumableSampler",
    "RunError",
    "RunReport",
    "SourceError",
    "StatusReport",
    "Store",
    "StoreError",
    "VerifyReport",
    "export",
    "gc",
    "import_cache",
    "open_store",
    "plan",
    "preview",
    "run",
    "status",
    "verify",
]

# This table gives the module of each name. The others come from `errors` or from `api`.
_MODULES = {
    "Codec": "codec",
    "LatentDataset": "training",
    "LatentLoader": "training",
    "Recipe": "recipe",
    "ResumableSampler": "training",
    "Store": "store",
    "open_store": "store",
}


def __getattr__(name: str) -> _typing.Any:
    """Import a public name on its first use, since torch alone takes seconds to import."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = _MODULES.get(name, "errors" if name.endswith("Error") else "api")
    return getattr(_importlib.import_module(f"{__name__}.{module}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
