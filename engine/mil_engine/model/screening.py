"""A bundle's screener: how it is used, and how it did at export."""

from pydantic import Field

from mil_engine.core.records import Record

SCREENER = "screener.onnx"


class Trial(Record):
    """The shortcut against encoding everything, on slides that the screener was not fitted on."""

    slides: int
    same_labels: int
    probability_error: float
    """The worst slide's."""
    encoded_share: float
    """The mean, leaving aside hot patches, which are always encoded."""


class Screening(Record):
    px: int = Field(gt=0, le=2048)
    """The side of the screener's pictures."""
    share: float = Field(gt=0, le=1)
    """Of a slide's patches, encoded by rank at first."""
    miss_rate: float = Field(ge=0, le=1)
    """How often a random patch below those proved hot."""
    score_error: float = Field(gt=0)
    """The standard deviation, within a slide, of the error in a patch score's log odds."""
    trial: Trial | None = None
