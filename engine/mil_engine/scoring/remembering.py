"""Encoding each of a slide's patches at most once, whichever model asks for it."""

from dataclasses import replace

import numpy as np

from mil_engine.backends.base import Encoder, Progress, no_progress
from mil_engine.core import limits
from mil_engine.core.arrays import Floats, Ints
from mil_engine.patching.patches import Patches


def _keys(patches: Patches) -> Ints:
    return np.asarray(patches.corners @ (1, limits.SLIDE_SIDE_PX))


class RememberingEncoder(Encoder):
    """For any of `patches`, which are in row-major order."""

    def __init__(self, encoder: Encoder, patches: Patches, width: int) -> None:
        self._encoder, self._keys = encoder, _keys(patches)
        self._features = np.empty((len(patches), width), np.float32)
        self._known = np.zeros(len(patches), bool)

    def encode(self, patches: Patches, progress: Progress = no_progress) -> Floats:
        rows = np.searchsorted(self._keys, _keys(patches))
        if (new := ~self._known[rows]).any():
            found = self._encoder.encode(replace(patches, corners=patches.corners[new]), progress)
            self._features[rows[new]], self._known[rows] = np.asarray(found), True
        return self._features if len(rows) == len(self._keys) else self._features[rows]
