"""This package is the first step of the pipeline: it turns a recipe's `source` into samples.

`list_source` finds the files and describes their layout, and the pipeline divides them into shards.
`KINDS` then opens each shard as a `ShardSource`, which gives every sample's key, bytes, label and
caption.
"""

from latent_assets.aliases import keep_released_names
from latent_assets.sources.archives import skip_contents
from latent_assets.sources.arrivals import partners_still_arriving, still_arriving
from latent_assets.sources.captions.parsing import CaptionRules
from latent_assets.sources.context import SourceContext, SourceOptions
from latent_assets.sources.contract import (
    NO_LABEL,
    Findings,
    Sample,
    ShardSource,
    findings_of,
    limits_in_use,
)
from latent_assets.sources.description import Description
from latent_assets.sources.file_types import (
    AUDIO,
    IMAGES,
    NPY_FILES,
    NPZ_FILES,
    VIDEOS,
    VIDEOS_AND_IMAGES,
    FileTypes,
    is_clutter,
)
from latent_assets.sources.indexed.listing import list_dataset
from latent_assets.sources.kinds import KINDS, archive_kind
from latent_assets.sources.labels.classes import Classes
from latent_assets.sources.labels.label_map import LabelMap
from latent_assets.sources.labels.ranking import rank_classes
from latent_assets.sources.layout.rules import late_warnings
from latent_assets.sources.listing import Listing, list_source
from latent_assets.sources.paths import MAX_FOLDER_DEPTH, SourcePath
from latent_assets.sources.selection import KeyFilter
from latent_assets.sources.source_file import stamp_as_read
from latent_assets.sources.stamps import Stamp, without_inodes

__all__ = [
    "AUDIO",
    "IMAGES",
    "KINDS",
    "MAX_FOLDER_DEPTH",
    "NO_LABEL",
    "NPY_FILES",
    "NPZ_FILES",
    "VIDEOS",
    "VIDEOS_AND_IMAGES",
    "CaptionRules",
    "Classes",
    "Description",
    "FileTypes",
    "Findings",
    "KeyFilter",
    "LabelMap",
    "Listing",
    "Sample",
    "ShardSource",
    "SourceContext",
    "SourceOptions",
    "SourcePath",
    "Stamp",
    "archive_kind",
    "findings_of",
    "is_clutter",
    "late_warnings",
    "limits_in_use",
    "list_dataset",
    "list_source",
    "partners_still_arriving",
    "rank_classes",
    "skip_contents",
    "stamp_as_read",
    "still_arriving",
    "without_inodes",
]
keep_released_names(__name__)
