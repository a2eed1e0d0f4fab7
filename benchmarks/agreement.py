"""The default answer against that of `--exhaustive`, for several models of one recipe.

Extract the slides first, with `mil-train extract`. Both modes then use those features, so only the shortcut differs.
"""

import argparse
import sys
from contextlib import closing
from pathlib import Path

import numpy as np

from both_ways import Model, print_table, stored_slides


def size_ratios(pairs, key):
    ratios = [short.sizes[key] / whole.sizes[key] for whole, short in pairs if whole.sizes.get(key) and short.sizes]
    return "{:.2f} ({:.2f} to {:.2f})".format(*np.quantile(ratios, [0.5, 0.1, 0.9])) if ratios else ""


def summary(name, pairs):
    shortened = [(whole, short) for whole, short in pairs if not short.exact.all()]
    errors = np.array([np.abs(whole.probabilities - short.probabilities).max() for whole, short in shortened])
    stated = np.array([short.promise.probability_error for _, short in shortened])
    differing = [(whole, short) for whole, short in pairs if whole.label != short.label]
    correlations = [np.corrcoef(whole.scores, short.scores)[0, 1] for whole, short in shortened]
    return {
        "Model": name,
        "Same label": f"{len(pairs) - len(differing)} of {len(pairs)}",
        "Differ, not both near the threshold": sum(not (a.near_threshold and b.near_threshold) for a, b in differing),
        "Same flag": sum(bool(whole.reasons) == bool(short.reasons) for whole, short in pairs),
        "Flagged": sum(bool(whole.reasons) for whole, _ in pairs),
        "Within the stated error": f"{(errors <= stated).sum()} of {len(errors)}",
        "Error: median, worst": f"{np.median(errors):.3f}, {errors.max():.3f}",
        "Stated: median": f"{np.median(stated):.3f}",
        "Encoded": f"{np.concatenate([short.exact for _, short in pairs]).mean():.1%}",
        "Encoded whole": len(pairs) - len(shortened),
        "Heatmap's correlation": f"{np.median(correlations):.2f}",
        "Largest region, ratio": size_ratios(shortened, "largest_region_mm"),
        "Area, ratio": size_ratios(shortened, "area_mm2"),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slides", type=Path, nargs="+")
    parser.add_argument("--features", type=Path, nargs="+", required=True)
    parser.add_argument("--model", type=Path, nargs="+", required=True)
    given = parser.parse_args()
    pairs = {Model(folder): [] for folder in given.model}
    for slide in stored_slides(given.slides, given.features, next(iter(pairs)).bundle.recipe):
        with closing(slide.section.slide):
            for model, found in pairs.items():
                whole, short = model.both_ways(slide)
                found.append((whole, short))
                said = f"{short.probabilities[-1]:.3f} ± {short.promise.probability_error:.3f}"
                said += f" from {short.exact.sum()} of {len(short.exact)}, and {whole.probabilities[-1]:.3f} from all"
                print(f"{slide.name}, {model.bundle.name}: {said}", file=sys.stderr)
    print_table([summary(model.bundle.name, found) for model, found in pairs.items()])


if __name__ == "__main__":
    main()
