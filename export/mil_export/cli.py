"""`mil-export`"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mil_engine.cli import options as shared
from mil_engine.cli.console import Command, say

if TYPE_CHECKING:
    from mil_engine import SlideOptions


@click.command(cls=Command)
@click.argument("model", type=shared.PATH)
@click.option("--out", type=shared.PATH, default="model.mil", show_default=True, help="The bundle to write.")
@click.option("--trt", is_flag=True, help="Also build TensorRT engines.")
@click.option("--precision", **shared.precision_option(shared.PRECISIONS, "Beside fp32. auto: each type that passes."))
@click.option(
    "--int8/--no-int8",
    default=True,
    help="Add int8, which a CPU then uses, if it passes on your slides. Default: for the ResNets.",
)
@click.option(
    "--calibrate", "--slides", type=shared.PATH, metavar="SLIDE_DIR", help="Slides to fit int8 on. Default: the run's."
)
@click.option(
    "--check-slides", type=shared.PATH, metavar="SLIDE_DIR", help="Slides on which reduced precisions must match fp32."
)
@click.option("--encoder", metavar="NAME", help="The encoder behind another tool's features.")
@click.option("--patch-um", type=shared.Positive(), help="Their patches' side in µm.")
@click.option("--patch-px", type=shared.PATCH_PX, help="Their patches' side in pixels, as the encoder saw them.")
@click.option("--weights", **shared.WEIGHTS)
@click.option("--device", **shared.DEVICE)
@click.option("--note", default="", help="Text to show with every result of this model.")
@shared.slide_options
@click.version_option(package_name="slidemil")
def main(model: Path, out: Path, options: SlideOptions, **settings: Any) -> None:
    """Turn mil-train's MODEL (model.pt) into the bundle that mil-infer runs, checked against PyTorch."""
    from mil_export.export import ExportOptions, export

    manifest = export(model, out, ExportOptions(**settings, slides=options))
    held = [*manifest.precisions, *(plan.file for plan in manifest.plans)]
    say(f"Wrote {out} ({', '.join(held)}); {len(manifest.parity)} parity checks passed")
