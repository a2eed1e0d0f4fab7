"""The CPU figures of docs/performance.md: whole processes, taking turns with the yardstick. Run it on an idle machine.

`--model` must be of the yardstick's recipe: `resnet50`, 128 µm and 224 px. Linux only.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mil_engine.core.machine import cores, cpu_name

BIN = Path(sys.executable).parent
YARDSTICK = Path(__file__).with_name("yardstick.py")
STAGES = ("tissue", "stain", "screen", "encode", "heads", "write")


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_mb: float
    said: dict

    @property
    def rate(self):
        return self.said["patches"] / self.seconds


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
        return process(BIN / "mil-infer", slide, "--model", model, "--out", out, "--json", *options)


def medians(commands, runs):
    """Each command's run of median time."""
    found = {name: [] for name in commands}
    for number in range(runs):
        for name, command in commands.items():
            found[name].append(command())
            print(f"Run {number + 1}, {name}: {found[name][-1].seconds:.1f} s", file=sys.stderr, flush=True)
    return {name: sorted(each, key=lambda run: run.seconds)[runs // 2] for name, each in found.items()}


def print_table(title, reference, screened, headline):
    """`screened` is slide to run. The `headline` slides also get a row together."""
    print(f"\n| {title} | Patches | Encoded | Seconds | Patches/s | Times | Peak MB | Answer | {', '.join(STAGES)} |")
    print("|---" * 9 + "|")
    unit = next(iter(reference.values())).rate
    for name, run in (reference | {slide.name: run for slide, run in screened.items()}).items():
        said, answer, stages = run.said, "", ""
        if "label" in said:
            answer = f"{said['label']}, {list(said['probabilities'].values())[-1]:.3f}"
            stages = ", ".join(f"{said['seconds'].get(stage, 0):.1f}" for stage in STAGES)
        counts = f"{said['patches']:,} | {said.get('patches_encoded', said['patches']):,}"
        figures = f"{run.seconds:.1f} | {run.rate:.0f} | {run.rate / unit:.1f} | {run.peak_mb:.0f}"
        print(f"| {name} | {counts} | {figures} | {answer} | {stages} |")
    rate = statistics.harmonic_mean(
        *zip(*((screened[s].rate, screened[s].said["patches"]) for s in headline), strict=True)
    )
    print(f"\nOver {', '.join(slide.name for slide in headline)}: {rate:.0f} patches/s, {rate / unit:.1f} times")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slides", type=Path, nargs="+", help="normal and tumour slides; the first also runs whole")
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--other-model", type=Path, help="of another encoder, timed against its own --exhaustive")
    parser.add_argument("--also", type=Path, nargs="*", default=[], help="slides that are left out of the total")
    parser.add_argument("--runs", type=int, default=3)
    given = parser.parse_args()
    first, other = given.slides[0], given.other_model
    commands = {"yardstick": partial(process, sys.executable, YARDSTICK, first)}
    for model, slides in ((given.model, [*given.slides, *given.also]), (other, given.slides)):
        if model:
            precision = infer(model, first).said["precision"]  # and now the caches are as on any day but the first
            print(f"{model.name} in {precision}, on {cores()} cores of {cpu_name()}")
            commands |= {(model, slide): partial(infer, model, slide) for slide in slides}
    if other:
        commands["other, whole"] = partial(infer, other, first, "--exhaustive")
    runs = medians(commands, given.runs)
    whole = f"{first.name}, --exhaustive"
    reference = {"Yardstick": runs["yardstick"], f"{whole} (one run)": infer(given.model, first, "--exhaustive")}
    screened = {slide: runs[given.model, slide] for slide in [*given.slides, *given.also]}
    print_table(given.model.name, reference, screened, given.slides)
    if other:
        screened = {slide: runs[other, slide] for slide in given.slides}
        print_table(other.name, {whole: runs["other, whole"]}, screened, given.slides)


if __name__ == "__main__":
    main()
