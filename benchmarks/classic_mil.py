"""Turn a classic MIL table (MUSK1, MUSK2, Elephant) into a cohort that `compare.py` and `mil-train` read."""

import argparse
from pathlib import Path

import numpy as np

from mil_engine.core.storage import write_text
from mil_engine.outputs.text import csv_text


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="CSV, perhaps gzipped, with no header: label, bag number, features")
    parser.add_argument("--out", type=Path, required=True, help="gets features.npz and labels.csv")
    given = parser.parse_args(arguments)
    table = np.loadtxt(given.table, delimiter=",", dtype=np.float32)
    bags = {f"bag_{number:.0f}": table[table[:, 1] == number] for number in np.unique(table[:, 1])}
    rows = [[name, "positive" if bag[:, 0].max() > 0 else "negative"] for name, bag in bags.items()]
    write_text(given.out / "labels.csv", csv_text([["slide_id", "label"], *rows]))
    np.savez(given.out / "features.npz", **{name: bag[:, 2:] for name, bag in bags.items()})


if __name__ == "__main__":
    main()
