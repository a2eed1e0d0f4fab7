"""The separate pieces of tissue on a slide, such as nodes, cores or levels, each with its own answer."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from mil_engine.core.arrays import Ints
from mil_engine.inputs.features.bag import Layout
from mil_engine.model.rules import Rules
from mil_engine.scoring.regions import Region, extent
from mil_engine.scoring.result import Piece

# Dust, and lacy bits of fat, count for the slide alone. A piece is either solid or large.
FEWEST_INNER, FEWEST_THIN = 4, 64  # patches with tissue all around them, and patches of any kind

Probabilities = NDArray[np.float64]


def find_pieces(layout: Layout) -> list[Ints]:
    """Each one's patches, which touch, from the top of the slide down. The largest is a piece however small it is."""
    neighbours = layout.neighbours
    piece_of = neighbours.parts(np.ones(len(neighbours), bool))[neighbours.cell_of]
    rows, is_inner = np.argsort(piece_of, kind="stable"), ~np.any(neighbours.is_glass[neighbours.cell_of], axis=1)
    found = np.split(rows, np.flatnonzero(np.diff(piece_of[rows])) + 1)
    fewest = min(FEWEST_THIN, max(map(len, found)))
    return [those for those in found if len(those) >= fewest or np.sum(is_inner[those]) >= FEWEST_INNER]


def _within(piece: Probabilities, slide: Probabilities) -> Probabilities:
    """A piece is no likelier to be positive than the slide that holds it, which has allowed for all of its tissue."""
    return piece if piece[0] >= slide[0] else np.r_[slide[0], piece[1:] / piece[1:].sum() * (1 - slide[0])]


def judge_pieces(
    rules: Rules,
    layout: Layout,
    slide: Probabilities,
    alone: Callable[[Ints], Probabilities],
    regions: Callable[[str], Sequence[Region] | None],
) -> list[Piece]:
    """`alone` scores some patches as if they were a slide. `regions` gives those that measure a label, if any do."""
    task, pieces = rules.task, []
    for rows in find_pieces(layout):
        probabilities = alone(rows) if len(rows) < len(layout.coords) else slide
        if task.has_negative:
            probabilities = _within(probabilities, slide)
        label, coords = task.classes[rules.calibration.decide(probabilities)], layout.coords[rows]
        sizes: dict[str, float] = {}
        if (measured := regions(label)) is not None:
            is_own = np.isin([region.peak for region in measured], rows)
            sizes = extent([region for region, its in zip(measured, is_own, strict=True) if its])
        pieces.append(
            Piece(
                box=(*coords.min(axis=0).tolist(), *(np.ptp(coords, axis=0) + layout.size).tolist()),
                patches=len(rows),
                label=label,
                probabilities=dict(zip(task.classes, probabilities.tolist(), strict=True)),
                near_threshold=rules.calibration.is_close(probabilities) or rules.calibration.is_between(probabilities),
                **sizes,
            )
        )
    return pieces


def area_note(area_mm2: float | None, pieces: Sequence[Piece]) -> str:
    """Nothing on a slide tells levels of one block from different pieces."""
    most = max((piece.area_mm2 or 0.0 for piece in pieces), default=0.0)
    if not (area_mm2 and len(pieces) > 1 and area_mm2 > most):
        return ""
    return (
        "The area is summed over separate pieces. If they are levels of one block, it counts a lesion more than once."
    )
