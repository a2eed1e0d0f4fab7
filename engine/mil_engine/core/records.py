"""The base of stored records."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ConfigDict

from mil_engine.core.errors import UsageError
from mil_engine.core.storage import require_version


class Record(BaseModel):
    """Base of everything stored as JSON: immutable, finite, with no unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


Stored = TypeVar("Stored", bound=Record)


def read_record(kind: type[Stored], path: Path) -> Stored:
    """One with a `format_version`, whose default is the newest."""
    if path.is_symlink():
        raise ValueError("it is a link")
    content = json.loads(path.read_bytes())
    require_version(content["format_version"], kind.model_fields["format_version"].default, path, UsageError)
    return kind.model_validate(content)
