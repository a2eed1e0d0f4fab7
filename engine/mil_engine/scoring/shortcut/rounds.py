"""One slide's way through the shortcut: a lattice first, and then more only where the answer needs it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mil_engine.backends.base import HeadOutputs, Heads, RunRows
from mil_engine.core.arrays import Floats, Ints, Mask
from mil_engine.inputs.features.bag import Layout
from mil_engine.model.checked import scores_of
from mil_engine.model.rules import Rules
from mil_engine.scoring.judge import Measures, StandIns, measure, review_reasons, slide_logits
from mil_engine.scoring.pieces import find_pieces
from mil_engine.scoring.shortcut.closer import Chooser
from mil_engine.scoring.shortcut.encoded import Encode, EncodedPatches
from mil_engine.scoring.shortcut.guesses import Guesser
from mil_engine.scoring.shortcut.hidden import HiddenLesions
from mil_engine.scoring.shortcut.lattice import CELLS_PER_SQUARE_RADIUS, Cells
from mil_engine.scoring.shortcut.promise import LESION_MM, Promise
from mil_engine.scoring.shortcut.stand_ins import Estimate

FEWEST_PATCHES = 150  # a smaller slide would gain a few seconds at most
FEWEST_SAMPLED = 32
MOST_ENCODED = 0.75
SMALLEST_SOUGHT = 0.55  # of the promised width, which makes 0.3 mm by default
LABEL_SAFETY = 2  # times the stated error, by which a label must hold unless it is flagged as near the threshold
MOST_VALUE_ERROR = 0.25  # in log odds: of a risk, or a seventh of a score's usual error
LEAST_ATTENTION = np.float32(1e-30)


@dataclass(frozen=True)
class Unencoded:
    """What is known of a slide before any patch is encoded."""

    layout: Layout
    appearance: Floats
    stain_depth: Floats | None
    doubts: Sequence[str]
    """Why it needs review whatever its patches score."""


@dataclass(frozen=True)
class Shortened:
    shown: HeadOutputs
    """With a guess for each patch that was not encoded, for the heatmap."""
    measures: Measures
    """With a stand-in for each, for the answer."""
    parts: Callable[[], RunRows]
    """Makes ready to run the heads on some of the slide's places, with those stand-ins."""
    exact: Mask
    promise: Promise


