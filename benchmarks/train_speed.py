"""Time whole `mil-train` commands at their defaults, beside another version's, and beside a busy process.

What follows `--` goes to `mil-train`. Without --features in it, the cohort is generated: large bags with small lesions.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

from mil_engine.core.machine import cores, cpu_name
from mil_engine.core.storage import write_text
from mil_engine.outputs.text import csv_text
from real_size import PATCHES, TASK, TESTED, write_bags

THIS = Path(__file__).resolve().parent.parent
MIL_TRAIN = "from mil_train.cli import main; main()"


def generated(folder, trained, patches):
    (folder / "features").mkdir()
    slides = write_bags(folder / "features", trained + TESTED, patches)
    splits = ["train"] * trained + ["test"] * TESTED
    rows = [[slide.slide_id, TASK.classes[slide.label], split] for slide, split in zip(slides, splits, strict=True)]
    write_text(folder / "labels.csv", csv_text([["slide_id", "label", "split"], *rows]))
    return ["--features", folder / "features", "--labels", folder / "labels.csv"]


@contextmanager
def busy_process():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def timed(source, words):
    """Wall seconds, processor seconds, and the run's metrics."""
    paths = os.pathsep.join(str(source / part) for part in ("engine", "train"))
    with tempfile.TemporaryDirectory() as out:
        before, start = os.times(), time.perf_counter()
        command = [sys.executable, "-c", MIL_TRAIN, *words, "--out", out]
        done = subprocess.run(
            command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True, check=False
        )
        seconds, after = time.perf_counter() - start, os.times()
        if done.returncode:
            sys.exit(done.stderr)
        used = after.children_user + after.children_system - before.children_user - before.children_system
        return seconds, used, json.loads(Path(out, "metrics.json").read_text())


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, nargs="*", default=[], help="folders of other versions' source")
    parser.add_argument("--busy", action="store_true", help="run this version again, beside a process that spins")
    parser.add_argument("--bags", type=int, default=16, help="generated training bags")
    parser.add_argument("--patches", type=int, default=PATCHES, help="in each of them")
    parser.add_argument("words", nargs="+", help="the method, and its options")
    given = parser.parse_args(arguments)
    runs = [("this version", THIS, nullcontext), *((path.name, path.resolve(), nullcontext) for path in given.against)]
    runs += [("this version, beside a busy process", THIS, busy_process)] * given.busy
    print(f"{cores()} cores of {cpu_name()}\n")
    print("| Run | Seconds | Times this version | Processor seconds | AUC | Accuracy |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        cohort = [] if "--features" in given.words else generated(Path(scratch), given.bags, given.patches)
        own = None
        for name, source, company in runs:
            with company():
                seconds, used, metrics = timed(source, [*given.words, *cohort])
            own = own or seconds
            figures = f"{metrics['auc']:.3f} | {metrics['accuracy']:.3f}"
            print(f"| {name} | {seconds:.1f} | {seconds / own:.2f} | {used:.0f} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
