"""This module holds what a shard must know of its source: the options, labels and captions."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from latent_assets.recipe import ColumnSettings, LabelSettings, MemberSettings, PartnerSettings
from latent_assets.sources.captions.pairing import CaptionSources
from latent_assets.sources.captions.parsing import CaptionRules
from latent_assets.sources.description import Description
from latent_assets.sources.file_types import IMAGES, VIDEOS_AND_IMAGES, FileTypes
from latent_assets.sources.labels.classes import Classes
from latent_assets.sources.labels.label_map import LabelMap
from latent_assets.sources.partners.files import PartnerFiles
from latent_assets.sources.paths import SourcePath, join_key
from latent_assets.sources.selection import KeyFilter
from latent_assets.sources.tables.columns import TableColumn

if TYPE_CHECKING:
    from latent_assets.sources.indexed.dataset import IndexedDataset


@dataclass(frozen=True)
class SourceOptions:
    """These settings of the recipe decide how the source is read.

    `content` says which files are samples. `strict` turns warnings about the layout into errors,
    and `accept` names those that are not given. `labels` is None if the samples are to have none.
    """

    content: FileTypes
    members: MemberSettings = field(default_factory=MemberSettings)
    label_map: LabelMap | None = None
    columns: ColumnSettings = field(default_factory=ColumnSettings)
    captions: CaptionRules = field(default_factory=CaptionRules)
    strict: bool = False
    labels: LabelSettings | None = field(default_factory=LabelSettings)
    key_filter: KeyFilter = field(default_factory=KeyFilter)
    accept: tuple[str, ...] = ()
    partners: Mapping[str, PartnerSettings] = field(default_factory=dict)
    """The samples need the files of these controls and of this mask, by their inputs' names."""
    repeats: bool = False

    @property
    def takes_videos(self) -> bool:
        return self.content == VIDEOS_AND_IMAGES

    def is_video(self, key: str) -> bool:
        """Tell whether a sample is opened as a file, and not read whole."""
        return self.takes_videos and not IMAGES.includes(key)

    @property
    def label_column(self) -> str | None:
        return (self.labels.column or self.columns.label) if self.labels else None

    @property
    def finds_labels(self) -> bool:
        """Tell whether labels come from their usual places, as the recipe names no other."""
        return self.labels is not None and not self.labels.names_a_place

    @property
    def takes_classes_literally(self) -> bool:
        """Tell whether the recipe says how the classes' names become labels."""
        return bool(self.label_map) or (self.labels is not None and self.labels.numbers is not None)

    @property
    def named_tables(self) -> list[str]:
        tables = [self.labels.table if self.labels else None, self.captions.settings.table]
        return list(filter(None, tables))

    def as_stamped(self) -> list[object]:
        """Return the options in the form that is hashed into an archive's stamp.

        The order and the keys are part of the format. If they changed, a run on a released store
        would read every archive again.
        """
        members, columns = self.members, self.columns
        stamped: list[object] = [
            [self.content.plural, self.content.suffixes],
            {"sample": members.sample, "label": members.label, "caption": members.caption},
            self.label_map and self.label_map.digest,
            {key: getattr(columns, key) for key in ("image", "caption", "label", "key")},
            self.captions.as_stamped(),
        ]
        labels = (
            self.labels.model_dump(exclude_none=True, exclude={"table"}) if self.labels else None
        )
        later = [labels, self.key_filter.exclude, self.key_filter.split, members.archives]
        if later != [{}, (), None, None]:
            stamped.append(later)
        if self.partners:
            stamped.append({name: each.column for name, each in self.partners.items()})
        if self.repeats:
            stamped.append("repeats")
        return stamped


@dataclass(frozen=True)
class SourceContext:
    """A shard is opened with this context, so that a worker need not list the source again.

    Attributes:
        root: The folder at which the keys start.
        rules: The options with which the source was listed.
        classes: The labels of the loose files.
        partners: The file of moments for each image of a REPA dataset, by the image's key.
        captions: The files and tables that caption the loose files.
        bases: The roots of the source's parts, as prefixes of keys: `""` or `"part/train/"`.
        label_files: The JSON file beside each loose file, by its key, if that holds the label.
        label_table: The labels in the recipe's `labels.table`.
        caption_table: The captions in the recipe's `captions.table`, if archives need them.
        description: What the listing has made of the source.
        dataset: The dataset, if the source is a factory.
        partner_files: The loose files' controls and mask, by the names of their inputs.
        numbered_bases: The bases whose own names give their samples' repeats, as `10_dog` does.
    """

    root: SourcePath
    rules: SourceOptions
    classes: Classes
    partners: Mapping[str, str] = field(default_factory=dict)
    captions: CaptionSources = field(default_factory=CaptionSources)
    bases: Collection[str] = ("",)
    label_files: Mapping[str, str] = field(default_factory=dict)
    label_table: TableColumn | None = None
    caption_table: TableColumn | None = None
    description: Description = field(default_factory=Description)
    dataset: "IndexedDataset | None" = None
    partner_files: Mapping[str, PartnerFiles] = field(default_factory=dict)
    numbered_bases: Collection[str] = ()

    def base_of(self, key: str) -> str:
        """Return the root of the part that the key belongs to."""
        end = 0
        while key[:end] not in self.bases:
            if not (end := key.find("/", end) + 1):
                break
        return key[:end]

    def may_be_empty(self, archive: str) -> bool:
        """Tell whether an archive may hold only other splits, or a table that the recipe names."""
        tables = filter(None, [self.label_table, self.caption_table])
        inside = f"{join_key(self.root, archive)}/"
        is_named = any(f"{table.name}/".startswith(inside) for table in tables)
        return is_named or bool(self.rules.key_filter.split)

    def folders_of(self, key: str) -> list[str]:
        """Return the key's folders below the root of its part, with an archive as a folder."""
        return key[len(self.base_of(key)) :].split("/")[:-1]
