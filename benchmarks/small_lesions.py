"""Does a model of small slides find a small lesion in a large one, and leave a large normal one alone?

The sheet's negative slides are hosts, and its positive ones give the lesions. Each seed trains `croco` on 60 slides of
400 to 5,000 patches that are cut from the `train` rows. Half of them hold a lesion of 20 patches or more, and the
others hold as much of another host. The model is judged on the `test` hosts, laid side by side to 20,000 patches.

With `--annotations` the slides are taken for mosaics: outlined patches are lesion, and the others are shuffled hosts.
Without, a positive slide must be nearly all tumour. The lower half of such a `train` slide is kept for testing.
"""

import argparse
import math
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from both_ways import CheckpointModel, print_table, stored_slides
from composed import Tissue, side_by_side, with_lesion
from mil_engine.cohort.sheet import Sheets, read_sheets
from mil_engine.cohort.slides import Slide, find_task, join
from mil_engine.inputs.features.bag import Bag, Twins
from mil_engine.inputs.features.discover import find_features
from mil_engine.inputs.features.files import read_features, write_features
from mil_engine.inputs.source import Source
from mil_train.cohort.store import BagStore
from mil_train.config import resolve
from mil_train.evaluation.annotations import Annotations
from mil_train.training.fit import fit

TRAINING_SLIDES, TRAINING_PATCHES, FEWEST_IN_A_LESION, MOST_LESION = 60, (400, 5000), 20, 0.3
LARGE, TWINS, SPECIFICITY = 20_000, 32, 0.9
BENIGN, SEEN, UNSEEN = "benign tissue", "tumour of a training patient", "tumour of another patient"


def log_uniform(rng, low, high):
    return round(np.exp(rng.uniform(np.log(low), np.log(high))))


def pick(rng, items):
    return items[rng.integers(len(items))]


class Sources:
    def __init__(self, given):
        rows = read_sheets(Sheets(given.labels))
        self.task, self.are_mosaics = find_task(rows, None), bool(given.annotations)
        found = [source for folder in given.features for source in find_features(folder)]
        listed = {slide.slide_id: slide for slide in join(rows, found, self.task)}
        self.recipe = read_features(found[0]).recipe
        self.hosts, self.donors, self.moves = defaultdict(list), defaultdict(list), []
        for stored in stored_slides(given.slides, given.features, self.recipe, only=listed, fewest=1):
            slide, layout = listed[stored.name], stored.section.layout()
            tissue, split = Tissue.of(stored, slide.patient), "test" if slide.split == "test" else "train"
            is_lesion = np.full(len(tissue), slide.label > 0)
            if given.annotations and slide.label:
                outlines = Annotations(given.annotations)
                is_lesion = outlines.positive_patches(outlines.files()[stored.name], layout, self.task)
            self._add(tissue, is_lesion, split)
            if split == "train" and (bag := read_features(slide.source)).twins:
                self.moves += zip(bag.twins.features - bag.features[bag.twins.rows], bag.twins.shifts, strict=True)

    def _add(self, tissue, is_lesion, split):
        if not is_lesion.all():
            self.hosts[split].append(tissue[~is_lesion])
        if not is_lesion.any():
            return
        lesion = tissue[is_lesion if self.are_mosaics else tissue.inside()]
        if split == "test" or self.are_mosaics:
            self.donors[UNSEEN if split == "test" else split].append(lesion)
        else:
            is_upper = lesion.cells[:, 1] < np.median(lesion.cells[:, 1])
            self.donors[split].append(lesion[is_upper])
            self.donors[SEEN].append(lesion[~is_upper])

    def host(self, split, count, rng):
        """A real training slide is of one patient, so that those which are held out are new to a network."""
        if self.are_mosaics:
            host = side_by_side([each.shuffled(rng) for each in self.hosts[split]], count, rng)
            return replace(host, case=str(rng.integers(2**31)))
        case = pick(rng, sorted({each.case for each in self.hosts[split]}))
        return side_by_side([each for each in self.hosts[split] if split == "test" or each.case == case], count, rng)

    def planted(self, host, donors, count, rng):
        """From one donor where one is large enough."""
        large = [each for each in donors if len(each) >= count and each.case != host.case]
        return with_lesion(host, pick(rng, large) if large else side_by_side(donors, count, rng), count, rng)

    def training_slide(self, path, label, rng):
        host = self.host("train", log_uniform(rng, *TRAINING_PATCHES), rng)
        count = log_uniform(rng, FEWEST_IN_A_LESION, MOST_LESION * len(host))
        tissue = self.planted(host, (self.donors if label else self.hosts)["train"], count, rng)
        moves, shifts = map(np.array, zip(*(pick(rng, self.moves) for _ in range(TWINS)), strict=True))
        twins = Twins(tissue.features[:TWINS] + moves, np.arange(TWINS), shifts)
        write_features(path, Bag(tissue.features, tissue.layout(self.recipe), self.recipe, twins=twins), "fp32", "")
        return Slide(Source(path.stem, path), host.case, label, "train")


