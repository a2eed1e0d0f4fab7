"""`mil-export`"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mil_engine.cli import options as shared
from mil_engine.cli.console import Command, progress_bar, say

if TYPE_CHECKING:
    from mil_engine import SlideOptions

EXISTING = click.Path(exists=True, path_type=Path)


@click.command(cls=Command)
@click.argument("model", type=shared.PATH)
@click.option("--out", type=shared.PATH, default="model.mil", show_default=True, help="The bundle to write.")
@click.option("--trt", is_flag=True, help="Also build TensorRT engines.")
@click.option(
    "--precision", **shared.precision_option(shared.PRECISIONS, "Beside fp32. auto: each 16-bit type that passes.")
)
@click.option("--calibrate", type=shared.PATH, metavar="SLIDE_DIR", help="Slides to calibrate int8 on.")
@click.option(
    "--check-slides", type=shared.PATH, metavar="SLIDE_DIR", help="Slides on which reduced precisions must match fp32."
)
@click.option(
    "--slides",
    "screener_slides",
    type=EXISTING,
    metavar="DIR",
    help="Slides to distil the screener from. Default: the run's.",
)
@click.option(
    "--features", "screener_features", type=EXISTING, metavar="DIR", help="Their stored features. Default: the run's."
)
@click.option(
    "--screener/--no-screener",
    default=True,
    help="Without one, export is quick and every patch is encoded. Default: with one.",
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

    manifest = export(model, out, ExportOptions(**settings, slides=options), progress_bar)
    held = [*manifest.precisions, *(plan.file for plan in manifest.plans)]
    say(f"Wrote {out} ({', '.join(held)}); {len(manifest.parity)} parity checks passed")
    if manifest.screening and (trial := manifest.screening.trial):
        say(
            f"Screener: on {trial.slides} held-out slides it kept every label, and the probabilities within "
            f"{trial.probability_error:.3f}, encoding the hot patches and {trial.encoded_share:.0%} of the others"
        )
    elif manifest.no_screener:
        say(f"It encodes every patch, which is slow: {manifest.no_screener}")
