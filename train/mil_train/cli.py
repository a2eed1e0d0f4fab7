"""`mil-train`"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mil_engine.cli import judging
from mil_engine.cli import options as shared
from mil_engine.cli.console import Command, printable, progress_bar, say
from mil_train.catalogue import BACKBONES, METHODS, RIVALS

if TYPE_CHECKING:
    from mil_engine import SlideOptions
    from mil_engine.cohort.sheet import Sheets
    from mil_engine.core.machine import AskedDevice
    from mil_engine.inputs.source import Source
    from mil_train.evaluation.annotations import Annotations
    from mil_train.extraction.encoders.choice import EncoderChoice

encoder_options = shared.group(
    "encoder",
    shared.late("mil_train.extraction.encoders.choice:EncoderChoice"),
    (
        ["--encoder", "name"],
        {"default": "resnet50", "show_default": True, "help": "A preset, timm:NAME, hf-hub:ID or a bundle."},
    ),
    (["--patch-um"], {"type": shared.Positive(), "help": "A patch's side in µm. Default: 128."}),
    (
        ["--patch-px"],
        {"type": shared.PATCH_PX, "help": "A patch's side as the encoder sees it. Default: the encoder's own."},
    ),
    (
        ["--recipe"],
        {
            "type": click.Choice(["robust", "plain"]),
            "help": "robust, the default, evens out stain and sharpness. plain gives CLAM's and TRIDENT's features.",
        },
    ),
    (["--weights"], shared.WEIGHTS),
    (["--precision"], shared.precision_option(shared.PRECISIONS, "auto: the fastest that matches fp32.")),
    (["--device"], shared.DEVICE),
)
annotation_options = shared.group(
    "annotations",
    shared.late("mil_train.evaluation.annotations:Annotations"),
    (["--annotations", "folder"], {"type": shared.FOLDER, "help": "ASAP XML or GeoJSON outlines, for patch AUC."}),
    (
        ["--lesion-group", "lesion_groups"],
        {"multiple": True, "metavar": "NAME", "help": "A further group that is lesion."},
    ),
    (
        ["--normal-group", "normal_groups"],
        {"multiple": True, "metavar": "NAME", "help": "A further group that is not."},
    ),
)


@click.group()
@click.version_option(package_name="slidemil")
def main() -> None:
    """Extract features from slides, train on them, and evaluate."""


def _extract(
    sources: Sequence[Source], out: Path, encoder: EncoderChoice, options: SlideOptions, ray_address: str | None
) -> list[str]:
    """Returns the ids of the features, for the slides that did not fail."""
    from mil_train.extraction.extract import extract

    ids = []
    with progress_bar("Patches") as progress:
        for number, done in enumerate(extract(sources, out, encoder, options, ray_address, progress), 1):
            if done.status != "error":
                ids.append(done.slide_id)
            click.echo(printable(f"[{number}/{len(sources)}] {done.slide_id}: {done.message}"), err=True)
    say(f"Features of {len(ids)} of {len(sources)} slides are in {out}")
    return ids


@main.command("extract", cls=Command)
@click.argument("slides", metavar="SLIDE_OR_DIR...", nargs=-1, required=True, type=shared.PATH)
@click.option("--out", type=shared.FOLDER, default="features", show_default=True, help="Where the features go.")
@encoder_options
@shared.slide_options
@shared.shard_option
@shared.ray_option
def extract_command(
    slides: tuple[Path, ...],
    out: Path,
    encoder: EncoderChoice,
    options: SlideOptions,
    shard: tuple[int, int],
    ray_address: str | None,
) -> None:
    """Write a feature file for each slide, skipping those already done. Exits with 1 if any failed."""
    from mil_engine.inputs.discover import find_slides, take_shard

    sources = take_shard(find_slides(slides), *shard)
    sys.exit(0 if len(_extract(sources, out, encoder, options, ray_address)) == len(sources) else 1)


def _pooled(folders: Sequence[Path]) -> list[Source]:
    from mil_engine.inputs.discover import unique
    from mil_engine.inputs.features.discover import find_features

    return unique(source for folder in folders for source in find_features(folder.absolute()))


@click.option(
    "--features",
    type=shared.PATH,
    multiple=True,
    help="Feature files; give it again to pool. With --slides, where to put them. Default: OUT/features.",
)
@click.option("--slides", type=shared.FOLDER, multiple=True, help="Slides, to extract first; give it again to pool.")
@judging.sheet_options
@click.option(
    "--bag",
    type=click.Choice(["slide", "patient"]),
    help="What a label is learned from. Default: the patient for survival and with --slide-table, else the slide.",
)
@click.option("--out", type=shared.FOLDER, default="run", show_default=True, help="Where the run goes.")
@click.option("--backbone", type=click.Choice(list(BACKBONES)), help="The MIL network. Default: abmil.")
@click.option("--seed", type=int, help="Of every random choice. Default: 0.")
@click.option("--folds", type=int, metavar="K", help="Also cross-validate over K folds of patients or sites.")
@click.option("--labelled-fraction", type=float, metavar="F", help="Hide the labels of all but this share of patients.")
@click.option("--negative-class", metavar="NAME", help="The class that means no finding; '' for none.")
@judging.threshold_options
@judging.reporting_options
@click.option("--preset", type=click.Choice(["default", "paper"]), help="paper follows the method's paper literally.")
@click.option(
    "--config", "config_file", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="TOML settings."
)
@annotation_options
@click.option("--learn-outlines", is_flag=True, default=None, help="Also learn from the training slides' outlines.")
@encoder_options
@shared.slide_options
@shared.ray_option
def _train(
    features: tuple[Path, ...],
    slides: tuple[Path, ...],
    sheets: Sheets,
    out: Path,
    config_file: Path | None,
    annotations: Annotations,
    encoder: EncoderChoice,
    options: SlideOptions,
    ray_address: str | None,
    **settings: Any,
) -> None:
    if not features and not slides:
        raise click.UsageError("give --features or --slides")
    if slides and features[1:]:
        raise click.UsageError("with --slides, --features is the one folder for their features; or extract them first")
    if not slides and (encoder != type(encoder)(device=encoder.device) or options != type(options)()):
        raise click.UsageError("the encoder and slide options need --slides; features carry their own recipe")

    from mil_engine.cohort.matching import match_files
    from mil_engine.cohort.sheet import read_sheets
    from mil_engine.cohort.slides import find_task, join
    from mil_engine.core.errors import CohortError
    from mil_engine.inputs.discover import find_slides
    from mil_engine.inputs.source import Source
    from mil_train.config import resolve

    config = resolve(config_file, method=click.get_current_context().info_name, **settings)
    rows = read_sheets(sheets)
    task = find_task(rows, config.negative_class)  # a fault in the sheet should show before hours of extraction
    folder = features[0] if features else out / "features"
    own: list[Source] = []
    outlined = annotations if annotations.folder else None

    from mil_train.provenance import Provenance
    from mil_train.run import prepare, require_room_for_run, train, with_bag
    from mil_train.training.device import training_device

    training_device(encoder.device)
    config = with_bag(config, sheets)
    require_room_for_run(out, rows, config)
    if slides:
        found = find_slides(slides)
        matched = match_files(rows, found)
        listed = [source for _, source in matched]
        prepare([slide for slide in join(rows, found, task) if slide.split != "test"], task, config, outlined)
        ids = _extract(listed, folder, encoder, options, ray_address)
        own = [Source(name, folder.absolute() / f"{name}.h5") for name in dict.fromkeys(ids)]
        if failures := len(listed) - len(ids):
            raise CohortError(
                f"{failures} of the sheet's slides failed, as listed above; mend them or delete their rows"
            )

    with progress_bar("Training rounds") as progress:
        metrics = train(own or _pooled(features), sheets, out, config, outlined, ray_address, progress, encoder.device)
    if slides:
        Provenance([source.path for row, source in matched if row.split != "test"], folder).save(out)
    judging.say_metrics(metrics, out)
    say(f"Model: {out / 'model.pt'}")


_training = click.command(cls=Command)(_train)
_rival = click.Option(
    ["--rival"],
    type=click.Choice(list(RIVALS)),
    help="Add a method that the C²Aug or CroCo paper compares with.",
)
for method, entry in METHODS.items():
    params = [*_training.params, *([_rival] if method == "baseline" else [])]
    main.add_command(Command(method, callback=_training.callback, params=params, help=entry.summary))


@main.command("evaluate", cls=Command)
@click.argument("model", type=shared.PATH)
@click.option("--features", type=shared.PATH, required=True, multiple=True, help="Feature files of the model's recipe.")
@judging.sheet_options
@judging.reporting_options
@annotation_options
@click.option("--out", type=shared.FOLDER, default="eval", show_default=True, help="Where the report goes.")
@click.option("--device", **shared.DEVICE)
def evaluate_command(
    model: Path,
    features: tuple[Path, ...],
    sheets: Sheets,
    annotations: Annotations,
    out: Path,
    device: AskedDevice,
    **reporting: Any,
) -> None:
    """Evaluate MODEL (model.pt) on the sheet's test rows, or on every labelled row if it has no splits."""
    from mil_engine.validation.metrics import Reporting
    from mil_train.run import evaluate

    outlined = annotations if annotations.folder else None
    judging.say_metrics(evaluate(model, _pooled(features), sheets, out, outlined, Reporting(**reporting), device), out)


