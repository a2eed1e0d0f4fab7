"""`metrics.json`, `predictions.csv` and `report.html`, for a run, an evaluation and a validation alike."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mil_engine.core.storage import write_text
from mil_engine.model.card import AT_RULE_IN, AT_RULE_OUT, Card, Described, Evaluation, card_rows
from mil_engine.outputs.text import render
from mil_engine.validation import outcomes
from mil_engine.validation.figures import NAMES
from mil_engine.validation.metrics import Metrics, Reporting
from mil_engine.validation.plots import Plot, plain_text, slide_plots
from mil_engine.validation.predictions import Prediction, predictions_csv

MOST_ERRORS_LISTED = 100
PROMISING_AUC = 0.75  # from here on, an interval reaches 0.5 only for want of patients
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


def _has_two_thresholds(metrics: Metrics) -> bool:
    """A fold's model can have two where the model of all slides has one."""
    own = metrics["operating_points"][0] if metrics["negative_class"] else {}
    return bool(metrics["rule_in_threshold"] or own.get("left_to_a_person"))


def evaluation_of(metrics: Metrics) -> list[Evaluation]:
    """For a model card. Empty if no slide was held out."""
    if not metrics["slides"]:
        return []
    on = SLIDES[metrics["evaluated_on"]]
    if "target" in metrics:
        figures = {outcomes.NAMES[name]: (metrics[name], *span) for name, span in metrics["intervals"].items()}
        return [Evaluation(on=on, slides=metrics["slides"], patients=metrics["patients"], figures=figures)]
    shown = [name for name in ("auc", "sensitivity", "specificity", "kappa") if name in metrics["intervals"]]
    figures = {NAMES[name]: (metrics[name], *metrics["intervals"][name]) for name in shown}
    if len(metrics["classes"]) > 2:
        figures = {name + " (mean over classes)" * (name != NAMES["kappa"]): each for name, each in figures.items()}
    if len(metrics["classes"]) > 2 and metrics["negative_class"]:
        for title, (of, name) in zip(("Positives found", "Negatives cleared"), _detection(metrics), strict=True):
            figures |= {title: (of[name], *of["intervals"][name])} if of[name] is not None else {}
    if _has_two_thresholds(metrics):
        figures = {name + AT_RULE_OUT * (not name.startswith(NAMES["auc"])): each for name, each in figures.items()}
        if (own := metrics["operating_points"][0])["specificity"] is not None:
            figures[NAMES["specificity"] + AT_RULE_IN] = (own["specificity"], *own["intervals"]["specificity"])
    return [Evaluation(on=on, slides=metrics["slides"], patients=metrics["patients"], figures=figures)]


def _percent(figures: Metrics, name: str) -> str:
    return "{:.0%} (95% interval {:.0%} to {:.0%})".format(figures[name], *figures["intervals"][name])


def summary(metrics: Metrics) -> list[str]:
    """The figures in plain sentences."""
    if not metrics["slides"]:
        return ["Not evaluated, since no slide was held out; give --folds, or test rows."]

    lines = [f"Judged on {metrics['slides']} {SLIDES[metrics['evaluated_on']]} ({metrics['patients']} patients)."]
    if "target" in metrics:
        return [*lines, *outcomes.outcome_summary(metrics), f"It flagged {metrics['flagged']} slides for review."]
    negative, *others = metrics["classes"]
    if metrics["negative_class"]:
        kinds = ("found", others[0] if len(others) == 1 else "positive"), ("cleared", negative)
        for (verb, kind), (of, name) in zip(kinds, _detection(metrics), strict=True):
            lines += [f"It {verb} {_percent(of, name)} of the {kind} slides."] if of[name] is not None else []
    if len(others) > 1 or not metrics["negative_class"]:
        lines.append(f"Its label was right for {_percent(metrics, 'accuracy')} of them.")
    if _has_two_thresholds(metrics) and (own := metrics["operating_points"][0])["specificity"] is not None:
        lines.append(
            "A slide between the two thresholds has a positive label and goes to a person; "
            f"{_percent(own, 'specificity')} of the {metrics['negative_class']} slides were not ruled in."
        )
    flagged = f"It flagged {metrics['flagged']} slides for review"
    caught = f", among them {metrics['errors_flagged']} of its {metrics['errors']} wrong labels"
    lines.append(flagged + (caught if metrics["errors"] else ", and no label was wrong") + ".")
    if count := (patients := metrics["by_patient"])["without_label"]:
        lines.append(
            f"{count} of the {patients['patients']} patients would get no label and go to a person; "
            "the figures by patient count each of them as an error."
        )
    return lines


