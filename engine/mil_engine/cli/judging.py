"""The options and the printed figures that `mil-train` and `mil-validate` share."""

import csv
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from mil_engine.cli import options as shared
from mil_engine.cli.console import say


class Share(shared.Positive):
    name = "share"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if (number := super().convert(value, param, ctx)) >= 1:
            self.fail(f"{value} is not below 1; write 95% as 0.95", param, ctx)
        return number


def _names(context: click.Context, option: click.Parameter, value: str | None) -> list[str] | None:
    return next(csv.reader([" ".join(value.split())], skipinitialspace=True)) if value and value.strip() else None


def _all(*options: shared.Decorator) -> shared.Decorator:
    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


sheet_options = shared.group(
    "sheets",
    shared.late("mil_engine.cohort.sheet:Sheets"),
    (
        ["--labels"],
        {
            "type": shared.PATH,
            "required": True,
            "multiple": True,
            "help": "CSV or xlsx: slide_id, label, and perhaps case_id, split, site and fold. Give it again to pool.",
        },
    ),
    (
        ["--slide-table"],
        {"type": shared.PATH, "help": "Slides and their patients, when --labels has a row per patient."},
    ),
    (["--splits"], {"type": shared.PATH, "help": "A file with train, val and test columns of slide ids."}),
    *(
        ([f"--{name}-column"], {"metavar": "NAME", "help": f"The {name} column, if it cannot be told{more}."})
        for names, more in ((("slide", "label"), ""), (("case", "split", "site", "fold"), "; '' for none"))
        for name in names
    ),
    (["--time-column"], {"metavar": "NAME", "help": "For survival: the time to the event or to the last follow-up."}),
    (["--event-column"], {"metavar": "NAME", "help": "For survival: 1 where the event happened, and 0 where not yet."}),
    (["--horizon"], {"type": shared.Positive(), "help": "Make survival two classes: an event by this time, or none."}),
    (["--value-column"], {"metavar": "NAME", "help": "A number to predict, in place of a label."}),
    (["--sheet", "tab"], {"metavar": "NAME", "help": "The workbook's tab, if several could be the table."}),
    (["--label-as"], {"multiple": True, "metavar": "OLD=NEW", "help": "Read a label as another; OLD= for no label."}),
)
threshold_options = _all(
    click.option(
        "--target-sensitivity", type=Share(), help="Set the rule-out threshold to find this share of positives."
    ),
    click.option(
        "--target-specificity", type=Share(), help="Set a rule-in threshold that this share of negatives miss."
    ),
    click.option("--rule-out", type=Share(), help="A slide is negative below this probability. Default: 0.5."),
    click.option(
        "--rule-in", type=Share(), help="A positive slide needs review below this probability. Default: none."
    ),
)
reporting_options = _all(
    click.option("--prevalence", type=Share(), help="Share of positives, for predictive values. Default: the sheet's."),
    click.option("--class-order", metavar="A,B,C", callback=_names, help="Grades in order, for weighted kappa."),
)


def say_metrics(metrics: dict[str, Any], out: Path) -> None:
    from mil_engine.validation.outcomes import NAMES
    from mil_engine.validation.report import cautions, summary

    if metrics["slides"]:
        names = ("auc", "accuracy", "f1", "sensitivity", "specificity", "kappa", "patch_auc", *NAMES)
        figures = ", ".join(f"{name} {metrics[name]:.3f}" for name in names if metrics.get(name) is not None)
        means = ", as means over the classes" * (len(metrics["classes"]) > 2)
        say(f"On {metrics['evaluated_on']} ({metrics['slides']} slides){means}: {figures}")
    for line in (*summary(metrics), *cautions(metrics)):
        say(line)
    say(f"Report: {out / 'report.html'}")
