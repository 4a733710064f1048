"""From locations to keys, labels and bytes."""

from latent_assets.aliases import keep_released_names
from latent_assets.sources.arrivals import still_arriving
from latent_assets.sources.caption_rules import CaptionRules
from latent_assets.sources.classes import Classes
from latent_assets.sources.contract import NO_LABEL, Sample, ShardSource, limits_in_use
from latent_assets.sources.kinds import KINDS, archive_kind
from latent_assets.sources.label_map import LabelMap
from latent_assets.sources.listing import Listing, list_source
from latent_assets.sources.names import AUDIO, IMAGES, NPY_FILES, NPZ_FILES
from latent_assets.sources.origin import SourceContext, SourceOptions
from latent_assets.sources.remote_paths import SourcePath
from latent_assets.sources.source_file import stamp_as_read
from latent_assets.sources.stamps import Stamp, without_inodes

__all__ = [
    "AUDIO",
    "IMAGES",
    "KINDS",
    "NO_LABEL",
    "NPY_FILES",
    "NPZ_FILES",
    "CaptionRules",
    "Classes",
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
