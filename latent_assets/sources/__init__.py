"""This package is the first step of the pipeline: it turns a recipe's `source` into samples.

`list_source` finds the files, and the pipeline divides them into shards. `KINDS` then opens each
shard as a `ShardSource`, which gives every sample's key, bytes, label and caption.
"""

from latent_assets.aliases import keep_released_names
from latent_assets.sources.arrivals import still_arriving
from latent_assets.sources.captions.parsing import CaptionRules
from latent_assets.sources.context import SourceContext, SourceOptions
from latent_assets.sources.contract import NO_LABEL, Sample, ShardSource, limits_in_use
from latent_assets.sources.file_types import AUDIO, IMAGES, NPY_FILES, NPZ_FILES, FileTypes
from latent_assets.sources.kinds import KINDS, archive_kind
from latent_assets.sources.labels import Classes, LabelMap
from latent_assets.sources.listing import Listing, list_source
from latent_assets.sources.loose import stamp_as_read
from latent_assets.sources.paths import MAX_FOLDER_DEPTH, SourcePath
from latent_assets.sources.stamps import Stamp, without_inodes

__all__ = [
    "AUDIO",
    "IMAGES",
    "KINDS",
    "MAX_FOLDER_DEPTH",
    "NO_LABEL",
    "NPY_FILES",
    "NPZ_FILES",
    "CaptionRules",
    "Classes",
    "FileTypes",
    "LabelMap",
    "Listing",
    "Sample",
    "ShardSource",
    "SourceContext",
    "SourceOptions",
    "SourcePath",
    "Stamp",
    "archive_kind",
    "limits_in_use",
    "list_source",
    "stamp_as_read",
    "still_arriving",
    "without_inodes",
]
keep_released_names(__name__)
