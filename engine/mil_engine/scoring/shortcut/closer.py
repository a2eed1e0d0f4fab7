"""The ways to choose more patches, once the lattice is encoded."""

import numpy as np

from mil_engine.backends.base import HeadOutputs
from mil_engine.core.arrays import Floats, Mask
from mil_engine.inputs.features.bag import Layout
from mil_engine.model.checked import scores_of
from mil_engine.scoring.regions import find_regions
from mil_engine.scoring.shortcut.encoded import EncodedPatches
from mil_engine.scoring.shortcut.guesses import Guesser
from mil_engine.scoring.shortcut.lattice import Cells

BESIDE, AROUND = 1, 1.5  # the radii of four neighbours, and of eight
FEWEST_PEAKS, PEAKS, PEAKS_IN_A_SEARCH = 2, 0.005, 0.035  # a count, and shares of the encoded patches
SUSPECTS = 0.03  # of the slide
# Beside a suspect's novelty: the weights of its guessed score, and of lying inside the tissue. Edges always look odd.
GUESS_WEIGHT, INSIDE_WEIGHT = 0.5, 3
TRACED_REGIONS, LONGEST_TRACED_MM = 3, 3.0
SPOTS = 8  # of a positive slide's scattered hot spots, since each may be all that the lattice met of another lesion
GROUPS = 3
GROWTH = 0.5


def _highest(values: Floats, among: Mask, count: int) -> Mask:
    """[N]: the `count` highest, in any column of `values`."""
    chosen, rows = np.zeros_like(among), np.flatnonzero(among)
    chosen[rows[np.argsort(-values[rows], axis=0, kind="stable")[:count]]] = True
    return chosen


def _in_own_spread(values: Floats) -> Floats:
    return np.asarray(values / (values.std() or 1))


class Chooser:
    def __init__(self, encoded: EncodedPatches, cells: Cells, guesser: Guesser) -> None:
        self._encoded, self._cells, self._guesser = encoded, cells, guesser
        self._spots_left = SPOTS

    def follow_peaks(self, share: float = PEAKS) -> None:
        """Until the highest patches have no unseen neighbour, since each may be the rim of a lesion."""
        encoded, peaks = self._encoded, FEWEST_PEAKS + round(share * self._encoded.count)
        while encoded.add(self._cells.near(_highest(encoded.logits, encoded.known, peaks), BESIDE)):
            pass

    def confirm_groups(self) -> bool:
        """Encode the best groups of 3 x 3, since one is the slide's peak. Returns whether any held a guess."""
        encoded, cells = self._encoded, self._cells
        logits = self._guesser.filled(encoded.logits, encoded.known)
        sums = cells.sum_within(logits - np.median(logits, axis=0), AROUND)
        return encoded.add(cells.near(_highest(sums, np.ones(len(cells), bool), GROUPS), AROUND))

    def trace_regions(self, layout: Layout, channel: int) -> None:
        """Until the top regions' edges are exact on both sides. The lattice alone measures a large one well enough."""
        encoded, cells, has_grown = self._encoded, self._cells, True
        while has_grown:
            scores = scores_of(self._guesser.filled(encoded.logits[:, [channel]], encoded.known)[:, 0])
            regions, inside = find_regions(layout, scores), np.zeros(len(cells), bool)
            for region in regions[:TRACED_REGIONS]:
                inside[region.rows] = region.counts and (region.diameter_mm or 0) <= LONGEST_TRACED_MM
            for spot in [region for region in regions if not region.counts][: self._spots_left]:
                inside[spot.rows], self._spots_left = True, self._spots_left - 1
            has_grown = encoded.add(cells.near(inside, BESIDE) & cells.near(~inside, BESIDE))

    def narrow_gaps(self, radius: float) -> None:
        """So that a lesion of `radius` covers most of an encoded patch, wherever in a patch its centre lies."""
        self._encoded.add(self._cells.covering(self._encoded.known, max(BESIDE, radius - 0.5)), sampled=True)

    def look_at_suspects(self) -> None:
        """The patches that look least like any encoded one, and most like the warm ones."""
        encoded, cells, guesser = self._encoded, self._cells, self._guesser
        suspicion = _in_own_spread(guesser.novelty(encoded.known))
        suspicion += GUESS_WEIGHT * _in_own_spread(guesser.guess(encoded.logits, encoded.known).max(axis=1))
        suspicion += INSIDE_WEIGHT * cells.count_within(np.ones(len(cells), bool), AROUND) / 9
        encoded.add(_highest(suspicion, ~encoded.known, round(SUSPECTS * len(cells))))
        self.follow_peaks(PEAKS_IN_A_SEARCH)

    def sample_more(self, outputs: HeadOutputs) -> None:
        """At random: a third by the attention that `outputs` gives each place, a third by its score, a third evenly."""
        encoded, scores = self._encoded, outputs.patch_scores.max(axis=1)
        rates = outputs.attention + scores / (scores.sum() or 1) + 1 / len(scores)
        waits = np.random.default_rng(encoded.count).exponential(size=len(rates)) / rates
        encoded.add(_highest(-waits, ~encoded.known, round(GROWTH * encoded.count) + 1), sampled=True)
