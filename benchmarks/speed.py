"""The CPU figures of docs/performance.md: whole processes, taking turns with the yardstick. Run it on an idle machine.

The bundle must be of the yardstick's recipe: `resnet50`, 128 µm and 224 px. Linux only.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import openslide
from PIL import Image

from mil_engine import Scorer
from mil_engine.bench.measure import encoder_rate, reader_rate, seconds_of
from mil_engine.core.machine import cores, cpu_name
from mil_engine.core.timing import Seconds
from mil_engine.inputs.slides.slide import SlideOptions
from mil_engine.model.bundle import Bundle
from mil_engine.scoring.pipeline import open_section

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from synthetic import write_large_svs

BIN = Path(sys.executable).parent
UNTIL_FIRST_PATCH = """
import os, pathlib, sys
from mil_engine import Scorer
from mil_engine.inputs.discover import source_of

def stop(done, total):
    if done:
        print(done, flush=True)
        os._exit(0)

Scorer(sys.argv[1]).submit(source_of(pathlib.Path(sys.argv[2])), None, stop).result()
"""


def process(*command):
    """Seconds, peak megabytes, and the last line of its output."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as child:
        said = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"This failed; run it alone to see why: {' '.join(map(str, command))}")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6, said.splitlines()[-1]


def whole_processes(given, precisions):
    """Name to the runs of each command. Ours start with warm caches, as on any day but the first."""
    with tempfile.TemporaryDirectory() as scratch:

        def infer(slide, precision="auto"):
            options = "--model", given.model, "--out", scratch, "--precision", precision, "--redo", "--json"
            return process(BIN / "mil-infer", slide, *options)

        def extract(slide):
            return process(BIN / "mil-train", "extract", slide, "--out", tempfile.mkdtemp(dir=scratch))

        small = write_large_svs(Path(scratch, "small.svs"), tiles_a_side=4)
        extract(small)
        for precision in precisions:
            infer(small, precision)
        commands = {
            "yardstick": lambda: process(sys.executable, given.baseline, given.slide),
            **{f"mil-infer, {each}": lambda each=each: infer(given.slide, each) for each in precisions},
            "mil-train extract": lambda: extract(given.slide),
        }
        runs = {name: [] for name in commands}
        for _ in range(given.runs):
            for name, command in commands.items():
                runs[name].append(command())
        return runs | {f"mil-infer, {slide.name}, one run": [infer(slide)] for slide in given.also}


def print_processes(runs, ceiling):
    ours = json.loads(runs["mil-infer, auto"][0][2])
    exact = json.loads(runs.get("mil-infer, fp32", runs["mil-infer, auto"])[0][2])
    print("| Command | Patches | Seconds | Patches/s | Times the yardstick | Peak MB | Of the encoder alone | Answer |")
    print("|---" * 8 + "|")
    yardstick = None
    for name, each in runs.items():
        said = json.loads(each[0][2]) if each[0][2].startswith("{") else {"patches": ours["patches"]}
        seconds, peak = (statistics.median(run[column] for run in each) for column in (0, 1))
        rate = said["patches"] / seconds
        yardstick = yardstick or rate
        share = answer = ""
        if "precision" in said:
            answer = f"{said['precision']}, p = {list(said['probabilities'].values())[-1]:.4f}"
            if said["slide_id"] == exact["slide_id"] and said["precision"] != "fp32":
                off = max(abs(p - exact["probabilities"][name]) for name, p in said["probabilities"].items())
                answer += f", {off:.4f} from fp32"
            if said["precision"] == ours["precision"]:
                encoding = statistics.median(json.loads(run[2])["seconds"]["encode"] for run in each)
                share = f"{said['patches'] / encoding / ceiling:.0%}"
        figures = f"{said['patches']} | {seconds:.1f} | {rate:.1f} | {rate / yardstick:.2f} | {peak:.0f}"
        print(f"| {name} | {figures} | {share} | {answer} |", flush=True)


def print_readers(slides, recipe):
    print("\n| Reader alone, patches/s | OpenSlide + Pillow | Ours, 1 thread | Ours, every core |\n" + "|---" * 4 + "|")
    for slide in slides:
        section = open_section(slide, recipe, SlideOptions(), Seconds())
        patches = replace(section.patches, corners=section.patches.corners[:1000])

        def usual(slide=slide, patches=patches, grid=section.grid):
            with openslide.OpenSlide(slide) as opened:
                for corner in grid.level0(patches.corners // grid.side).tolist():
                    image = opened.read_region(corner, grid.level.index, (grid.side,) * 2).convert("RGB")
                    np.asarray(image.resize((patches.size,) * 2, Image.Resampling.BILINEAR))

        with closing(section.slide):
            rates = [
                (len(patches) / seconds_of(usual), reader_rate(patches, 1), reader_rate(patches)) for _ in range(3)
            ]
        print(f"| {slide.name} | {' | '.join(f'{rate:.0f}' for rate in np.median(rates, axis=0))} |", flush=True)


def print_writing(scorer):
    """The heads and the outputs of a drawn slide of 20,000 patches, without the wait for its features."""
    with tempfile.TemporaryDirectory() as scratch:
        slide = write_large_svs(Path(scratch, "large.svs"), tiles_a_side=152)
        summary, rng = scorer.bundle.manifest.summary, np.random.default_rng(0)

        def encode(patches, progress):
            return rng.normal(summary.mean, summary.sd, (len(patches), len(summary.sd))).astype(np.float32)

        with mock.patch.object(scorer.backend.encoder, "encode", encode):
            results = [scorer.score(slide, Path(scratch, str(run))) for run in range(3)]
    heads, write = (statistics.median(result.seconds[stage] for result in results) for stage in ("heads", "write"))
    print(f"{results[0].patches} patches: heads {heads:.2f} s, outputs {write:.2f} s")


def print_ceilings(slide, model):
    """Returns the default precision, and the encoder's rate in it."""
    with Scorer(model) as scorer:
        backend = scorer.backend
        section = open_section(slide, scorer.bundle.recipe, SlideOptions(), Seconds())
        with closing(section.slide):
            rate = statistics.median(encoder_rate(backend.encoder, section.patches) for _ in range(3))
        print_writing(scorer)
    print(
        f"{cores()} cores of {cpu_name()}; {backend.name} {backend.precision} alone: {rate:.1f} patches/s\n", flush=True
    )
    return backend.precision, rate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slide", type=Path)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--baseline", type=Path, required=True, help="the yardstick script")
    parser.add_argument("--also", type=Path, nargs="*", default=[], help="further slides, each scored once")
    parser.add_argument("--runs", type=int, default=3)
    given = parser.parse_args()
    with ProcessPoolExecutor(1) as apart:  # a child's peak memory starts from its parent's, so this one stays small
        precision, ceiling = apart.submit(print_ceilings, given.slide, given.model).result()
    bundle = Bundle.open(given.model)
    others = [each for each in ("fp32", "int8") if each in bundle.manifest.precisions and each != precision]
    print_processes(whole_processes(given, ["auto", *others]), ceiling)
    starts = [process(sys.executable, "-c", UNTIL_FIRST_PATCH, given.model, given.slide)[0] for _ in range(given.runs)]
    print(f"\nFrom the start of the process to the first patch: {statistics.median(starts):.2f} s")
    print_readers([given.slide, *given.also], bundle.recipe)


if __name__ == "__main__":
    main()
