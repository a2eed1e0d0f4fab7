"""Train the defaults on several cohorts, and test them on other sizes and scanners. A rerun goes on where it stopped.

Prints the tables of docs/accuracy.md, and writes them to OUT/robust.md.
"""

import argparse
import json
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from mil_engine.core.machine import cores
from mil_engine.core.storage import write_text
from robustness import trials
from robustness.cohorts import Places

OURS = ("croco", "c2aug")
COHORTS = [("glas", 1.0), ("tcga", 1.0), ("mosaics", 1.0), ("tcga", 0.1), ("mosaics", 0.2)]
METHODS = ("regression", "baseline", *OURS)
ACCURACY = [(*each, method) for each in COHORTS for method in METHODS if each[1] == 1 or method != "c2aug"]
TRIALS = [
    *(("accuracy", name, method, fraction) for name, fraction, method in ACCURACY),
    ("rare_class",),
    *(("mixed_sizes", heads) for heads in ("default", "format 1")),
]


def stored(places, trial, *arguments):
    path = places.out / "runs" / f"{' '.join(map(str, (trial, *arguments)))}.json"
    if not path.exists():
        start = time.perf_counter()
        write_text(path, json.dumps(getattr(trials, trial)(places, *arguments)))
        print(f"{path.stem}: {time.perf_counter() - start:.0f} s", file=sys.stderr, flush=True)
    return json.loads(path.read_text())


def one_thread():
    torch.set_num_threads(1)
    threadpool_limits(1)


def table(title, header, rows):
    lines = ["| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join([f"## {title}", "", *lines, ""])


def tables(places, seeds):
    def cell(trial, figure, spread=True):
        if trial not in TRIALS:
            return ""
        values = [stored(places, trial[0], seed, *trial[1:]).get(figure) for seed in range(seeds)]
        if None in values:
            return ""
        return f"{np.mean(values):.3f}" + (f" ± {np.std(values, ddof=1):.3f}" if spread and seeds > 1 else "")

    def mosaics(method, figure):
        return cell(("accuracy", "mosaics", method, 1.0), figure, spread=False)

    for figure in ("auc", "patch_auc"):
        rows = [
            [name, f"{fraction:.0%}", *(cell(("accuracy", name, method, fraction), figure) for method in METHODS)]
            for name, fraction in COHORTS
        ]
        yield table(figure, ["Cohort", "Labels", *METHODS], [row for row in rows if any(row[2:])])
    rows = [
        [method, figure, *(mosaics(method, f"{figure}, {size}") for size in trials.SIZES)]
        for method in OURS
        for figure in ("specificity", "sensitivity")
    ]
    yield table("Size", ["Method", "Patches", *trials.SIZES], rows)
    lesions = [f"{low} to {high}" for low, high in trials.LESIONS]
    rows = [[heads, *(cell(("mixed_sizes", heads), size) for size in lesions)] for heads in ("default", "format 1")]
    yield table(f"Mixed sizes: sensitivity at a specificity of {trials.SPECIFICITY}", ["Heads", *lesions], rows)
    figures = ("change", "fall", "silent", "flagged")
    for method in OURS:
        rows = [[name, *(mosaics(method, f"{figure}, {name}") for figure in figures)] for name in places.rescans()]
        rows.append(["as scanned", "", "", "", mosaics(method, "flagged")])
        header = ["Rescan", "Change in probability", "Fall in balanced accuracy", "Changed, unflagged", "Flagged"]
        yield table(f"Scanner: {method}", header, rows)
    figures = ("auc", "sensitivity", "specificity")
    rows = [["40 to 5, croco", *(cell(("rare_class",), figure) for figure in figures)]]
    rows += [[f"100 to 100, {method}", *(mosaics(method, figure) for figure in figures)] for method in OURS]
    yield table("Rare class", ["Normal to tumour", *figures], rows)

    found = stored(places, "commands")
    rows = [
        [name, str(each["patches"]), each["label"], f"{each['probabilities'][each['label']]:.3f}", each["backend"]]
        for name, each in (("GlaS", found["glas"]), ("Large and normal", found["large"]))
    ]
    yield table("Through the commands", ["Slide", "Patches", "Label", "Probability", "Backend"], rows)
    yield f"Stain and twins take {found['cost']:.1%} of the extraction of {found['patches']:,} patches at 20x.\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds glas/, tcga_lung/, pcam/ and scanners/")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    places = Places(given.data.absolute(), given.out.absolute())
    places.prepare()
    with ProcessPoolExecutor(cores(), multiprocessing.get_context("spawn"), one_thread) as pool:
        jobs = [pool.submit(stored, places, name, seed, *rest) for seed in range(given.seeds) for name, *rest in TRIALS]
        for job in jobs:
            job.result()
    write_text(places.out / "robust.md", text := "\n".join(tables(places, given.seeds)))
    print(text)


if __name__ == "__main__":
    main()
