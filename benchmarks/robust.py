"""Train the defaults on several cohorts. A rerun goes on where it stopped.

Prints the tables of docs/accuracy.md, and writes them to OUT/robust.md.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import numpy as np

from mil_engine.core.storage import write_text
from robustness import trials
from robustness.cohorts import Places

OURS = ("croco", "c2aug")
COHORTS = [("glas", 1.0), ("tcga", 1.0), ("mosaics", 1.0), ("tcga", 0.1), ("mosaics", 0.2)]
METHODS = ("regression", "baseline", *OURS)
ACCURACY = [(*each, method) for each in COHORTS for method in METHODS if each[1] == 1 or method != "c2aug"]
PARTS = {
    **{
        name: [("accuracy", name, method, share) for its, share, method in ACCURACY if its == name]
        for name, _ in COHORTS
    },
    "rare": [("rare_class",)],
    "commands": [],
}


def stored(places, trial, *arguments):
    path = places.out / "runs" / f"{' '.join(map(str, (trial, *arguments)))}.json"
    if not path.exists():
        start = time.perf_counter()
        write_text(path, json.dumps(getattr(trials, trial)(places, *arguments)))
        print(f"{path.stem}: {time.perf_counter() - start:.0f} s", file=sys.stderr, flush=True)
    return json.loads(path.read_text())


def table(title, header, rows):
    lines = ["| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join([f"## {title}", "", *lines, ""])


def tables(places, seeds, parts):
    trials_run = [trial for part in parts for trial in PARTS[part]]

    def cell(trial, figure):
        if trial not in trials_run:
            return ""
        values = [stored(places, trial[0], seed, *trial[1:]).get(figure) for seed in range(seeds)]
        if None in values:
            return ""
        return f"{np.mean(values):.3f}" + (f" ± {np.std(values, ddof=1):.3f}" if seeds > 1 else "")

    for figure in ("auc", "patch_auc", "sensitivity", "specificity"):
        rows = [
            [name, f"{fraction:.0%}", *(cell(("accuracy", name, method, fraction), figure) for method in METHODS)]
            for name, fraction in COHORTS
        ]
        if rows := [row for row in rows if any(row[2:])]:
            yield table(figure, ["Cohort", "Labels", *METHODS], rows)
    if "rare" in parts:
        figures = ("auc", "sensitivity", "specificity")
        rows = [["40 to 5, croco", *(cell(("rare_class",), figure) for figure in figures)]]
        yield table("Rare class", ["Normal to tumour", *figures], rows)
    if "commands" in parts:
        found = stored(places, "commands")
        rows = [
            [name, str(each["patches"]), each["label"], f"{each['probabilities'][each['label']]:.3f}", each["backend"]]
            for name, each in (("GlaS", found["glas"]), ("Large and normal", found["large"]))
        ]
        yield table("Through the commands", ["Slide", "Patches", "Label", "Probability", "Backend"], rows)
        yield f"Stain and twins take {found['cost']:.1%} of the extraction of {found['patches']:,} patches at 20x.\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds glas/, tcga_lung/ and pcam/")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), help="these parts")
    given = parser.parse_args()
    places = Places(given.data.absolute(), given.out.absolute())
    places.prepare(given.only)
    write_text(places.out / "robust.md", text := "\n".join(tables(places, given.seeds, given.only)))
    print(text)


if __name__ == "__main__":
    main()
