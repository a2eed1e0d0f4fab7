"""Hashes by which a slide is known again, under any name and as features too."""

import numpy as np

from mil_engine.core.storage import digest
from mil_engine.inputs.features.bag import Bag

MARKED_COLUMNS, MARK_LENGTH, OF_PIXELS = 128, 16, "p"


def slide_marks(file_hash: str, pixel_hash: str) -> frozenset[str]:
    """That of the pixels survives a new label image or header. Earlier models hold only that of the file."""
    return frozenset(mark[:MARK_LENGTH] for mark in (file_hash, pixel_hash and OF_PIXELS + pixel_hash) if mark)


def are_two_scans(one: frozenset[str], other: frozenset[str]) -> bool:
    """Whether their pixels say so, whatever other mark they share."""
    ones, others = ({mark for mark in marks if mark.startswith(OF_PIXELS)} for marks in (one, other))
    return bool(ones and others) and ones != others


def bag_marks(bag: Bag) -> frozenset[str]:
    """That of the features survives half precision and another order of the rows."""
    with np.errstate(over="ignore"):
        halved = bag.features[:, :: -(-bag.features.shape[1] // MARKED_COLUMNS)].astype(np.float16)
    of_features = digest(halved.view(np.uint16).sum(axis=0, dtype=np.int64).tolist())
    of_slide = slide_marks(bag.origin.content, bag.origin.pixels) if bag.origin else frozenset()
    return of_slide | {of_features[:MARK_LENGTH]}
