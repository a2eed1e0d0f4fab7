"""A patient's slides as one bag, for a label that is the patient's. A positive patient may have clean slides."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mil_engine.cohort.slides import Slide
from mil_engine.core.errors import CohortError
from mil_engine.inputs.features.bag import Bag, Layout, Twins

GAP_PATCHES = 4


def as_patients(slides: Sequence[Slide]) -> list[Slide]:
    """A slide without a label joins its patient's others."""
    groups = defaultdict(list)
    for slide in slides:
        groups[slide.patient].append(slide)
    found = []
    for those in groups.values():
        first, *labelled = [slide for slide in those if slide.label is not None] or those[:1]
        if other := next(
            (each for each in labelled if (each.label, each.observed) != (first.label, first.observed)), None
        ):
            raise CohortError(
                f"{first.slide_id} and {other.slide_id} are of one patient, and differ in their label or outcome; mend "
                "the sheet, or give --bag slide"
            )
        joined = replace(first.source, slide_id=f"patient {first.case_id}")
        found.append(replace(first, source=joined, parts=tuple(s.source for s in those)) if those[1:] else first)
    return found


def _side_by_side(layouts: Sequence[Layout]) -> Layout:
    """On one grid, since the scans' scales may differ."""
    lefts = np.cumsum([0, *(each.places[:, 0].max() + GAP_PATCHES for each in layouts)])
    places = np.concatenate([each.places + np.array([left, 0]) for each, left in zip(layouts, lefts, strict=False)])
    return Layout(places * layouts[0].size, layouts[0].size)


def joined(bags: Sequence[Bag]) -> Bag:
    starts, layouts = np.cumsum([0, *(len(bag.features) for bag in bags)]), [b.layout for b in bags if b.layout]
    twins = [
        (b.twins.features, b.twins.rows + at, b.twins.shifts) for b, at in zip(bags, starts, strict=False) if b.twins
    ]
    return replace(
        bags[0],
        features=np.concatenate([bag.features for bag in bags]),
        layout=_side_by_side(layouts) if len(layouts) == len(bags) else None,
        twins=Twins(*map(np.concatenate, zip(*twins, strict=True))) if twins else None,
        doubts=[doubt for bag in bags for doubt in bag.doubts],
    )
