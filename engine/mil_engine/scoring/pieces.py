"""The separate pieces of tissue on a slide, such as nodes, cores or levels, each with its own answer."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mil_engine.backends.base import RunRows
from mil_engine.core.arrays import Ints
from mil_engine.inputs.features.bag import Layout
from mil_engine.model.rules import Rules
from mil_engine.scoring.judge import require_finite, slide_logits
from mil_engine.scoring.regions import Region, extent
from mil_engine.scoring.result import Piece

# Dust, and lacy bits of fat, count for the slide alone. A piece is either solid or large.
FEWEST_INNER, FEWEST_THIN = 4, 64  # patches with tissue all around them, and patches of any kind


def find_pieces(layout: Layout) -> list[Ints]:
    """Each one's patches, which touch, from the top of the slide down. The largest is a piece however small it is."""
    neighbours = layout.neighbours
    piece_of = neighbours.parts(np.ones(len(neighbours), bool))[neighbours.cell_of]
    rows, is_inner = np.argsort(piece_of, kind="stable"), ~np.any(neighbours.is_glass[neighbours.cell_of], axis=1)
    found = np.split(rows, np.flatnonzero(np.diff(piece_of[rows])) + 1)
    largest = max(found, key=len)
    return [
        each for each in found if each is largest or len(each) >= FEWEST_THIN or np.sum(is_inner[each]) >= FEWEST_INNER
    ]


def judge_pieces(
    rules: Rules,
    layout: Layout | None,
    logits: NDArray[Any],
    run: RunRows,
    regions: Callable[[str], Sequence[Region] | None] = lambda _: None,
) -> list[Piece]:
    """`logits` are the slide's, and `run` judges some of its patches. `regions` measure a label, if any do."""
    if not layout:
        return []
    task, pieces, slide = rules.task, [], rules.calibration.probabilities(logits)
    for rows in find_pieces(layout):
        probabilities = slide
        if len(rows) < len(layout.coords):
            heads = run(rows)
            require_finite(*vars(heads).values())
            probabilities = rules.calibration.probabilities(slide_logits(rules, heads, layout.of_rows(rows)))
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


def piece_doubts(rules: Rules, logits: NDArray[Any], pieces: Sequence[Piece]) -> list[str]:
    """Much normal tissue can hide a positive piece. But among n normal pieces, one has n times the odds by chance."""
    calibration = rules.calibration
    if not rules.task.has_negative or calibration.decide(calibration.probabilities(logits)):
        return []
    clear = []
    for number, piece in enumerate(pieces, 1):
        negative, *positive = piece.probabilities.values()
        odds = np.r_[negative * len(pieces), positive]
        if calibration.decide(odds / odds.sum()):
            clear.append(f"P{number}")
    return [f"the slide as a whole is negative, but not each piece of it ({', '.join(clear)})"] * bool(clear)


def area_note(area_mm2: float | None, pieces: Sequence[Piece]) -> str:
    """Nothing on a slide tells levels of one block from different pieces."""
    most = max((piece.area_mm2 or 0.0 for piece in pieces), default=0.0)
    if not (area_mm2 and len(pieces) > 1 and area_mm2 > most):
        return ""
    return (
        "The area is summed over separate pieces. If they are levels of one block, it counts a lesion more than once."
    )
