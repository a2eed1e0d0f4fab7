"""`mil-serve`"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from mil_engine.cli import options as shared
from mil_engine.cli.console import Command, say

if TYPE_CHECKING:
    from mil_engine import Runtime, SlideOptions
    from mil_engine.cohort.grouping import Grouping


@click.command(cls=Command)
@shared.model_option
@click.option(
    "--slides",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    required=True,
    help="The only folder that is read.",
)
@shared.out_option
@click.option("--host", default="127.0.0.1", show_default=True, help="Any address but loopback needs a token.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one.")
@click.option(
    "--token", envvar="MIL_TOKEN", help="Required of every request. Prefer $MIL_TOKEN, which `ps` does not show."
)
@click.option("--allow-host", multiple=True, metavar="NAME", help="A further name under which the service is reached.")
@click.option(
    "--queue", type=click.IntRange(1), default=64, show_default=True, help="Slides that may wait; more get 429."
)
@click.option("--watch", is_flag=True, help="Also score every slide that arrives in the folder.")
@shared.settle_option
@shared.ome_option
@shared.dicom_option
@shared.case_options
@shared.slide_options
@shared.runtime_options
@click.version_option(package_name="slidemil")
def main(
    model: Path | None,
    slides: Path,
    out: Path,
    host: str,
    port: int,
    token: str | None,
    allow_host: tuple[str, ...],
    queue: int,
    watch: bool,
    settle: float,
    ome_tiff: bool,
    dicom: bool,
    grouping: Grouping,
    options: SlideOptions,
    runtime: Runtime,
) -> None:
    """Score slides over HTTP, with a worklist and a viewer to review them. Research use only."""
    from mil_engine.outputs.folder import Output
    from mil_engine.scorer import Scorer, group_cases
    from mil_engine.service.server import Settings, serve

    settings = Settings(slides, host, port, token, allow_host, queue, settle if watch else None)
    output = Output(out, ome_tiff, dicom=dicom, is_watched=True)
    group_cases(model, output, grouping, [slides])
    with Scorer(model, runtime, options) as scorer:
        serve(scorer, output, settings, lambda result: say(result.summary()))