class Shortcut:
    def __init__(self, slide: Unencoded, encode: Encode, heads: Heads, rules: Rules, lesion_mm: float) -> None:
        assert slide.layout.mpp
        self._slide, self._rules, self._cells = slide, rules, Cells(slide.layout.places)
        count, patch_mm = len(self._cells), slide.layout.pitch * slide.layout.mpp / 1000
        enough_sampled_mm = 2 * patch_mm * math.sqrt(count / FEWEST_SAMPLED / CELLS_PER_SQUARE_RADIUS)
        self._promised_mm = min(lesion_mm, math.ceil(100 * enough_sampled_mm) / 100)
        self._radius = self._promised_mm / patch_mm / 2
        usual_mm = max(self._promised_mm, min(lesion_mm, LESION_MM))  # so that equal promises had equal searches
        self._smallest_radius = min(self._radius, SMALLEST_SOUGHT * usual_mm / patch_mm / 2)
        self._encoded = EncodedPatches(count, encode, heads, rules)
        self._guesser = Guesser(self._cells, slide.appearance, self._radius)
        self._chooser = Chooser(self._encoded, self._cells, self._guesser)

    def run(self) -> Shortened:
        encoded, cells, searched = self._encoded, self._cells, False
        encoded.add(cells.covering(cells.lattice(self._radius), self._radius), sampled=True)
        if not encoded.scores_stand_alone():
            return self._whole("this model scores a patch by all the others")
        while encoded.count < MOST_ENCODED * len(cells):
            if self._rules.peaks and self._chooser.confirm_groups():
                continue
            scores = scores_of(self._guesser.filled(encoded.logits, encoded.known))
            estimate = Estimate(encoded, self._guesses(), scores, self._measured, self._rules.calibration.scale)
            if self._look_at_lesions(estimate):
                continue
            if not searched and (searched := self._search(estimate)):
                continue
            if not self._is_settled(estimate):
                self._chooser.sample_more(estimate.outputs)
            elif not self._confirm_pieces(estimate):
                return self._shortened(estimate, searched)
        return self._whole("most of its patches were needed anyway")

    def _measured(self, outputs: HeadOutputs, stand_ins: StandIns | None) -> Measures:
        return measure(self._rules, outputs, self._slide.layout, self._slide.stain_depth, stand_ins)

    def _whole(self, because: str) -> Shortened:
        self._encoded.add(~self._encoded.known)
        whole = self._encoded.bags()(np.arange(len(self._cells)))
        return Shortened(
            whole, self._measured(whole, None), self._encoded.bags, self._encoded.known, Promise(whole_because=because)
        )

    def _guesses(self) -> Floats:
        """[N]: of the log odds that decide the answer most, which are any lesion's or the commonest subtype's."""
        logits = self._encoded.logits
        guesses = self._guesser.guess(logits, self._encoded.known)
        if self._rules.task.has_negative:
            return np.asarray(guesses.max(axis=1))
        return np.asarray(guesses[:, logits.sum(axis=0).argmax()])

    def _label(self, logits: NDArray[Any]) -> int:
        return self._rules.calibration.decide(self._rules.calibration.probabilities(logits))

    def _verdict(self, logits: NDArray[Any]) -> tuple[int, list[str]]:
        """The label, and the doubts about the threshold."""
        return self._label(logits), self._rules.calibration.doubts(self._rules.calibration.probabilities(logits))

    def _awaits_lesions(self, label: int) -> bool:
        """Whether one more lesion could give another label."""
        return self._rules.task.has_negative and (not label or self._rules.task.has_grades)

    def _look_at_lesions(self, estimate: Estimate) -> bool:
        """Returns whether anything was encoded."""
        label, before = self._label(estimate.logits), self._encoded.count
        if self._awaits_lesions(label):
            self._chooser.follow_peaks()
        if self._rules.task.has_negative and label:
            self._chooser.trace_regions(self._slide.layout, label - 1)
        return self._encoded.count > before

    def _search(self, estimate: Estimate) -> bool:
        """For lesions that fit between the encoded patches, if one could change the verdict. Returns whether so."""
        verdict = label, _ = self._verdict(estimate.logits)
        if not self._awaits_lesions(label):
            return False
        lesions = HiddenLesions(self._encoded, self._cells, self._rules)

        def could_matter(radius: float) -> bool:
            return any(
                each is None or self._verdict(slide_logits(self._rules, each, self._slide.layout)) != verdict
                for each in lesions.outputs(estimate.bag, estimate.scores, radius)
            )

        if not could_matter(self._radius):
            return False
        if could_matter(self._smallest_radius):
            self._chooser.narrow_gaps(self._smallest_radius)
        self._chooser.look_at_suspects()
        return True

    def _is_settled(self, estimate: Estimate) -> bool:
        """Whether the label and the review flag hold across the stated error.

        Where the whole error lies near the threshold, the answer is that a person must look, whichever the label.
        """
        calibration, label = self._rules.calibration, self._label(estimate.logits)
        extremes = calibration.probabilities(estimate.extreme_logits())
        if calibration.readout and np.ptp(np.log(extremes[:, 1] / extremes[:, 0])) > 2 * MOST_VALUE_ERROR:
            return False
        if all(map(calibration.is_close, extremes)):
            return True
        safety = 1 if calibration.is_close(calibration.probabilities(estimate.logits)) else LABEL_SAFETY
        if any(self._label(logits) != label for logits in estimate.extreme_logits(safety)):
            return False
        flags = {bool(review_reasons(self._rules, each, self._slide.doubts)) for each in estimate.extremes()}
        return len(flags) == 1

    def _confirm_pieces(self, estimate: Estimate) -> bool:
        """A small piece can borrow its label from another's lesion. Returns whether more was encoded to tell."""
        layout, known, run = self._slide.layout, self._encoded.known, self._encoded.bags()
        pieces, wanted = find_pieces(layout), np.zeros_like(known)

        def label(rows: Ints) -> int:
            heads = replace(run(estimate.bag[rows]), patch_scores=estimate.scores[rows])
            return self._label(slide_logits(self._rules, heads, layout.of_rows(rows)))

        for rows in pieces if len(pieces) > 1 else ():
            own, rest = rows[known[rows]], rows[~known[rows]]
            if len(rest) and len(own) < FEWEST_PATCHES:
                borrowed = label(rows)
                if (borrowed or not self._rules.task.has_negative) and (not len(own) or label(own) != borrowed):
                    wanted[rest[:: -(-len(rest) // FEWEST_PATCHES)]] = True
        return self._encoded.add(wanted)

    def _shortened(self, estimate: Estimate, searched: bool) -> Shortened:
        judged, known, probabilities = estimate.outputs, self._encoded.known, self._rules.calibration.probabilities
        scores = np.where(known[:, None], judged.patch_scores, estimate.scores)
        attention = np.exp(self._guesser.filled(np.log(judged.attention + LEAST_ATTENTION)[:, None], known)[:, 0])
        shown = replace(judged, patch_scores=scores, attention=attention / attention.sum())
        error = np.abs(probabilities(estimate.extreme_logits()) - probabilities(estimate.logits)).max()
        promise = Promise(self._promised_mm, math.ceil(1000 * error) / 1000, searched)

        def parts() -> RunRows:
            run = self._encoded.bags()
            return lambda rows: replace(run(estimate.bag[rows]), patch_scores=scores[rows])

        return Shortened(shown, estimate.measures, parts, known, promise)
