"""Every record is a frozen model, which is stored as the attributes of a group."""

from operator import not_
from typing import Generic, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field

# Such a field is not written while it is empty, so the digests of released records stay the same.
OMITTED_IF_EMPTY = Field(exclude_if=not_)


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


RecordT = TypeVar("RecordT", bound=Record)


class Versioned(NamedTuple, Generic[RecordT]):
    """This pair has a record and its number in the series that it belongs to."""

    version: int
    record: RecordT