def training_slides(sources, folder, seed):
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    return [sources.training_slide(folder / f"{index}.h5", index % 2, rng) for index in range(TRAINING_SLIDES)]


def trained(sources, out, seed):
    if not (path := out / f"{seed}.pt").exists():
        slides = training_slides(sources, out / str(seed), seed)
        fit(BagStore(slides, cache_gb=4), slides, sources.task, resolve(method="croco", seed=seed)).checkpoint.save(
            path
        )
    return CheckpointModel(path)


def large_slides(sources, count, rng):
    """(what is planted, mm, slide)"""
    kinds = {name: sources.donors[name] for name in (SEEN, UNSEEN) if sources.donors[name]}
    for _ in range(count):
        host = sources.host("test", LARGE, rng)
        for name, donors in ({BENIGN: sources.hosts["test"]} | kinds).items():
            for mm in (0.5, 1) if name in kinds else (1,):
                patches = round(math.pi * (500 * mm / sources.recipe.patch_um) ** 2)
                yield name, mm, sources.planted(host, donors, patches, rng)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("slides", type=Path, nargs="+")
    parser.add_argument("--features", type=Path, nargs="+", required=True)
    parser.add_argument("--labels", type=Path, required=True)
    parser.add_argument("--annotations", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="keeps the models, which a second run reuses")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--count", type=int, default=20, help="large slides of each kind, for each seed")
    given = parser.parse_args()
    sources, found = Sources(given), defaultdict(lambda: defaultdict(list))
    for seed in given.seeds:
        model = trained(sources, given.out, seed)
        for name, mm, tissue in large_slides(sources, given.count, np.random.default_rng([seed, 1])):
            answers = model.both_ways(tissue.stored(sources.recipe))
            found[name, mm][seed].append(
                [
                    *(each.label != sources.task.classes[0] for each in answers),
                    answers[1].exact.mean(),
                    answers[0].probabilities[1],
                ]
            )
        print({key: np.mean(seeds[seed], axis=0).round(2).tolist() for key, seeds in found.items()}, file=sys.stderr)
    rows, controls = [], np.array([*found[BENIGN, 1].values()])[..., -1]
    for (name, mm), seeds in found.items():
        values = np.array([*seeds.values()])
        whole, short, encoded, _ = values.mean(axis=1).T
        above = values[..., -1] > np.quantile(controls, SPECIFICITY, axis=1, keepdims=True)
        rows.append(
            {
                "Planted": f"{mm:g} mm of {name}",
                "Called positive": f"{short.mean():.0%}",
                "By seed": ", ".join(f"{each:.0%}" for each in short),
                "With `--exhaustive`": f"{whole.mean():.0%}",
                "Above 90% of the controls": f"{above.mean():.0%}",
                "Encoded": f"{encoded.mean():.0%}",
            }
        )
    print_table(rows)


if __name__ == "__main__":
    main()
