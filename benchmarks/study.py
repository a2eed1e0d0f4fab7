"""A study file: which methods `compare.py` runs, and how often."""

import tomllib
from typing import Any

from pydantic import BaseModel, Field

from mil_train.config import merged, resolve
from mil_train.extraction.encoders.choice import EncoderChoice


class Row(BaseModel, extra="allow"):
    """Every other key is a training setting, as in `--config`."""

    against: str | None = None
    """The row that this one is tested against."""
    control: bool = False
    """A logistic regression on mean features, in place of a network."""
    fractions: list[float] | None = None
    tune: list[dict[str, Any]] = []
    """Candidate settings, of which validation patients choose one."""


class Study(BaseModel, extra="forbid"):
    seeds: int = Field(default=3, ge=2)
    folds: int = 5
    folds_per_seed: int = 1
    """For a sheet without test rows. Each seed takes the next so many folds."""
    fractions: list[float] = [1.0]
    columns: list[str] = ["auc"]
    encoder: EncoderChoice = EncoderChoice()
    settings: dict[str, Any] = {}
    """For all rows."""
    rows: dict[str, Row]

    @classmethod
    def load(cls, path):
        """`extends` names a study beside this one, to which this one adds."""
        own = tomllib.loads(path.read_text("utf-8-sig"))
        base = cls.load(path.parent / own.pop("extends")).model_dump() if "extends" in own else {}
        return cls.model_validate(merged(base, own))

    def config(self, row, fraction, seed, candidate):
        return resolve(seed=seed, labelled_fraction=fraction, **merged(self.settings, row.model_extra, candidate))
