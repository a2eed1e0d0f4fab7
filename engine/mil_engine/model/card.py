"""The model card: what a model learned from, how it did, and where it holds. It has counts, and no ids."""

from collections.abc import Iterator
from typing import Protocol

from mil_engine.core.records import Record
from mil_engine.model.checked import Checked
from mil_engine.model.recipe import Recipe
from mil_engine.model.task import Calibration, Task

AT_RULE_OUT, AT_RULE_IN = " at the rule-out threshold", " at the rule-in threshold"


class Cohort(Record):
    slides: dict[str, int]
    """Of each class."""
    unlabelled: int
    patients: int
    sites: int

    def __str__(self) -> str:
        counts = [f"{count} {name}" for name, count in self.slides.items()]
        counts += [f"{self.unlabelled} unlabelled"] * bool(self.unlabelled)
        sites = f" at {self.sites} sites" * (self.sites > 1)
        return f"{', '.join(counts)} slides, of {self.patients} patients{sites}"


class Evaluation(Record):
    on: str
    slides: int
    patients: int
    figures: dict[str, tuple[float, float, float]]
    """Each with its 95% interval."""

    def __str__(self) -> str:
        figures = ", ".join("{} {:.3f} ({:.2f} to {:.2f})".format(name, *each) for name, each in self.figures.items())
        return f"{figures}; on {self.slides} {self.on} ({self.patients} patients)"


class Card(Record):
    method: str = ""
    licence: str = ""
    """The encoder's."""
    class_order: list[str] | None = None
    trained_on: Cohort | None = None
    evaluations: list[Evaluation] = []
    adapted_on: Cohort | None = None
    evaluations_adapted: list[Evaluation] = []


class Described(Protocol):
    """A bundle's manifest, or a checkpoint's description."""

    @property
    def task(self) -> Task: ...
    @property
    def calibration(self) -> Calibration: ...
    @property
    def checked(self) -> Checked | None: ...
    @property
    def recipe(self) -> Recipe | None: ...


def thresholds(task: Task, calibration: Calibration) -> str:
    if task.outcome and calibration.readout:
        cut = f"{calibration.readout.offset:.4g}" if task.outcome.kind == "score" else "the median patient's"
        return f"{task.classes[1]} where the value is above {cut}"
    if calibration.threshold is None:
        return "The likeliest class is the label"
    text = f"{task.classes[0]} while the probability of any other class is below {calibration.threshold:.3f}"
    targets = {"sensitivity": calibration.target_sensitivity, "specificity": calibration.target_specificity}
    places = dict.fromkeys(targets, "")
    if calibration.rule_in:
        text += f" (rule-out); a positive label that needs review from there to {calibration.rule_in:.3f} (rule-in)"
        places = {"sensitivity": AT_RULE_OUT, "specificity": AT_RULE_IN}
    aims = " and ".join(f"a {name} of {target:g}{places[name]}" for name, target in targets.items() if target)
    return text + f"; set for {aims}" * bool(aims)


def sizes(checked: Checked) -> str:
    if not checked.patches:
        return "Any: the answer allows for the slide's size"
    return "{:,} to {:,} patches; far smaller or larger slides need review".format(*checked.patches)


def _rows(model: Described, card: Card) -> Iterator[tuple[str, object]]:
    task, calibration, checked, recipe = model.task, model.calibration, model.checked, model.recipe
    if task.outcome and calibration.readout:
        error = calibration.readout.error
        what = f"A score, with a usual error of {error:.3g}" if error else "A risk, as the log of a hazard ratio"
        yield "Predicts", f"{what}, from the column {task.outcome.name}"
    yield "Classes", ", ".join(card.class_order or task.classes)
    yield "Method", card.method
    yield "Trained on", card.trained_on or "Not recorded"
    yield "Adapted on", card.adapted_on
    yield from (("Figures once adapted", each) for each in card.evaluations_adapted)
    in_training = "Figures in training" + ", at the thresholds before adapting" * bool(card.adapted_on)
    yield from ((in_training, each) for each in card.evaluations)
    yield "Thresholds", thresholds(task, calibration)
    calibrated = f"Calibrated on {calibration.slides} held-out slides"
    yield "Probabilities", calibrated if calibration.slides else "Not calibrated, so every result needs review"
    yield "Sizes checked", sizes(checked) if checked else "None"
    shifts = [*(["depth of stain"] if checked.stains else []), *checked.shifts] if checked else []
    yield "Shifts allowed for", ", ".join(shifts) or "None: another stain or scanner can change the answers"
    yield "Encoder", f"{recipe.encoder}, at {recipe.patch_um:g} µm and {recipe.patch_px} px" if recipe else "Unknown"
    yield "Encoder's licence", card.licence or "Not recorded; see its own terms"
    yield "Use", "Research only. Not a medical device"


def card_rows(model: Described, card: Card | None) -> list[tuple[str, str]]:
    """Headings and their text. A model of format 1 has no `card`."""
    return [(title, str(text)) for title, text in _rows(model, card or Card()) if text]
