"""Screened against exhaustive scoring, on many large bags with lesions from one patch up.

Each of the annotated SLIDES is encoded and screened once. Each bag is then drawn, with replacement, from one slide's
normal patches, and gets one compact lesion of that slide's tumour patches, or none.
"""

import argparse
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mil_engine import Scorer, SlideOptions
from mil_engine.core.storage import digest
from mil_engine.core.timing import Seconds
from mil_engine.inputs.discover import find_slides
from mil_engine.scoring.judge import judge
from mil_engine.scoring.pipeline import open_section
from mil_export.screener.trial import TrialSlide
from mil_train.evaluation.annotations import Annotations
from mosaic import lay_out

LESIONS = (0, 1, 0, 3, 10, 0, 30, 100, 0, 300)
SMALLEST_BAG, LARGEST_BAG = 2000, 6000


@dataclass(frozen=True)
class Outcome:
    lesion: int
    whole_label: str
    label: str
    error: float
    flagged: bool
    encoded: float


def pool_of(scorer, slide, annotations, cache):
    """The slide's estimates and features, and which patches are tumour."""
    bundle, backend = scorer.bundle, scorer.backend
    stored = cache / f"{digest(bundle.hash, slide.path.absolute(), slide.fingerprint())}.npz"
    if not stored.exists():
        section = open_section(slide.path, bundle.recipe, SlideOptions(), Seconds())
        with closing(section.slide):
            coarse = section.coarse(bundle.manifest.screening.px)
            estimates, features = backend.screener.encode(coarse), backend.encoder.encode(section.patches)
        tumour = annotations.positive_patches(
            annotations.files()[slide.slide_id], section.layout(), bundle.manifest.task
        )
        cache.mkdir(parents=True, exist_ok=True)
        np.savez(stored, estimates=estimates, features=np.asarray(features), tumour=tumour)
    return dict(np.load(stored))


def bag_of(rng, pool, lesion_patches):
    tissue, lesion = lay_out(rng, rng.integers(SMALLEST_BAG, LARGEST_BAG), lesion_patches)
    rows = rng.choice(np.flatnonzero(~pool["tumour"]), tissue.sum())
    rows[lesion[tissue]] = rng.choice(np.flatnonzero(pool["tumour"]), lesion_patches)
    return TrialSlide(pool["estimates"][rows], pool["features"][rows], np.argwhere(tissue)[:, ::-1])


def outcome_of(bag, lesion, heads, manifest):
    whole, screened = heads.run(bag.features), bag.screened(heads, manifest)
    # A model of small slides flags every large one, which would say nothing about the shortcut.
    checked = manifest.checked.model_copy(update={"patches": (SMALLEST_BAG, LARGEST_BAG)})
    any_size = manifest.model_copy(update={"checked": checked})
    whole_label, truth, _ = judge(whole, any_size, [], None, None, 0)
    label, found, quality = judge(screened.judged if screened else whole, any_size, [], None, None, 0)
    error = max(abs(found[name] - truth[name]) for name in truth)
    return Outcome(lesion, whole_label, label, error, quality.needs_review, screened.exact.mean() if screened else 1)


def row(name, outcomes, negative):
    errors, differing = [each.error for each in outcomes], [each for each in outcomes if each.label != each.whole_label]
    positive = []
    for size in sorted(set(LESIONS)):
        labels = np.array([(each.whole_label, each.label) for each in outcomes if each.lesion == size])
        positive.append("{:.2f}, {:.2f}".format(*(labels != negative).mean(axis=0)))
    figures = [
        f"{len(outcomes) - len(differing)} of {len(outcomes)}",
        sum(not each.flagged for each in differing),
        f"{np.mean(np.less_equal(errors, 0.03)):.1%}",
        f"{max(errors):.3f}",
        f"{np.mean([each.encoded for each in outcomes]):.0%}",
        sum(each.encoded == 1 for each in outcomes),
    ]
    return f"| {' | '.join(map(str, [name, *figures, *positive]))} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slides", type=Path, nargs="+", help="folders of slides, a row for each")
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--annotations", type=Path, required=True)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--bags", type=int, default=200)
    given = parser.parse_args()
    sizes = [f"Positive with {size} (whole, screened)" for size in sorted(set(LESIONS))]
    header = ["Slides", "Same label", "Differ unflagged", "Within 0.03", "Worst", "Encoded", "Encoded whole", *sizes]
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    with Scorer(given.model) as scorer:
        manifest, heads = scorer.bundle.manifest, scorer.backend.heads
        for folder in given.slides:
            rng, outcomes = np.random.default_rng(0), []
            pools = [
                pool_of(scorer, slide, Annotations(given.annotations), given.cache) for slide in find_slides([folder])
            ]
            for number in range(given.bags):
                lesion = LESIONS[number % len(LESIONS)]
                fitting = [pool for pool in pools if pool["tumour"].any() or not lesion]
                bag = bag_of(rng, fitting[rng.integers(len(fitting))], lesion)
                outcomes.append(outcome_of(bag, lesion, heads, manifest))
            print(row(folder.name, outcomes, manifest.task.classes[0]), flush=True)


if __name__ == "__main__":
    main()
