"""Every section of a recipe derives from one of these classes."""

from typing import Any, ClassVar

from pydantic import (
    BaseModel,
    ConfigDict,
    SerializerFunctionWrapHandler,
    TypeAdapter,
    ValidationInfo,
    model_serializer,
    model_validator,
)

from latent_assets.errors import suggest


class Section(BaseModel):
    """A section is a frozen group of settings that refuses unknown keys."""

    model_config = ConfigDict(frozen=True)

    later_keys: ClassVar[tuple[str, ...]] = ()
    """These keys are omitted from dumps when None or (), so that older snapshots compare equal."""

    @model_serializer(mode="wrap")
    def _omit_later_keys(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        omitted = self._omitted_keys()
        return {key: value for key, value in serialize(self).items() if key not in omitted}

    def _omitted_keys(self) -> set[str]:
        return {key for key in self.later_keys if getattr(self, key) in (None, ())}

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if data is None:  # Every line below the heading is commented out.
            return {}
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(
                    f"has an unknown key {key!r}. {suggest(str(key), cls.model_fields)}"
                )
        return data


class SwitchedSection(Section):
    """A recipe may give true or false in the place of this section's keys."""

    @classmethod
    def or_switch(cls, value: Any, info: ValidationInfo) -> Any:
        """Validate by hand for one error message, as a pydantic union reports one per member."""
        if isinstance(value, dict):
            return cls.model_validate(value, context=info.context)
        try:
            return TypeAdapter(bool | None).validate_python(value)
        except ValueError:
            keys = ", ".join(cls.model_fields)
            raise ValueError(
                f"is {value!r:.100}, but should be true or false, or hold the keys {keys}."
            ) from None

    def refuse_several(self, *keys: str) -> None:
        given = [key for key in keys if getattr(self, key) is not None]
        if len(given) > 1:
            raise ValueError(f"has both `{given[0]}` and `{given[1]}`. Keep one.")
