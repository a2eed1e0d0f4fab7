"""Which slides are flagged, and how far an answer moves when the same slide is scanned again.

Each `--group` is a name, its features, and optionally its slides; with those it is scored by the default shortcut. The
first group holds the ordinary slides, of which the sheet's `test` rows are used. A later group that has slides of the
same names is taken for their rescans. Figures are the mean over the models, which are checkpoints of several seeds.
"""

import argparse
from contextlib import closing
from pathlib import Path

import numpy as np

from both_ways import CheckpointModel, print_table, stored_slides
from mil_engine.cohort.sheet import Sheets, read_sheets
from mil_engine.inputs.features.discover import find_features
from mil_engine.inputs.features.files import read_features
from mil_engine.scoring.judge import judge, measure


def answers(models, features, slides, only):
    """For each slide, each model's label, probabilities and reasons."""
    found = {}
    if slides:
        for slide in stored_slides(slides, [features], models[0].rules.recipe, only, fewest=1):
            with closing(slide.section.slide):
                judged = [model.both_ways(slide)[1] for model in models]
                found[slide.name] = [(each.label, each.probabilities, each.reasons) for each in judged]
        return found
    for source in find_features(features):
        if not only or source.slide_id in only:
            bag, found[source.slide_id] = read_features(source), []
            for model in models:
                measures = measure(model.rules, model.heads.run(bag.features), bag.layout, bag.stain_depth)
                label, probabilities, quality = judge(model.rules, measures, bag.doubts)
                found[source.slide_id].append((label, np.array([*probabilities.values()]), quality.reasons))
    return found


def figures(rules, found, ordinary, truth):
    """Of one model. `found` and `ordinary` give each slide's answer."""

    def is_doubted(probabilities, reasons):
        return bool({*reasons} - {*rules.calibration.doubts(probabilities)})

    row = {"Flagged, not for the threshold": np.mean([is_doubted(*each[1:]) for each in found.values()])}
    row["Flagged as unlike"] = np.mean([any("unlike" in text for text in each[2]) for each in found.values()])
    if not found.keys() <= ordinary.keys():
        return row
    for label, name in zip(rules.task.classes[::-1], ("Sensitivity", "Specificity"), strict=False):
        row[name] = np.mean([each[0] == label for slide, each in found.items() if truth[slide] == label] or np.nan)
    if found is not ordinary:
        changed = [bool(each[2]) for slide, each in found.items() if each[0] != ordinary[slide][0]]
        row["Move in probability"] = np.mean([abs(each[1] - ordinary[slide][1]).max() for slide, each in found.items()])
        row["Labels changed"], row["Of those, flagged"] = len(changed) / len(found), np.mean(changed or np.nan)
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, nargs="+", required=True)
    parser.add_argument("--labels", type=Path, required=True)
    parser.add_argument("--group", nargs="+", action="append", required=True, metavar=("NAME FEATURES", "SLIDES"))
    given = parser.parse_args()
    models, rows, ordinary = list(map(CheckpointModel, given.model)), [], None
    truth = {row.slide_id: row.label for row in read_sheets(Sheets(given.labels)) if row.split == "test"}
    for name, features, *slides in given.group:
        is_of_sheet = any(source.slide_id in truth for source in find_features(Path(features)))
        found = answers(models, Path(features), list(map(Path, slides)), truth if is_of_sheet else None)
        by_model = [{slide: each[index] for slide, each in found.items()} for index in range(len(models))]
        ordinary = ordinary or by_model
        each = [figures(model.rules, *its, truth) for model, *its in zip(models, by_model, ordinary, strict=True)]
        values = {key: [row[key] for row in each] for key in each[0]}
        cells = {key: f"{np.mean(its):.3f} ({min(its):.2f} to {max(its):.2f})" for key, its in values.items()}
        rows.append({"Group": name, "Slides": len(found)} | cells)
    columns = dict.fromkeys((key for row in rows for key in row), "")
    print_table([columns | row for row in rows])


if __name__ == "__main__":
    main()
