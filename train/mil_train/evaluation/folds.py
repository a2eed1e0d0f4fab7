"""Cross-validation: the whole of `fit`, once for each fold of patients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from mil_engine.backends.base import Progress, no_progress
from mil_engine.cohort.slides import Slide
from mil_engine.core.errors import CohortError
from mil_engine.model.task import Task
from mil_train.cohort.splits import deal, hold_out, require_patients
from mil_train.cohort.store import BagStore
from mil_train.config import Config
from mil_train.evaluation.annotations import Annotations
from mil_train.evaluation.predict import Prediction, predict
from mil_train.training.fit import fit, plan


@dataclass(frozen=True)
class Folds:
    """`slides` holds no test row."""

    slides: Sequence[Slide]
    task: Task
    config: Config
    annotations: Annotations | None = None
    states: Path | None = None

    def __post_init__(self) -> None:
        require_patients(self.slides, self.task, max(self.count, 3), f"--folds {self.count}")
        for fold in range(self.count):
            try:
                plan(self._split(fold)[0], self.task, self.config)
            except CohortError as error:
                raise CohortError(
                    f"in a fold of --folds {self.count}, which trains on fewer patients: {error}"
                ) from error

    @property
    def count(self) -> int:
        assert self.config.folds
        return self.config.folds

    def _split(self, fold: int) -> tuple[list[Slide], list[Slide]]:
        return hold_out(self.slides, deal(self.slides, self.count, "folds", self.config.seed)[fold])

    def run(self, fold: int, store: BagStore, progress: Progress = no_progress) -> list[Prediction]:
        """Train without the fold's patients, and predict their slides."""
        rest, held = self._split(fold)
        fitted = fit(store, rest, self.task, self.config, self.states, progress)
        return predict(fitted.checkpoint, store, held, self.annotations)

    def worker(self) -> Callable[[int], list[Prediction]]:
        """`run`, with a store of its own, for a cluster's worker."""
        store = BagStore(self.slides, self.config.training.cache_gb)
        return lambda fold: self.run(fold, store)
