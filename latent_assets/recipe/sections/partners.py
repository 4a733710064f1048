"""The sections `controls` and `mask` give each sample further pictures, which are its partners."""

from typing import Any, Literal, Self

from pydantic import model_validator

from latent_assets.recipe.fields import ColumnName, PathOrUrl
from latent_assets.recipe.sections.base import Section


class PartnerSettings(Section):
    """These keys say where each sample's partner is."""

    folder: PathOrUrl | None = None
    """The partner has the sample's path below this folder, with any image's extension."""
    suffix: str = ""
    """The partner's name has this text after the sample's stem, as `cat_0.png` has `_0`."""
    column: str | None = None
    """This column of a table has the partner's path, or that of a Parquet file has its bytes."""

    @property
    def has_files(self) -> bool:
        return bool(self.folder or self.column)

    @model_validator(mode="after")
    def _check_places(self) -> Self:
        if self.folder and self.column:
            raise ValueError("has both `folder` and `column`. Keep one.")
        if self.suffix and not self.folder:
            raise ValueError("has a `suffix`, which is only for the files in a `folder`.")
        return self


class ControlSettings(PartnerSettings):
    """A control or reference image goes through the recipe's VAE, as its target does."""

    name: ColumnName = "control"
    fit: Literal["aligned", "target", "own"] = "aligned"
    """An `aligned` image must have its target's size, and gets the target's crop and mirror.

    With `target`, an image of any size is cut to the shape of the target's crop, and is mirrored
    with it. With `own`, the image gets a crop of its own, and is never mirrored.
    """
    image: dict[str, Any] | None = None
    """With `fit: own`, these keys override those of the recipe's `image`."""

    @model_validator(mode="before")
    @classmethod
    def _accept_a_bare_folder(cls, data: Any) -> Any:
        return {"folder": data} if isinstance(data, str) else data

    @model_validator(mode="after")
    def _check_control(self) -> Self:
        if not self.has_files:
            raise ValueError("needs a `folder` or a `column` that has the images.")
        if self.image and self.fit != "own":
            raise ValueError("has `image`, which is for `fit: own` only.")
        return self


class MaskSettings(PartnerSettings):
    """A loss mask is the red channel of a partner, or else the sample's own alpha channel."""

    alpha: bool = False

    @model_validator(mode="before")
    @classmethod
    def _accept_a_bare_word(cls, data: Any) -> Any:
        if isinstance(data, bool):
            raise ValueError("should be `alpha` or a folder. For no mask, leave the key out.")
        if isinstance(data, str):
            return {"alpha": True} if data == "alpha" else {"folder": data}
        return data

    @model_validator(mode="after")
    def _check_mask(self) -> Self:
        if self.alpha == self.has_files:
            raise ValueError("should be `alpha`, or else have either a `folder` or a `column`.")
        return self
