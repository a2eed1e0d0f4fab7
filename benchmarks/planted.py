"""Round lesions planted in benign slides: does the default find those that `--exhaustive` finds?

A disc of a donor slide's pixels replaces the host's, in the patches and in the coarse pictures alike. It lies at a
random place off the grid, edges included, and takes the host's stain so that its colour does not give it away. Only the
patches that it touches are encoded again; the others' features come from `mil-train extract`.

A lesion is *found* when it turns a negative slide positive. It is *shown* when one of its patches is hot, and exact.
"""

import argparse
import sys
from collections import defaultdict
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from both_ways import Model, print_table, stored_slides
from mil_engine import Runtime, SlideOptions
from mil_engine.backends.choose import start_backend
from mil_engine.core.threads import never_stop
from mil_engine.core.timing import Seconds
from mil_engine.inputs.discover import find_slides
from mil_engine.model.task import HOT
from mil_engine.patching.coarse import coarse_patches
from mil_engine.patching.patches import patches_of
from mil_engine.patching.reader import read_batches
from mil_engine.patching.texture import tally_blocks, texture_of, texture_px
from mil_engine.scoring.pipeline import open_section
from mil_engine.scoring.shortcut.lattice import Cells


def pictures(section, cells, coarse_px):
    """The cells as the encoder sees them, and as the search for tissue does."""
    fine = replace(section.patches, corners=cells * section.grid.side)
    coarse = coarse_patches(section.slide, section.grid, cells, coarse_px)
    return [np.concatenate(list(read_batches(each, 8))) for each in (fine, coarse)]


def restained(pixels, donor, host):
    """Through the donor's stain curves, and back through the host's."""
    if host.patches.curves is None:
        return pixels
    curves = map(np.searchsorted, host.patches.curves, donor.patches.curves)
    return np.stack([curve.clip(max=255)[pixels[..., at]] for at, curve in enumerate(curves)], axis=-1).astype(np.uint8)


def place_in(section, radius, share, rng):
    """A patch with `share` of the most tissue that any has around it."""
    tissue = Cells(section.cells).count_within(np.ones(len(section.cells), bool), radius + 1)
    return section.cells[rng.choice(np.flatnonzero(tissue >= share * tissue.max()))]


def planted(host, donor, mm, recipe, encoder, rng):
    """The host with a lesion, and [N] the share of each patch that this covers."""
    radius, section = mm * 1000 / recipe.patch_um / 2, host.section
    here, there = place_in(section, radius, 0.5, rng), place_in(donor, radius, 1, rng)
    from_centre = section.cells - here - rng.random(2)
    rows = np.flatnonzero(np.hypot(*np.clip(0, from_centre, from_centre + 1).T) < radius)
    taken = (section.cells[rows] - here + there).clip(0, [donor.grid.columns - 1, donor.grid.rows - 1])
    px, mixed = texture_px(recipe.patch_um), []
    fine, coarse = pictures(donor, taken, px)
    lesion = fine, restained(coarse, donor, section)
    for own, foreign in zip(pictures(section, section.cells[rows], px), lesion, strict=True):
        x, y = from_centre[rows].T[..., None] + (np.arange(own.shape[1]) + 0.5) / own.shape[1]
        inside = np.hypot(x[:, None], y[:, :, None]) < radius
        mixed.append(np.where(inside[..., None], foreign, own))
    features, appearance, shares = host.features.copy(), host.unencoded.appearance.copy(), np.zeros(len(host.features))
    coarse = patches_of(mixed[1])
    features[rows], shares[rows] = encoder.encode(patches_of(mixed[0])), inside.mean(axis=(1, 2))
    appearance[rows] = texture_of(coarse, tally_blocks(coarse, never_stop)).appearance()
    return replace(host, features=features, unencoded=replace(host.unencoded, appearance=appearance)), shares


def summary(name, mm, outcomes):
    """`outcomes`: both answers and the lesion's patches, for hosts that were negative without it."""
    found = [(whole, short) for whole, short, _ in outcomes if whole.sizes]
    shown = [(short, lesion) for whole, short, lesion in outcomes if (whole.scores[lesion] >= HOT).any()]
    key = "largest_region_mm"
    sizes = [short.sizes[key] / whole.sizes[key] for whole, short in found if whole.sizes[key] and short.sizes]
    missed = [(whole, short) for whole, short in found if not short.sizes]
    return {
        "Model": name,
        "Lesion, mm": mm,
        "Planted": len(outcomes),
        "Found whole": len(found),
        "Of those, by default": len(found) - len(missed),
        "Missed, not near the threshold": sum(not short.near_threshold for _, short in missed),
        "Found by default alone": sum(bool(short.sizes and not whole.sizes) for whole, short, _ in outcomes),
        "Shown whole": len(shown),
        "Of those, by default ": sum(((short.scores >= HOT) & short.exact)[lesion].any() for short, lesion in shown),
        "Within the stated error": "{:.0%}".format(
            np.mean(
                [
                    abs(a.probabilities - b.probabilities).max() <= b.promise.probability_error + 1e-6
                    for a, b, _ in outcomes
                    if not b.exact.all()
                ]
            )
        ),
        "Largest region, ratio": "{:.2f} ({:.2f} to {:.2f})".format(*np.quantile(sizes, [0.5, 0.1, 0.9]))
        if sizes
        else "",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("hosts", type=Path, nargs="+", help="benign slides")
    parser.add_argument("--donors", type=Path, nargs="+", required=True, help="slides that are mostly tumour")
    parser.add_argument("--features", type=Path, nargs="+", required=True, help="of the hosts")
    parser.add_argument("--model", type=Path, nargs="+", required=True, help="of one recipe; the first one encodes")
    parser.add_argument(
        "--mm", type=float, nargs="+", default=[0.3, 0.3, 0.55, 1], help="planted in each host, in turn"
    )
    parser.add_argument("--precision", default="fp32", help="that of the features")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    models, rng, outcomes = (
        [Model(folder) for folder in given.model],
        np.random.default_rng(given.seed),
        defaultdict(list),
    )
    recipe, encoder = (
        models[0].bundle.recipe,
        start_backend(models[0].bundle, Runtime(precision=given.precision)).encoder,
    )
    donors = [open_section(source.path, recipe, SlideOptions(), Seconds()) for source in find_slides(given.donors)]
    for host in stored_slides(given.hosts, given.features, recipe):
        with closing(host.section.slide):
            cleared = [model for model in models if not model.both_ways(host)[0].sizes]
            print(f"{host.name} is negative for {len(cleared)} of the models", file=sys.stderr)
            for mm in given.mm if cleared else ():
                slide, shares = planted(host, donors[rng.integers(len(donors))], mm, recipe, encoder, rng)
                for model in cleared:
                    outcomes[model.bundle.name, mm].append((*model.both_ways(slide), shares >= 0.25))
    print_table([summary(*key, outcomes[key]) for key in sorted(outcomes)])


if __name__ == "__main__":
    main()
