"""Guessing a patch's score from the encoded patches around it, and from those that look like it."""

import numpy as np

from mil_engine.core.arrays import Floats, Mask
from mil_engine.scoring.shortcut.lattice import Cells

RIDGE = 5  # in patches
FADING, CEILING_REACH = 0.6, 1.5  # of the lattice's radius
LONELY = 0.3  # the weight, beside the neighbours', of going by the patch's looks alone
MOST_UNUSUAL = 4  # in standard deviations
CONSTANT = np.float32(100)  # so large that the ridge leaves the mean alone
LEAST_SD, LEAST_VARIANCE = 1e-3, 0.05
MOST_COMPARED, ROWS_AT_ONCE = 1024, 512


class Guesser:
    """A ridge regression on the patches' appearance, fitted on this slide, plus its errors at the patches nearby."""

    def __init__(self, cells: Cells, appearance: Floats, radius: float) -> None:
        self._cells, self._radius = cells, radius
        self._standard = (appearance - appearance.mean(axis=0)) / (appearance.std(axis=0) + LEAST_SD)
        self._looks = np.c_[self._standard.clip(-MOST_UNUSUAL, MOST_UNUSUAL), np.full(len(cells), CONSTANT)]

    def guess(self, values: Floats, known: Mask) -> Floats:
        """[N, V], from the `known` rows of `values`. A known patch is guessed from the others, as any patch is."""
        looks, found = self._looks[known].astype(np.float64), values[known]
        solved = np.linalg.solve(looks.T @ looks + RIDGE * np.eye(looks.shape[1]), looks.T).T
        guesses = self._looks @ (solved.T @ found).astype(np.float32)
        errors = np.zeros((len(values), values.shape[1] + 1), np.float32)
        errors[known, :-1] = (found - guesses[known]) / (1 - (solved * looks).sum(axis=1, keepdims=True))
        errors[known, -1] = 1
        guesses[known] = found - errors[known, :-1]
        sums = self._cells.sum_of_others(errors, FADING * self._radius)
        return np.asarray(guesses + sums[:, :-1] / (sums[:, -1:] + LONELY))

    def filled(self, values: Floats, known: Mask) -> Floats:
        """[N, V]: with guesses in the other rows. None exceeds all that is known around it, so looks make no lesion."""
        ceiling = self._cells.highest_within(np.where(known[:, None], values, -np.inf), CEILING_REACH * self._radius)
        return np.where(known[:, None], values, np.minimum(self.guess(values, known), ceiling))

    def novelty(self, known: Mask) -> Floats:
        """[N]: the Mahalanobis distance from each patch's appearance to the nearest of some known ones."""
        variances, axes = np.linalg.eigh(self._standard.T @ self._standard / len(known))
        white = self._standard @ (axes / np.sqrt(variances + LEAST_VARIANCE))
        seen = white[known][:: -(-np.count_nonzero(known) // MOST_COMPARED)]
        parts = np.split(white, range(ROWS_AT_ONCE, len(white), ROWS_AT_ONCE))
        nearest = np.concatenate([((seen**2).sum(axis=1) - 2 * part @ seen.T).min(axis=1) for part in parts])
        return np.asarray(np.sqrt((nearest + (white**2).sum(axis=1)).clip(min=0)))
