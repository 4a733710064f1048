"""This module holds what a shard must know of its source: the options, labels and captions."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from latent_assets.recipe import ColumnSettings, MemberSettings
from latent_assets.sources.captions.pairing import CaptionSources
from latent_assets.sources.captions.parsing import CaptionRules
from latent_assets.sources.file_types import FileTypes
from latent_assets.sources.labels import Classes, LabelMap
from latent_assets.sources.paths import SourcePath


@dataclass(frozen=True)
class SourceOptions:
    """These settings of the recipe decide how the source is read.

    `content` says which files are samples. `strict` turns warnings about the layout into errors.
    """

    content: FileTypes
    members: MemberSettings = field(default_factory=MemberSettings)
    label_map: LabelMap | None = None
    columns: ColumnSettings = field(default_factory=ColumnSettings)
    captions: CaptionRules = field(default_factory=CaptionRules)
    strict: bool = False

    def as_stamped(self) -> list[object]:
        """Return the options in the form that is hashed into an archive's stamp.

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
    """A shard is opened with this context, so that a worker need not list the source again.

    Attributes:
        root: The folder at which the keys start.
        rules: The options with which the source was listed.
        classes: The labels of the loose files.
        partners: The file of moments for each image of a REPA dataset, by the image's key.
        captions: The files and tables that caption the loose files.
    """

    root: SourcePath
    rules: SourceOptions
    classes: Classes
    partners: Mapping[str, str] = field(default_factory=dict)
    captions: CaptionSources = field(default_factory=CaptionSources)