def _against_chance(metrics: Metrics) -> list[str]:
    if metrics["auc"] is None:
        return []
    low, high = metrics["intervals"]["auc"]
    if high < 0.5:
        return ["The model is worse than chance on these slides; check that the labels are not swapped."]
    if low > 0.5:
        return []
    if metrics["auc"] < PROMISING_AUC:
        return ["These slides do not show that the model is better than chance: the AUC's interval reaches 0.5."]
    counts = ", ".join(f"{each['patients']} with {name} slides" for name, each in metrics["by_class"].items())
    return [
        f"The AUC is {metrics['auc']:.3f}, but it rests on too few patients to be sure of ({counts}), so its interval "
        f"reaches down to {low:.2f}. Label more patients; more slides of the same ones do not narrow it."
    ]


def cautions(metrics: Metrics) -> list[str]:
    """What a reader must know before trusting the figures."""
    lines = outcomes.outcome_cautions(metrics) if "target" in metrics else _against_chance(metrics)
    if metrics.get("by_patient") and metrics.get("labels_are_of_patients") and metrics["slides"] > metrics["patients"]:
        auc = f", whose AUC is {metrics['by_patient']['auc']:.3f}" if metrics["by_patient"]["auc"] is not None else ""
        lines.append(
            f"The labels are the patients', so a clean slide counts as an error. Go by the figures by patient{auc}."
        )
    if metrics.get("knows_training_slides") is False:
        lines.append("This model keeps no record of its training slides. If any is among these, the figures flatter.")
    if count := metrics.get("not_calibrated"):
        whose = "a fold's model, which has fewer slides," if metrics["evaluated_on"] == "out-of-fold" else "the model"
        lines.append(f"{count} slides are flagged because {whose} is not calibrated, so the flags say little here.")
    elif metrics.get("flagged", 0) > metrics["slides"] / 2:
        remedy = "" if "target" in metrics else " At a new site, `--adapt` fits them to it."
        lines.append(f"Most slides are flagged, so the flags say little.{remedy}")
    if failed := metrics.get("not_scored"):
        lines.append(f"Not scored, and so in no figure: {len(failed)} of the slides. Each would go to a person.")
    if count := metrics.get("training_slides_left_out"):
        lines.append(f"Left out, since the model has learned from them or their patients: {count} of the slides.")
    if absent := [name for name, each in metrics.get("by_class", {}).items() if not each["slides"]]:
        lines.append(f"No slide is of the class {', '.join(absent)}, so these figures say nothing of it.")
    for name, elsewhere in metrics.get("worse_sites", {}).items():
        site = metrics["by_site"][name]
        lines.append(
            f"The model does clearly worse at the site {name or '(blank)'}: its label was right for "
            f"{_percent(site, 'accuracy')} of the {site['slides']} slides there, and for {elsewhere:.0%} elsewhere."
        )
    if len({(each["backend"], each["precision"], each["version"]) for each in metrics.get("scored_with", ())}) > 1:
        lines.append("The results differ in their backend, precision or version, so these figures are of a mixture.")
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
                if task.outcome:
                    plots.insert(0, outcomes.outcome_plot(self.predictions))
                else:
                    plots[:0] = slide_plots(self.predictions, task, self.model.calibration, self.reporting.order(task))
        groups = [(f"Site {name or '(blank)'}", each) for name, each in self.metrics.get("by_site", {}).items()]
        groups += [(f"Fold {each['fold']}", each) for each in self.metrics.get("folds", ())]
        wrong = [each for each in self.predictions if each.label != each.slide.label and not task.outcome]
        wrong.sort(key=lambda each: (each.needs_review, -each.probabilities[each.label]))
        return render(
            "mil_engine",
            "outcome.html" if "target" in self.metrics else "validation.html",
            report=self,
            metrics=self.metrics,
            names=outcomes.NAMES if task.outcome else NAMES,
            groups_of=groups,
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
