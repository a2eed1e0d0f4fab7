"""`mil-infer`"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from mil_engine.cli import options as shared
from mil_engine.cli.console import Command, printable, progress_bar, say

if TYPE_CHECKING:
    from mil_engine import Result, Runtime, SlideOptions
    from mil_engine.cohort.grouping import Grouping


def _show_devices(runtime: Runtime) -> None:
    from mil_engine.backends.choose import survey

    for found in survey(runtime):
        state = "usable" if found.usable else "unusable"
        say(f"{found.backend:12} {state:9} {found.detail} {' '.join(found.precisions)}")


@click.command(cls=Command)
@click.argument("inputs", metavar="SLIDE_OR_DIR_OR_FEATURES...", nargs=-1, type=shared.PATH)
@shared.models_option
@shared.out_option
@click.option("--json", "as_json", is_flag=True, help="Print each result.json as one line.")
@shared.ome_option
@shared.dicom_option
@shared.case_options
@click.option("--redo", is_flag=True, help="Score again slides whose result is current.")
@shared.slide_options
@shared.runtime_options
@click.option("--devices", is_flag=True, help="Show which backends are usable, and how to get the rest.")
@click.option("--watch", is_flag=True, help="Keep scoring the slides that arrive in the folders.")
@shared.settle_option
@shared.shard_option
@shared.ray_option
@click.version_option(package_name="slidemil")
def main(
    inputs: tuple[Path, ...],
    models: tuple[Path, ...],
    out: Path,
    as_json: bool,
    ome_tiff: bool,
    dicom: bool,
    grouping: Grouping,
    redo: bool,
    options: SlideOptions,
    runtime: Runtime,
    devices: bool,
    watch: bool,
    settle: float,
    shard: tuple[int, int],
    ray_address: str | None,
) -> None:
    """Score slides: a label and a heatmap for each. Exits with 1 if any was not scored. Research use only."""
    if devices:
        _show_devices(runtime)
        return
    if not inputs:
        raise click.UsageError("name a slide, a folder or a feature file")
    if watch and (ray_address or shard[1] > 1 or not all(map(Path.is_dir, inputs))):
        raise click.UsageError("--watch takes existing folders, and neither --ray nor --shard")

    from mil_engine.batch import score_batch
    from mil_engine.inputs.discover import take_shard
    from mil_engine.inputs.features.discover import find_inputs
    from mil_engine.outputs.folder import Output
    from mil_engine.scorer import Scorer, group_cases

    def show(result: Result) -> None:
        model = result.model if len(models) > 1 else ""
        line = f"{model}: {result.summary()}" if model else result.summary()
        if as_json:
            print(result.as_line(), flush=True)
        if result.status != "ok":
            click.echo(printable(line), err=True)
        elif not as_json:
            say(f"{line} -> {out / model / result.slide_id}")

    output = Output(out, ome_tiff, redo, dicom, is_watched=watch)
    group_cases(models, output, grouping, inputs)
    if watch:
        from mil_engine.service.watch import watch_until_stopped

        with Scorer(models, runtime, options) as scorer:
            watch_until_stopped(scorer, inputs, output, settle, show)
        return

    sources, failures = take_shard(find_inputs(inputs), *shard), set()
    with progress_bar(f"Patches ({len(sources)} slides)" if len(sources) > 1 else "Patches") as progress:
        for result in score_batch(sources, models, runtime, options, output, ray_address, progress):
            show(result)
            if result.status != "ok":
                failures.add(result.slide_id)
    if len(sources) > 1:
        table = out / ("*" if len(models) > 1 else "") / "results.csv"
        click.echo(f"Scored {len(sources) - len(failures)} of {len(sources)} slides; see {table}", err=True)
    sys.exit(1 if failures else 0)
