"""This module holds what a listing has found of one control, or of the mask."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from latent_assets.conventions import partner_name
from latent_assets.sources.paths import SourcePath


@dataclass(frozen=True)
class PartnerFiles:
    """Each loose sample has either a partner's file, or a problem for which it is rejected.

    Attributes:
        root: The folder at which the partners' paths start.
        by_key: The path of each sample's partner, by the sample's key.
        problems: The reason why a sample has no partner, by its key.
        origin: The words by which the source's description says where the partners are.
        further: Some files or columns that are numbered as if they were further controls.
        spare: The paths of further partners, such as those of samples that `exclude` leaves out.
    """

    root: SourcePath
    by_key: Mapping[str, str]
    problems: Mapping[str, str]
    origin: str
    further: Sequence[str] = ()
    spare: Sequence[str] = ()


def partner_title(input_name: str) -> str:
    """Return the words by which a message calls a partner, such as "the control depth"."""
    return f"the {partner_name(input_name)}"
