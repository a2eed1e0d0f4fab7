"""How often the 95% intervals hold the true figure, in simulated cohorts whose truth is known from a vast one."""

import argparse
from collections import defaultdict

import numpy as np
from scipy.special import softmax

from mil_engine.validation.figures import estimates
from mil_engine.validation.intervals import difference
from mil_engine.validation.operating import choice_estimates

VAST = 200_000
# Each class's share, how far the classes lie apart, the share of lesions that look normal, and a patient's most slides.
COHORTS = {
    "a fair model": ((0.5, 0.5), 1.2, 0, 1),
    "a very good model": ((0.5, 0.5), 3.5, 0, 1),
    "few positives": ((0.8, 0.2), 2, 0, 1),
    "small lesions, several slides": ((0.5, 0.5), 4, 0.25, 4),
    "three grades, several slides": ((0.4, 0.35, 0.25), 2, 0, 3),
}


def simulate(rng, cohort, count):
    """Two models' figures. A patient's slides share most of their noise, and so do the models."""
    shares, apart, unseen, most = COHORTS[cohort]
    labels = rng.choice(len(shares), count, p=shares)
    patients = np.repeat(np.arange(count), rng.integers(1, most + 1, count))
    place = (labels * (rng.random(count) >= unseen) * apart + 0.8 * rng.normal(size=count))[patients]
    truth, first = labels[patients], place + 0.6 * rng.normal(size=len(patients))
    found = []
    for scores in (first, first + 0.5 * rng.normal(size=len(patients))):
        probabilities = softmax(-((scores[:, None] - apart * np.arange(len(shares))) ** 2) / 2, axis=1)
        order = range(3) if len(shares) == 3 else ()
        found.append(estimates(truth, probabilities.argmax(1), probabilities, patients, list(order)))
    figures = found[0] | {
        f"difference in {name}": difference(found[0][name], found[1][name])
        for name in ("auc", "sensitivity", "specificity", "accuracy", "balanced_accuracy")
        if found[0][name]
    }
    point = choice_estimates(truth > 0, probabilities[:, 0] > 0.8, probabilities[:, 0] < 0.2, patients, 0.1)
    return figures | {name: point[name] for name in ("ppv", "npv", "left_to_a_person")}


def coverage(cohort, patients, repeats, widths=None):
    """For each figure, over the cohorts that could give it."""
    rng, held = np.random.default_rng(patients), defaultdict(list)
    truth = simulate(np.random.default_rng(0), cohort, VAST)
    for _ in range(repeats):
        for name, found in simulate(rng, cohort, patients).items():
            if found:
                held[name].append(found.low <= truth[name].value <= found.high)
                if name == "auc" and widths is not None:
                    widths.append(found.high - found.low)
    return {name: float(np.mean(each)) for name, each in held.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=1000)
    repeats = parser.parse_args().repeats
    for cohort in COHORTS:
        for patients in (10, 40, 200):
            found = coverage(cohort, patients, repeats, widths := [])
            lowest = ", ".join(f"{name} {found[name]:.1%}" for name in sorted(found, key=found.get)[:3])
            print(
                f"{cohort}, {patients} patients: AUC {found['auc']:.1%}, {np.mean(widths):.2f} wide; lowest: {lowest}"
            )


if __name__ == "__main__":
    main()
