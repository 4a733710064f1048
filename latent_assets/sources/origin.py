"""What a shard needs to know of the source that it is part of."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from latent_assets.recipe import ColumnSettings, MemberSettings
from latent_assets.sources.caption_rules import CaptionRules
from latent_assets.sources.captioning import Captions
from latent_assets.sources.classes import Classes
from latent_assets.sources.label_map import LabelMap
from latent_assets.sources.names import FileTypes
from latent_assets.sources.remote_paths import SourcePath


@dataclass(frozen=True)
class SourceOptions:
    """Which files are samples, and how their labels and captions are read."""

    content: FileTypes
    members: MemberSettings = field(default_factory=MemberSettings)
    label_map: LabelMap | None = None
    columns: ColumnSettings = field(default_factory=ColumnSettings)
    captions: CaptionRules = field(default_factory=CaptionRules)
    strict: bool = False
    """If this is set, a doubt about the layout is an error."""

    def as_stamped(self) -> list[object]:
        """Return the options as an archive's stamp digests them.

        The order and the keys are part of the format. If they changed, a run on a released store
        would read every archive again.
        """
        members, columns = self.members, self.columns
        return [
            [self.content.plural, self.content.suffixes],
            {"sample": members.sample, "label": members.label, "caption": members.caption},
            self.label_map and self.label_map.digest,
            {key: getattr(columns, key) for key in ("image", "caption", "label", "key")},
            self.captions.as_stamped(),
        ]


@dataclass(frozen=True)
class SourceContext:
    root: SourcePath
    rules: SourceOptions
    classes: Classes
    partners: Mapping[str, str] = field(default_factory=dict)
    """In a REPA dataset, each image's file of moments."""
    captions: Captions = field(default_factory=Captions)
