"""`mil-bench`"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mil_engine.cli import options as shared
from mil_engine.cli.console import Command, printable, say

if TYPE_CHECKING:
    from mil_engine import Runtime, SlideOptions

FIGURES = {
    "patches encoded": "patches_encoded",
    "cold start, s": "cold_start_s",
    "slide p50, s": "p50_s",
    "slide p95, s": "p95_s",
    "patches/s": "patches_per_s",
    "encoder alone, patches/s": "encoder_only_per_s",
    "reader alone, patches/s": "reader_only_per_s",
    "peak memory, MB": "peak_mb",
}


def _table(rows: list[dict[str, Any]]) -> list[str]:
    figures = {title: [row[key] for row in rows] for title, key in FIGURES.items()}
    stages = sorted(dict.fromkeys(stage for row in rows for stage in row["stages_s"]), key="total".__eq__)
    figures |= {f"stage {stage}, s": [row["stages_s"].get(stage) for row in rows] for stage in stages}
    figures |= {f"heads at {int(size):,}, s": [row["heads_s"][size] for row in rows] for size in rows[0]["heads_s"]}
    lines = [" " * 26 + "".join(f"{row['backend'] + ' ' + row['precision']:>18}" for row in rows)]
    lines.append(" " * 26 + "".join(f"{row['mode']:>18}" for row in rows))
    for title, values in figures.items():
        cells = (
            "-" if value is None else f"{value:,.{0 if value >= 100 else 3 if value < 1 else 1}f}" for value in values
        )
        lines.append(f"{title:26}" + "".join(f"{cell:>18}" for cell in cells))
    return lines


@click.command(cls=Command)
@click.argument("slide", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@shared.model_option
@click.option(
    "--repeats", type=click.IntRange(1), default=3, show_default=True, help="Scorings for each backend and precision."
)
@click.option(
    "--out", type=shared.FOLDER, default="bench", show_default=True, help="Where bench.json and bench.png go."
)
@click.option("--json", "as_json", is_flag=True, help="Print the JSON instead of the table.")
@shared.slide_options
@shared.runtime_options
@click.version_option(package_name="slidemil")
def main(
    slide: Path, model: Path | None, repeats: int, out: Path, as_json: bool, options: SlideOptions, runtime: Runtime
) -> None:
    """Time SLIDE on each usable backend and precision, screened and exhaustive. Keep the machine otherwise idle."""
    from mil_engine.bench.measure import Trial, run_trial, usable_runtimes
    from mil_engine.bench.plot import bench_plot
    from mil_engine.core.errors import MilError
    from mil_engine.core.machine import cores, cpu_name
    from mil_engine.core.storage import write_bytes, write_text
    from mil_engine.model.bundle import Bundle
    from mil_engine.outputs.pictures import image_bytes

    bundle, rows, failures = Bundle.open(model), [], []
    for each in usable_runtimes(bundle, runtime) or [runtime]:
        try:
            rows.append(run_trial(Trial(str(slide), str(bundle.folder), each, options, repeats)))
        except MilError as error:
            failures.append(f"{each.backend} {each.precision or 'auto'}: {error}")
            click.echo(printable(failures[-1]), err=True)
    if rows:
        hardware = ", ".join([f"{cores()} cores of {cpu_name()}", *({row["device"] for row in rows} - {cpu_name()})])
        about = {"format_version": 2, "hardware": hardware, "encoder": bundle.recipe.encoder, "repeats": repeats}
        content = about | {"results": rows, "failures": failures}
        write_text(out / "bench.json", json.dumps(content, indent=1))
        write_bytes(out / "bench.png", image_bytes(bench_plot(rows, hardware), "PNG"))
        for line in [json.dumps(content)] if as_json else [f"{rows[0]['patches']} patches; {hardware}", *_table(rows)]:
            say(line)
        click.echo(printable(f"Wrote {out / 'bench.json'} and {out / 'bench.png'}"), err=True)
    sys.exit(1 if failures else 0)
