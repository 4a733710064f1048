"""These keys are shared by all sections that can name the user's own function."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    BeforeValidator,
    JsonValue,
    ValidationInfo,
    model_validator,
)

from latent_assets.recipe.fields import (
    FactoryName,
    LocalPath,
    as_list,
    recipe_folder,
)
from latent_assets.recipe.sections.base import Section


class FactorySettings(Section):
    """These keys name a function that builds the user's own model. See docs/own-models.md."""

    factory: FactoryName | None = None
    args: dict[str, JsonValue] | None = None
    """The function is called with these keyword arguments."""
    folder: LocalPath | None = None
    """The module and relative paths are looked for here. The default is the recipe's folder."""
    files: Annotated[tuple[LocalPath, ...], BeforeValidator(as_list)] = ()
    """The content of these files and folders is part of the fingerprint."""

    later_keys: ClassVar[tuple[str, ...]] = ("factory", "args", "files", "folder")
    only_for_factories: ClassVar[tuple[str, ...]] = later_keys
    not_for_factories: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _complete_a_factory(cls, data: Any, info: ValidationInfo) -> Any:
        """Use the factory's name as `model`, and default `folder` to the recipe's folder."""
        if not (isinstance(data, dict) and isinstance(factory := data.get("factory"), str)):
            return data
        if data.get("model") not in (None, factory):
            raise ValueError("has both `model` and `factory`. Keep one.")
        return data | {"model": factory, "folder": data.get("folder") or str(recipe_folder(info))}

    @model_validator(mode="after")
    def _check_factory_keys(self) -> Self:
        given = self.model_dump(exclude_defaults=True).keys()
        if self.factory and (misplaced := given & self.not_for_factories):
            raise ValueError(f"has {min(misplaced)}, which is not for a `factory`. Use `args`.")
        if not self.factory and (misplaced := given & self.only_for_factories):
            raise ValueError(f"has {min(misplaced)}, which is only for a `factory`.")
        return self
