"""Hashes by which a slide is known again, under any name and as features too."""

import numpy as np

from mil_engine.core.storage import digest
from mil_engine.inputs.features.bag import Bag

MARKED_COLUMNS, MARK_LENGTH = 128, 16


def bag_marks(bag: Bag) -> frozenset[str]:
    """That of the features survives half precision and another order of the rows."""
    with np.errstate(over="ignore"):
        halved = bag.features[:, :: -(-bag.features.shape[1] // MARKED_COLUMNS)].astype(np.float16)
    of_features = digest(halved.view(np.uint16).sum(axis=0, dtype=np.int64).tolist())
    return frozenset(mark[:MARK_LENGTH] for mark in (of_features, *([bag.origin.content] if bag.origin else [])))
