"""The section `schedule` says when the Dagster daemon brings the store up to date."""

from typing import Any

from pydantic import (
    model_validator,
)

from latent_assets.recipe.fields import (
    TimeZone,
)
from latent_assets.recipe.sections.base import Section


class ScheduleSettings(Section):
    cron: str
    timezone: TimeZone = "UTC"

    @model_validator(mode="before")
    @classmethod
    def _accept_a_bare_cron(cls, data: Any) -> Any:
        return {"cron": data} if isinstance(data, str) else data
