"""`metrics.json`, `predictions.csv` and `report.html`, for a run, an evaluation and a validation alike."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mil_engine.core.storage import write_text
from mil_engine.model.card import Card, Described, Evaluation, card_rows
from mil_engine.outputs.text import render
from mil_engine.validation.figures import NAMES
from mil_engine.validation.metrics import Metrics, Reporting
from mil_engine.validation.plots import Plot, plain_text, slide_plots
from mil_engine.validation.predictions import Prediction, predictions_csv

MOST_ERRORS_LISTED = 100
SLIDES = {
    "test": "test slides",
    "out-of-fold": "slides, each scored by a model that had not seen its patient",
    "validation": "validation slides, which also served calibration and so flatter",
    "all labelled rows": "labelled slides",
    "cross-validated": "local slides, each judged by a calibration that had not seen its patient",
}


def _detection(metrics: Metrics) -> list[tuple[Metrics, str]]:
    """Given a negative class: the share of the other slides that get a positive label, and of its own that do not."""
    negative = metrics["by_class"][metrics["negative_class"]]
    return [(negative, "specificity"), (negative, "sensitivity")]


def evaluation_of(metrics: Metrics) -> list[Evaluation]:
    """For a model card. Empty if no slide was held out."""
    if not metrics["slides"]:
        return []
    shown = [name for name in ("auc", "sensitivity", "specificity", "kappa") if name in metrics["intervals"]]
    figures = {NAMES[name]: (metrics[name], *metrics["intervals"][name]) for name in shown}
    if len(metrics["classes"]) > 2:
        figures = {name + " (mean over classes)" * (name != NAMES["kappa"]): each for name, each in figures.items()}
    if len(metrics["classes"]) > 2 and metrics["negative_class"]:
        for title, (of, name) in zip(("Positives found", "Negatives cleared"), _detection(metrics), strict=True):
            figures |= {title: (of[name], *of["intervals"][name])} if of[name] is not None else {}
    on = SLIDES[metrics["evaluated_on"]]
    return [Evaluation(on=on, slides=metrics["slides"], patients=metrics["patients"], figures=figures)]


def summary(metrics: Metrics) -> list[str]:
    """The figures in plain sentences."""
    if not metrics["slides"]:
        return ["Not evaluated, since no slide was held out; give --folds, or test rows."]

    def figure(figures: Metrics, name: str) -> str:
        return "{:.0%} (95% interval {:.0%} to {:.0%})".format(figures[name], *figures["intervals"][name])

    lines = [f"Judged on {metrics['slides']} {SLIDES[metrics['evaluated_on']]} ({metrics['patients']} patients)."]
    negative, *others = metrics["classes"]
    if metrics["negative_class"]:
        kinds = ("found", others[0] if len(others) == 1 else "positive"), ("cleared", negative)
        for (verb, kind), (of, name) in zip(kinds, _detection(metrics), strict=True):
            lines += [f"It {verb} {figure(of, name)} of the {kind} slides."] if of[name] is not None else []
    if len(others) > 1 or not metrics["negative_class"]:
        lines.append(f"Its label was right for {figure(metrics, 'accuracy')} of them.")
    if metrics["rule_in_threshold"] and (own := metrics["operating_points"][0])["specificity"] is not None:
        lines.append(
            "A slide between the two thresholds has a positive label and goes to a person; "
            f"{figure(own, 'specificity')} of the {metrics['negative_class']} slides were not ruled in."
        )
    flagged = f"It flagged {metrics['flagged']} slides for review"
    caught = f", among them {metrics['errors_flagged']} of its {metrics['errors']} wrong labels"
    lines.append(flagged + (caught if metrics["errors"] else ", and no label was wrong") + ".")
    return lines


def cautions(metrics: Metrics) -> list[str]:
    """What a reader must know before trusting the figures."""
    lines = []
    if metrics["auc"] is not None and metrics["intervals"]["auc"][1] < 0.5:
        lines.append("The model is worse than chance on these slides; check that the labels are not swapped.")
    elif metrics["auc"] is not None and metrics["intervals"]["auc"][0] <= 0.5:
        lines.append("These slides do not show that the model is better than chance: the AUC's interval reaches 0.5.")
    if metrics.get("knows_training_slides") is False:
        lines.append("This model keeps no record of its training slides. If any is among these, the figures flatter.")
    if count := metrics.get("not_calibrated"):
        whose = "a fold's model, which has fewer slides," if metrics["evaluated_on"] == "out-of-fold" else "the model"
        lines.append(f"{count} slides are flagged because {whose} is not calibrated, so the flags say little here.")
    if failed := metrics.get("not_scored"):
        lines.append(f"Not scored, and so in no figure: {len(failed)} of the slides. Each would go to a person.")
    if count := metrics.get("training_slides_left_out"):
        lines.append(f"Left out, since the model has learned from them or their patients: {count} of the slides.")
    if absent := [name for name, each in metrics.get("by_class", {}).items() if not each["slides"]]:
        lines.append(f"No slide is of the class {', '.join(absent)}, so these figures say nothing of it.")
    if (alone := metrics.get("site_alone")) and alone["predicts_label"]:
        is_held_out = metrics["evaluated_on"] == "out-of-fold" and metrics["folds_by"] == "site"
        lines.append(
            f"Site alone predicts the label (AUC {alone['auc']:.2f}), so a model can pass by knowing a site's stain or "
            + ("scanner. These folds hold out whole sites." if is_held_out else "scanner. Trust only unseen sites.")
        )
    return lines


@dataclass(frozen=True)
class Report:
    title: str
    model: Described
    card: Card | None
    predictions: Sequence[Prediction]
    metrics: Metrics
    reporting: Reporting
    notes: Sequence[str] = ()
    plots: Sequence[Plot] = ()
    """Beside those that every report has."""

    def page(self) -> str:
        task, plots = self.model.task, list(self.plots)
        if self.predictions:
            with plain_text():
                plots[:0] = slide_plots(self.predictions, task, self.model.calibration, self.reporting.order(task))
        wrong = [each for each in self.predictions if each.label != each.slide.label]
        wrong.sort(key=lambda each: (each.needs_review, -each.probabilities[each.label]))
        return render(
            "mil_engine",
            "validation.html",
            report=self,
            metrics=self.metrics,
            names=NAMES,
            summary=summary(self.metrics),
            cautions=cautions(self.metrics),
            card=card_rows(self.model, self.card),
            wrong=wrong[:MOST_ERRORS_LISTED],
            plots=plots,
        )

    def write(self, out: Path) -> None:
        page = self.page()
        write_text(out / "metrics.json", json.dumps(self.metrics, indent=1, allow_nan=False))
        write_text(out / "predictions.csv", predictions_csv(self.predictions, self.model.task))
        write_text(out / "report.html", page)
