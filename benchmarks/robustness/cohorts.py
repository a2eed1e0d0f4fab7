"""The slides and features of the trials. Each step is skipped once it is done."""

import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from mil_engine.cohort.sheet import Sheets, read_sheets
from mil_engine.cohort.slides import find_task, join
from mil_engine.inputs.features.discover import find_features
from mil_train.cohort.store import BagStore
from mil_train.evaluation.annotations import Annotations

BIN, TOOLS = Path(sys.executable).parent, Path(__file__).parent.parent
MOSAIC_PATCHES, GLAS_PATCHES = ("--patch-um", 96, "--patch-px", 96), ("--patch-um", 59.5, "--patch-px", 96)
MOSAICS = {
    "mosaics": ("--train", 200, "--test", 240, "--seed", 15),
    "large": ("--train", 0, "--test", 1, "--cells", 22_000, 22_000, "--seed", 2),
}


def command(*words, **options):
    return subprocess.run(list(map(str, words)), check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@dataclass(frozen=True)
class Places:
    data: Path
    out: Path

    def once(self, name, *words):
        if not (mark := self.out / "done" / name).exists():
            print(name, file=sys.stderr)
            command(*words)
            mark.parent.mkdir(exist_ok=True)
            mark.touch()

    def extract(self, name, slides, patches):
        self.once(f"extract {name}", BIN / "mil-train", "extract", slides, "--out", self.features(name), *patches)

    def features(self, name):
        return self.out / "features" / name

    def prepare(self, parts):
        self.out.mkdir(parents=True, exist_ok=True)
        if "glas" in parts:
            self.extract("glas", self.data / "glas" / "slides", GLAS_PATCHES)
        pcam = self.data / "pcam"
        pools = "--train-pool", pcam / "train.tar.gz", "--test-pool", pcam / "valid.tar.gz"
        needed = {"mosaics": {*parts} - {"glas", "tcga"}, "large": "commands" in parts}
        for name in filter(needed.get, MOSAICS):
            tool = sys.executable, TOOLS / "mosaic.py", "cohort"
            self.once(f"draw {name}", *tool, self.out / name, "--stain-sd", 0.25, *pools, *MOSAICS[name])
            if name != "large":
                self.extract(name, self.out / name / "slides", MOSAIC_PATCHES)


class Cohort:
    def __init__(self, features, labels, outlines=None):
        rows = read_sheets(Sheets(labels))
        self.task = find_task(rows, None)
        self.slides = join(rows, find_features(features), self.task)
        self.store = BagStore(self.slides, cache_gb=4)
        self.annotations = outlines and Annotations(outlines)
        self.training = [slide for slide in self.slides if slide.split != "test"]
        self.testing = [slide for slide in self.slides if slide.split == "test"]


@cache
def cohort(places, name):
    if name == "glas":
        return Cohort(places.features(name), places.data / "glas" / "labels.csv")
    if name == "tcga":
        return Cohort(places.data / "tcga_lung" / "features.npz", places.data / "tcga_lung" / "labels.csv")
    return Cohort(places.features(name), places.out / name / "labels.csv", places.out / name / "annotations")
