"""What a shard needs to know of the source that it is part of."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from latent_assets.recipe import MemberSettings
from latent_assets.sources.classes import Classes
from latent_assets.sources.label_map import LabelMap
from latent_assets.sources.names import Content
from latent_assets.sources.remote_paths import Place


@dataclass(frozen=True)
class Rules:
    """Which files are samples, and how their labels are read."""

    content: Content
    members: MemberSettings = field(default_factory=MemberSettings)
    label_map: LabelMap | None = None


@dataclass(frozen=True)
class Origin:
    root: Place
    rules: Rules
    classes: Classes
    partners: Mapping[str, str] = field(default_factory=dict)
    """In a REPA dataset, each image's file of moments."""
