"""The base of stored records."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """Base of everything stored as JSON: immutable, finite, with no unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)
