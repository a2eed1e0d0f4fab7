"""Options that several commands take. Each group reaches the command as one object."""

import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from mil_engine.core.machine import AskedDevice

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

PATH = click.Path(path_type=Path)
FOLDER = click.Path(path_type=Path, file_okay=False)
PATCH_PX = click.IntRange(16, 2048)
PRECISIONS = ("auto", "fp32", "fp16", "bf16", "int8")


class Positive(click.FloatRange):
    def __init__(self) -> None:
        super().__init__(0, min_open=True)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number: float = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number", param, ctx)
        return number


def group(
    name: str, kind: Callable[[], Callable[..., object]], *options: tuple[list[str], dict[str, Any]]
) -> Decorator:
    """Add `options`, and pass them on as the argument `name`, an instance of the class that `kind` imports."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        fields = [click.Option(declaration).name or "" for declaration, _ in options]

        @functools.wraps(command)
        def grouped(**given: Any) -> Any:
            values = {field: given.pop(field) for field in fields}
            return command(**given, **{name: kind()(**values)})

        decorated: Callable[..., Any] = grouped
        for declaration, settings in reversed(options):
            decorated = click.option(*declaration, **settings)(decorated)
        return decorated

    return decorate


def late(path: str) -> Callable[[], Any]:
    """A class by its dotted name, imported only when a command runs, so that `--help` is instant."""
    from pkgutil import resolve_name

    return lambda: resolve_name(path)


def precision_option(choices: tuple[str, ...], text: str) -> dict[str, Any]:
    """`auto` reaches the command as None."""
    return {
        "type": click.Choice(choices),
        "default": "auto",
        "show_default": True,
        "callback": lambda _context, _option, value: None if value == "auto" else value,
        "help": text,
    }


def _shard(context: click.Context, option: click.Parameter, value: str | None) -> tuple[int, int]:
    found = re.fullmatch(r"(\d+)/(\d+)", value or "0/1")
    if not found or int(found[1]) >= int(found[2]):
        raise click.BadParameter("write I/N, with I from 0 to N - 1")
    return int(found[1]), int(found[2])


def _device(context: click.Context, option: click.Parameter, value: str | None) -> AskedDevice:
    if value is None:
        return None
    if value.lower() == "cpu":
        return "cpu"
    if not value.isdecimal():
        raise click.BadParameter(f"{value} is neither cpu nor a GPU's number, from 0")
    return int(value)


def _only_one(context: click.Context, option: click.Parameter, values: tuple[Path, ...]) -> Path | None:
    if len(values) > 1:
        raise click.BadParameter("this command takes one model; `mil-infer` takes several, also with --watch")
    return values[0] if values else None


WEIGHTS: dict[str, Any] = {
    "type": click.Path(exists=True, path_type=Path),
    "help": "The encoder's weights, as a file or folder. Default: a download.",
}
DEVICE: dict[str, Any] = {
    "callback": _device,
    "metavar": "N|cpu",
    "help": "A GPU's number, or cpu. Default: the first GPU if it works, else the CPU.",
}

MODEL_HELP = "The bundle. Default: $MIL_MODEL, then ./model.mil."

model_option = click.option("--model", type=PATH, multiple=True, callback=_only_one, help=MODEL_HELP)
models_option = click.option(
    "--model", "models", type=PATH, multiple=True, help=f"{MODEL_HELP} Several get a folder each in --out."
)
out_option = click.option("--out", type=FOLDER, default="results", show_default=True, help="Where the results go.")
ome_option = click.option("--ome-tiff", is_flag=True, help="Also write heatmap.ome.tif.")
dicom_option = click.option(
    "--dicom", is_flag=True, help="For DICOM slides, also write heatmap.dcm, a DICOM segmentation."
)
settle_option = click.option(
    "--settle", type=Positive(), default=2.0, show_default=True, help="Seconds a watched file must stay unchanged."
)
shard_option = click.option(
    "--shard", metavar="I/N", callback=_shard, help="Take share I of N, from 0, for a job array. Default: all."
)
ray_option = click.option(
    "--ray",
    "ray_address",
    metavar="ADDRESS",
    help="Spread the work over a Ray cluster, or `local`. Default: this process.",
)
slide_options = group(
    "options",
    late("mil_engine.inputs.slides.slide:SlideOptions"),
    (
        ["--mpp"],
        {"type": float, "help": "µm/px for slides that state none, or an implausible one. Default: refuse them."},
    ),
    (["--force-mpp"], {"type": float, "help": "µm/px for every slide, whatever it states. Default: the file's own."}),
    (
        ["--max-damaged"],
        {"type": float, "default": 0.0, "help": "Share of patches that may be left out as damaged. Default: 0."},
    ),
)
runtime_options = group(
    "runtime",
    late("mil_engine.backends.base:Runtime"),
    (
        ["--backend"],
        {
            "type": click.Choice(["auto", "tensorrt", "cuda", "openvino", "onnxruntime"]),
            "default": "auto",
            "help": "What runs the model. Default: auto, the first of these that works.",
        },
    ),
    (
        ["--precision"],
        precision_option(PRECISIONS, "auto is the fastest that the bundle holds and that passes the self-check."),
    ),
    (["--device"], DEVICE),
    (
        ["--decoder"],
        {
            "type": click.Choice(["auto", "cpu", "gpu", "both"]),
            "default": "auto",
            "help": "Who decodes JPEG tiles for a GPU. Default: auto, the CPU unless gpu_check.py found better.",
        },
    ),
    (
        ["--cuda-api"],
        {
            "type": click.Choice(["cuda-bindings", "pycuda"]),
            "default": "cuda-bindings",
            "help": "The library through which a GPU is driven. Default: cuda-bindings.",
        },
    ),
    (["--exhaustive"], {"is_flag": True, "help": "Encode every patch."}),
    (
        ["--lesion-mm"],
        {
            "type": float,
            "metavar": "MM",
            "help": "No round lesion this wide lies between encoded patches. Default: 0.55, or 1.1 for subtyping.",
        },
    ),
)
case_options = group(
    "grouping",
    late("mil_engine.cohort.grouping:Grouping"),
    (["--case-sheet", "sheet"], {"type": PATH, "help": "Write cases.csv, by this sheet of slide_id and case_id."}),
    (["--case-folder", "by_folder"], {"is_flag": True, "help": "Write cases.csv, with a case for each folder."}),
    (
        ["--case-pattern", "pattern"],
        {"metavar": "REGEX", "help": "Write cases.csv, by what this, or its first group, finds in a slide's name."},
    ),
)
