"""The CPU figures of docs/performance.md: whole processes, in turns with their reference. Keep the machine idle.

    speed.py --model resnet50.mil --group Biopsies a.tif b.tif --group Resections c.tif --reference a.tif

The reference is the yardstick, for which the first `--model` must be of its recipe: `resnet50`, 128 µm and 224 px. With
`--against exhaustive` it is that model's own `--exhaustive`. It runs on the `--reference` slides, since its rate hardly
depends on a slide's size. The reference's rate leaves out its start-up, and ours does not. Linux only.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from both_ways import print_table
from mil_engine.core.machine import cores, cpu_name

BIN = Path(sys.executable).parent
YARDSTICK = Path(__file__).with_name("yardstick.py")
STAGES = ("tissue", "stain", "encode", "heads", "write")


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_mb: float
    said: dict


def process(*command):
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as child:
        said = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"This failed; run it alone to see why: {' '.join(map(str, command))}")
    return Run(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6, json.loads(said.splitlines()[-1]))


def infer(model, slide, *options):
    with tempfile.TemporaryDirectory() as out:
        run = process(BIN / "mil-infer", slide, "--model", model, "--out", out, "--json", *options)
    counts = f"{run.said['patches_encoded']} of {run.said['patches']} in {run.said['precision']}"
    print(f"{model.name}, {Path(slide).name}: {run.said['label']}, {counts}, {run.seconds:.1f} s", file=sys.stderr)
    return run


def exhaustive(model, slide):
    run = infer(model, slide, "--exhaustive")
    return Run(run.said["seconds"]["total"], run.peak_mb, run.said)


def yardstick(slide):
    run = process(sys.executable, YARDSTICK, slide)
    print(f"Yardstick, {slide.name}: {run.said['patches_per_s']:.1f} patches/s", file=sys.stderr)
    return Run(run.said["seconds"], run.peak_mb, run.said)


def rate(runs):
    return sum(run.said["patches"] for run in runs) / sum(run.seconds for run in runs)


def row(name, runs, reference):
    patches, seconds = sum(run.said["patches"] for run in runs), sum(run.seconds for run in runs)
    encoded = sum(run.said.get("patches_encoded", run.said["patches"]) for run in runs)
    stages = [sum(run.said["seconds"].get(stage, 0) for run in runs if "label" in run.said) for stage in STAGES]
    return {
        "": name,
        "Slides": len(runs),
        "Patches": f"{patches:,}",
        "Encoded": f"{encoded / patches:.1%}",
        "Seconds": f"{seconds:.1f}",
        "Patches/s": f"{rate(runs):.1f}",
        "Times": f"{rate(runs) / rate(reference):.1f}",
        "Peak MB": f"{max(run.peak_mb for run in runs):.0f}",
        f"{', '.join(STAGES)}, rest": ", ".join(f"{each:.1f}" for each in (*stages, seconds - sum(stages))),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, nargs="+", required=True)
    parser.add_argument("--group", nargs="+", action="append", required=True, metavar="NAME SLIDE")
    parser.add_argument(
        "--apart", nargs="+", action="append", default=[], metavar="NAME SLIDE", help="not in the total"
    )
    parser.add_argument("--reference", type=Path, nargs="+", required=True)
    parser.add_argument("--against", choices=["yardstick", "exhaustive"], default="yardstick")
    given = parser.parse_args()
    groups = {name: slides for name, *slides in (*given.group, *given.apart)}
    for model in given.model:
        infer(model, given.reference[0])  # and now the caches are as on any day but the first
    reference, runs = [], {(model, name): [] for model in given.model for name in groups}
    for slide, name in zip_longest(given.reference, groups):
        if slide:
            reference.append(exhaustive(given.model[0], slide) if given.against == "exhaustive" else yardstick(slide))
        for model in given.model if name else ():
            runs[model, name] = [infer(model, each) for each in groups[name]]
    print(f"On {cores()} cores of {cpu_name()}")
    rows = [row(given.against.capitalize(), reference, reference)]
    for model in given.model:
        rows += [row(f"{model.stem}: {name}", runs[model, name], reference) for name in groups]
        together = [run for name, *_ in given.group for run in runs[model, name]]
        rows.append(row(f"{model.stem}: {' and '.join(name for name, *_ in given.group)}", together, reference))
    print_table(rows)


if __name__ == "__main__":
    main()
