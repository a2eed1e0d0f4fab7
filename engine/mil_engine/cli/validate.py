"""`mil-validate`"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from mil_engine.cli import judging
from mil_engine.cli import options as shared
from mil_engine.cli.console import Command, progress_bar, say

if TYPE_CHECKING:
    from mil_engine import Runtime, SlideOptions
    from mil_engine.cohort.sheet import Sheets


@click.command(cls=Command)
@click.argument("inputs", metavar="SLIDE_OR_DIR_OR_FEATURES...", nargs=-1, required=True, type=shared.PATH)
@shared.model_option
@judging.sheet_options
@click.option("--out", type=shared.FOLDER, default="validation", show_default=True, help="Where the report goes.")
@click.option(
    "--results",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder that mil-infer wrote, whose current results are reused. Default: ./results, if it is there.",
)
@click.option("--adapt", type=shared.PATH, metavar="BUNDLE", help="Write a new bundle, fitted to these slides.")
@judging.threshold_options
@judging.reporting_options
@shared.slide_options
@shared.runtime_options
@click.version_option(package_name="slidemil")
def main(
    inputs: tuple[Path, ...],
    model: Path | None,
    sheets: Sheets,
    out: Path,
    results: Path | None,
    adapt: Path | None,
    prevalence: float | None,
    class_order: list[str] | None,
    options: SlideOptions,
    runtime: Runtime,
    **thresholds: float | None,
) -> None:
    """Judge a bundle on your own labelled slides. Exits with 1 if any was not scored. Research use only."""
    if any(thresholds.values()) and not adapt:
        raise click.UsageError("thresholds belong to a bundle; give --adapt with a name for the new one")

    from mil_engine.model.bundle import Bundle
    from mil_engine.model.card import thresholds as in_words
    from mil_engine.scorer import Scorer
    from mil_engine.validation.metrics import Reporting
    from mil_engine.validation.operating import OperatingPoint
    from mil_engine.validation.validate import Adapt, validate

    adapting, reporting = (
        Adapt(adapt, OperatingPoint(**thresholds)) if adapt else None,
        Reporting(prevalence, class_order),
    )
    with Scorer(model, runtime, options) as scorer, progress_bar("Patches") as progress:
        metrics = validate(scorer, inputs, sheets, out, adapting, reporting, results or Path("results"), progress)
    judging.say_metrics(metrics, out)
    if adapt:
        manifest = Bundle.open(adapt).manifest
        say(f"Thresholds: {in_words(manifest.task, manifest.calibration)}")
        say(f"Model: {adapt}")
    sys.exit(1 if metrics["not_scored"] else 0)
