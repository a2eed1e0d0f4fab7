"""What turns the heads' outputs into an answer. A checkpoint and its bundle hold the same."""

from typing import Any, Self

from pydantic import model_validator

from mil_engine.core.records import Record
from mil_engine.model.checked import Checked
from mil_engine.model.peaks import Peaks
from mil_engine.model.summary import FeatureSummary
from mil_engine.model.task import Calibration, Task


class Rules(Record):
    task: Task
    calibration: Calibration
    summary: FeatureSummary
    checked: Checked | None = None
    """None for a model of format 1."""
    peaks: Peaks | None = None
    """None where a lesion counts by its share alone."""

    @model_validator(mode="after")
    def _for_one_task(self) -> Self:
        if len(self.calibration.bias) != len(self.task.classes):
            raise ValueError("the calibration is for another number of classes")
        if bool(self.task.outcome) != bool(self.calibration.readout):
            raise ValueError("an outcome and its readout go together")
        if self.checked and len(self.checked.backgrounds) != len(self.task.scored):
            raise ValueError("the checked ranges are for another number of classes")
        return self

    def rules(self) -> dict[str, Any]:
        """To make another record with the same."""
        return {name: getattr(self, name) for name in Rules.model_fields}