@main.command("compare", cls=Command)
@click.argument("run_a", type=shared.FOLDER)
@click.argument("run_b", type=shared.FOLDER)
def compare_command(run_a: Path, run_b: Path) -> None:
    """Compare two runs, evaluations or validations on the slides that both judged, paired over patients."""
    from mil_engine.validation.compare import compare
    from mil_engine.validation.figures import NAMES

    found = compare(run_a, run_b)
    say(f"A is {run_a} and B is {run_b}, on {found.slides} slides of {found.patients} patients")
    if found.left_out:
        say(f"Left out: {found.left_out} slides that only one of them judged")
    if found.folds_differ:
        say(
            "The folds differ, or only one of the two records folds. The models may have learned from different "
            "patients, which can itself make a difference; for the same folds, give both one fold column."
        )
    say(f"{'':18}{'A':>6}{'B':>7}{'B - A':>8}  95% interval")
    for name, (a, b, gain) in found.figures.items():
        verdict = "B is better" if gain.low > 0 else "A is better" if gain.high < 0 else "no difference shown"
        interval = f"{gain.low:+.3f} to {gain.high:+.3f}"
        say(f"{NAMES[name]:18}{a.value:6.3f}{b.value:7.3f}{gain.value:+8.3f}  {interval}  {verdict}")
