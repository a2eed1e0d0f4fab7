"""Cross-validation: the whole of `fit`, once for each fold."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from sklearn.model_selection import GroupKFold, StratifiedGroupKFold

from mil_engine.backends.base import Progress, no_progress
from mil_engine.cohort.folds import deal, hold_out, patients_per_class
from mil_engine.cohort.slides import Slide
from mil_engine.core.arrays import Mask
from mil_engine.core.cluster import spread
from mil_engine.core.errors import CohortError
from mil_engine.core.machine import AskedDevice
from mil_engine.inputs.source import Source
from mil_engine.model.task import Task
from mil_engine.validation.predictions import Prediction
from mil_train.cohort.patients import as_patients
from mil_train.cohort.splits import require_patients
from mil_train.cohort.store import BagStore
from mil_train.config import Config
from mil_train.evaluation.annotations import Annotations
from mil_train.evaluation.predict import predict
from mil_train.training.device import CPU, training_device
from mil_train.training.fit import Fitted, fit_each, plan


@dataclass(frozen=True)
class Fold:
    name: str
    rest: list[Slide]
    held: list[Slide]


def _own_folds(slides: Sequence[Slide], count: int | None) -> list[Fold]:
    """A patient with no fold always trains."""
    firsts: dict[str, Slide] = {}
    for slide in (slide for slide in slides if slide.fold):
        if (first := firsts.setdefault(slide.patient, slide)).fold != slide.fold:
            raise CohortError(
                f"{first.slide_id} and {slide.slide_id} are of one patient, and in the folds {first.fold} and "
                f"{slide.fold}; put them in one"
            )
    names = sorted({slide.fold for slide in firsts.values()}, key=lambda name: (len(name), name))
    if count and count != len(names):
        raise CohortError(f"the sheet has {len(names)} folds of its own; leave out --folds, or give --fold-column ''")
    patients = ({patient for patient, first in firsts.items() if first.fold == name} for name in names)
    return [Fold(name, *hold_out(slides, those)) for name, those in zip(names, patients, strict=True)]


def _site_folds(slides: Sequence[Slide], task: Task, count: int, seed: int) -> list[Fold]:
    """A patient of several sites is judged with one of them. No slide of a held-out site trains, labelled or not."""
    patients = list({slide.patient: slide for slide in slides if slide.label is not None}.values())
    sites, labels = [slide.site for slide in patients], [slide.label for slide in patients]
    if len(set(sites)) < count:
        raise CohortError(
            f"folds hold out whole sites, and there are {len(set(sites))}; give --folds {len(set(sites))}, or "
            "--site-column '' for folds of patients"
        )
    with warnings.catch_warnings(action="ignore"):  # of small classes, which `plan` judges
        can_stratify = max(patients_per_class(patients, task)) >= count
        splitter = StratifiedGroupKFold(count, shuffle=True, random_state=seed) if can_stratify else GroupKFold(count)
        parts = [rows for _, rows in splitter.split(labels, labels, sites)]
    if not all(map(len, parts)):
        parts = [rows for _, rows in GroupKFold(count).split(labels, labels, sites)]
    folds = []
    for number, rows in enumerate(parts, 1):
        (rest, held), away = hold_out(slides, {patients[row].patient for row in rows}), {sites[row] for row in rows}
        folds.append(Fold(str(number), [slide for slide in rest if slide.site not in away], held))
    return folds


def make_folds(slides: Sequence[Slide], task: Task, config: Config) -> tuple[str, list[Fold]]:
    """What the folds go by, and the folds, if any. `slides` holds no test row. Refuses folds that cannot train."""
    if any(slide.fold for slide in slides):
        by, folds = "sheet", _own_folds(slides, config.folds)
    elif not config.folds:
        by, folds = "", []
    elif len({slide.site for slide in slides if slide.label is not None}) > 1:
        by, folds = "site", _site_folds(slides, task, config.folds, config.seed)
    else:
        require_patients(slides, task, max(config.folds, 3), f"--folds {config.folds}")
        parts = enumerate(deal(slides, config.folds, "folds", config.seed), 1)
        by, folds = "patient", [Fold(str(number), *hold_out(slides, patients)) for number, patients in parts]
    for fold in folds:
        try:
            plan(fold.rest, task, config)
        except CohortError as error:
            where = {
                "sheet": f"without the sheet's fold {fold.name} (--fold-column '' ignores its folds)",
                "site": "in a fold that holds out whole sites (--site-column '' ignores them)",
                "patient": f"in a fold of --folds {config.folds}, which trains on fewer patients",
            }
            raise CohortError(f"{where[by]}: {error}") from error
    return by, [fold for fold in folds if fold.held]


@dataclass(frozen=True)
class Folds:
    folds: Sequence[Fold]
    task: Task
    config: Config
    annotations: Annotations | None = None
    states: Path | None = None
    outlines: Mapping[Source, Mask] = field(default_factory=dict)
    device: AskedDevice = None

    def predict(self, index: int, fitted: Fitted, store: BagStore) -> list[Prediction]:
        """The fold's slides, by the model that was trained without their patients."""
        fold, device = self.folds[index], training_device(self.device)
        found = predict(fitted.checkpoint, store, fold.held, self.annotations, device)
        return [replace(each, fold=fold.name) for each in found]

    def fit(
        self, store: BagStore, cohorts: Sequence[Sequence[Slide]], progress: Progress = no_progress
    ) -> list[Fitted]:
        device = training_device(self.device)
        if self.config.bag == "patient":
            marks, cohorts = (
                {source: each.marks for source, each in store.moments.items()},
                [*map(as_patients, cohorts)],
            )
            bags = [*{slide.source: slide for slides in cohorts for slide in slides}.values()]
            store = BagStore(bags, self.config.training.cache_gb)
            for slide in (slide for slide in bags if slide.parts):
                seen = frozenset[str]().union(*map(marks.__getitem__, slide.parts))
                store.moments[slide.source] = replace(store.moments[slide.source], marks=seen)
        return fit_each(
            store, cohorts, self.task, self.config, self.states, progress, outlines=self.outlines, device=device
        )

    def run(
        self, store: BagStore, training: Sequence[Slide], ray_address: str | None, progress: Progress
    ) -> tuple[Fitted, list[Prediction]]:
        """The model of all `training` slides, and the out-of-fold predictions."""
        indices = range(len(self.folds))
        if indices and ray_address:
            by_fold = dict(spread(ray_address, self._worker, indices, gpus=training_device(self.device) != CPU))
            (fitted,) = self.fit(store, [training], progress)
        else:
            *of_folds, fitted = self.fit(store, [*(fold.rest for fold in self.folds), training], progress)
            by_fold = {index: self.predict(index, each, store) for index, each in enumerate(of_folds)}
        return fitted, [prediction for index in indices for prediction in by_fold[index]]

    def _worker(self) -> Callable[[int], list[Prediction]]:
        """For a cluster's worker, which has a store of its own, and the GPU that the cluster gives it."""
        slides = list({slide: None for fold in self.folds for slide in (*fold.rest, *fold.held)})
        store, own = (
            BagStore(slides, self.config.training.cache_gb),
            replace(self, device="cpu" if self.device == "cpu" else None),
        )
        return lambda index: own.predict(index, own.fit(store, [own.folds[index].rest])[0], store)
