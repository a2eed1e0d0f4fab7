"""Small tools that several test files use."""

import csv
import shutil
import sys
import time
from importlib.metadata import entry_points
from pathlib import Path

import numpy as np
import tifffile
from click.testing import CliRunner

from mil_engine.cohort.grouping import Grouping
from mil_engine.core.timing import Seconds
from mil_engine.inputs.slides.slide import SlideOptions
from mil_engine.model.bundle import Bundle, write_manifest
from mil_engine.model.recipe import Recipe
from mil_engine.patching.reader import read_batches
from mil_engine.records.cases import judge_case
from mil_engine.records.entry import Entry
from mil_engine.records.rule import CaseRule
from mil_engine.records.scan import Scan
from mil_engine.scoring.pipeline import open_section
from mil_engine.validation.calibrate import fit_probabilities, place_thresholds

QUICK = "[model]\nwidth = 32\n[training]\nmembers = 1\nepochs = 1\nmin_steps = 100\nlearning_rate = 0.001\n"


def cli(command, *arguments, status=0):
    """Run one of our commands in this process. An exception other than an exit fails the test."""
    (entry,) = entry_points(group="console_scripts", name=command)
    done = CliRunner().invoke(entry.load(), list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done


def calibrate(logits, labels, task, point, patients=None):
    return place_thresholds(fit_probabilities(logits, labels, task), logits, labels, point, patients)


def program(command):
    return str(Path(sys.executable).with_name(command))


def recipe(patch_um=64, patch_px=64, **changes):
    fields = {"encoder": "test", "weights_sha256": "0", "width": 3, "mean": (0, 0, 0), "std": (1, 1, 1)}
    return Recipe(**fields | {"patch_um": patch_um, "patch_px": patch_px} | changes)


def section_of(path, patch_um=64, patch_px=64, rule="stain-1", **options):
    return open_section(Path(path), recipe(patch_um, patch_px, tissue_rule=rule), SlideOptions(**options), Seconds())


def pixels_of(patches, batch=5):
    return np.concatenate(list(read_batches(patches, batch)))


def edited_bundle(lab, folder, **changes):
    shutil.copytree(lab.bundle, folder, copy_function=lambda source, target: Path(target).hardlink_to(source))
    write_manifest(folder, Bundle.open(folder).manifest.model_copy(update=changes))
    return folder


def case_of(results, missing, task, order=()):
    entries = [Entry(slide_id=str(number), scan=Scan(), result=result) for number, result in enumerate(results)]
    return judge_case("c", entries, missing, CaseRule(grouping=Grouping(), task=task, class_order=list(order)))


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def damage_tile(path, column, row, level=0):
    """Zero the second half of a tile, as an interrupted copy leaves it."""
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages[level]
        index = row * page.chunked[1] + column
        offset, length = page.dataoffsets[index], page.databytecounts[index]
    with Path(path).open("r+b") as file:
        file.seek(offset + length // 2)
        file.write(bytes(length - length // 2))


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return found


def write_bags(folder, count=24, classes=("normal", "tumor"), width=16, test=0, seed=0):
    """`.npy` bags in which each class but `normal` has patches shifted along its own axis, and their sheet."""
    rng, rows = np.random.default_rng(seed), ["slide_id,case_id,label,split"]
    (folder / "features").mkdir(parents=True, exist_ok=True)
    for index in range(count + test):
        label, bag = index % len(classes), rng.standard_normal((rng.integers(20, 40), width), np.float32)
        if classes[label] != "normal":
            bag[:4, 3 * label : 3 * label + 3] += 4
        np.save(folder / "features" / f"s{index}.npy", bag)
        rows.append(f"s{index},p{index},{classes[label]},{'train' if index < count else 'test'}")
    (folder / "labels.csv").write_text("\n".join(rows))
    (folder / "quick.toml").write_text(QUICK)
    return ["--features", folder / "features", "--labels", folder / "labels.csv", "--config", folder / "quick.toml"]
