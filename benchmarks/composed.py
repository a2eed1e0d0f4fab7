"""Slides of any size, put together from the stored features of others, with a round lesion planted in them.

Patches move whole, each with its features and with the texture that the shortcut goes by.
"""

from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from both_ways import Slide
from mil_engine.inputs.features.bag import Layout
from mil_engine.scoring.shortcut.lattice import Cells
from mil_engine.scoring.shortcut.rounds import Unencoded

GAP, SHELF = 3, 220  # in patches: between two slides, and the width of a row of them


@dataclass(frozen=True)
class Tissue:
    case: str
    features: np.ndarray
    appearance: np.ndarray
    cells: np.ndarray

    @classmethod
    def of(cls, slide, case):
        with closing(slide.section.slide):
            return cls(case, slide.features, slide.unencoded.appearance, slide.section.cells)

    def __len__(self):
        return len(self.cells)

    def __getitem__(self, rows):
        return Tissue(self.case, self.features[rows], self.appearance[rows], self.cells[rows])

    def inside(self):
        """The patches with tissue on all sides."""
        return Cells(self.cells).count_within(np.ones(len(self), bool), 1.5) == 9

    def around(self, centre, count):
        return np.argsort(np.hypot(*(self.cells - centre).T), kind="stable")[:count]

    def cut(self, count, rng):
        return self[np.sort(self.around(rng.choice(self.cells), count))]

    def shuffled(self, rng):
        return replace(self[rng.permutation(len(self))], cells=self.cells)

    def layout(self, recipe):
        return Layout(self.cells * recipe.patch_px, recipe.patch_px, recipe.patch_um / recipe.patch_px)

    def stored(self, recipe):
        return Slide(self.case, None, self.features, Unencoded(self.layout(recipe), self.appearance, None, []))


def side_by_side(tissues, count, rng):
    """Of `count` patches, or of all that there are. The last one that is taken is cut to fit."""
    parts, x, y, bottom = [], 0, 0, 0
    for index in rng.permutation(len(tissues)):
        if (room := count - sum(map(len, parts))) <= 0:
            break
        part = tissues[index].cut(room, rng)
        cells = part.cells - part.cells.min(axis=0) + [x, y]
        parts.append(replace(part, cells=cells))
        x, bottom = cells[:, 0].max() + GAP, max(bottom, cells[:, 1].max() + GAP)
        x, y = (x, y) if x < SHELF else (0, bottom)
    joined = (np.concatenate([getattr(part, name) for part in parts]) for name in ("features", "appearance", "cells"))
    return Tissue(parts[0].case, *joined)


def with_lesion(host, donor, count, rng):
    """`count` patches that lie together in `donor` take the place of as many in `host`, anywhere but at its edge."""
    lesion, planted = donor.cut(count, rng), host[np.arange(len(host))]
    places = np.flatnonzero(host.inside())
    rows = np.sort(host.around(host.cells[rng.choice(places)] + rng.random(2) - 0.5, len(lesion)))
    planted.features[rows], planted.appearance[rows] = lesion.features, lesion.appearance
    return planted
