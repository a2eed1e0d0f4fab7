"""Two-stage scoring: estimates for every patch, exact features for those that matter, and an audit of the rest."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mil_engine.backends.base import AddRows, Features, HeadOutputs
from mil_engine.core.arrays import Floats, Ints, Mask
from mil_engine.model.bundle import Manifest
from mil_engine.model.checked import log_odds
from mil_engine.model.task import HOT
from mil_engine.scoring.stand_ins import DOUBTED, Donors, HostRows, is_sure, probability_error

FEWEST_PATCHES = 1000  # a smaller slide gains little, and its sample would say little
FEWEST_RANKED, SHOWN_PATCHES = 64, 16
FEWEST_SAMPLED, SAMPLED_SHARE = 96, 0.01
GROWTH = 1.5  # from round to round
SAMPLE_TILT = 2  # towards the higher ranks, where an error weighs more
MISSED_BY = 2.0  # in log odds; a patch that was guessed nearer than this is no surprise
FALSE_ALARMS = 0.01  # the share of audits that a sound screener may fail
BURIED_BELOW, MOST_BURIED = 0.25, 0.2  # of the ranks of the cold patches, and of the hot patches
FEWEST_BURIED = 8
SCORE_SLACK, SLACK_A_ROUND = 1.5, 1.15
MOST_ENCODED = 0.75


class NoShortcutError(Exception):
    """This slide must be encoded whole. The message says why."""


@dataclass(frozen=True)
class Audit:
    """What a random sample showed."""

    sampled: int
    misses: int
    """Hot patches that only the sample led to, and that the screener took for far colder."""
    score_error: float


@dataclass(frozen=True)
class Screened:
    shown: HeadOutputs
    """With each patch's best estimate, for the heatmap."""
    judged: HeadOutputs
    """With estimates that scatter as real features do, for the answer."""
    exact: Mask
    probability_error: float


def _neighbours(cells: Ints) -> Ints:
    """[N, 4]: the rows of the patches beside each one, or its own where there is none."""
    column, row = cells.T + 1
    rows = np.full((row.max() + 2, column.max() + 2), -1)
    rows[row, column] = own = np.arange(len(cells))
    beside = np.stack([rows[row - 1, column], rows[row + 1, column], rows[row, column - 1], rows[row, column + 1]])
    return np.asarray(np.where(beside < 0, own, beside).T)


def _ranks(values: Floats) -> Ints:
    return np.argsort(np.argsort(-values, kind="stable"))


def _is_surprising(count: int, expected: float) -> bool:
    """By the tail of a Poisson distribution."""
    fewer = sum(math.exp(k * math.log(expected) - expected - math.lgamma(k + 1)) for k in range(count))
    return 1 - fewer < FALSE_ALARMS


class Shortcut:
    """One slide's way through the shortcut. `encode` gives the exact features of ascending rows."""

    def __init__(
        self,
        estimates: Features,
        cells: Ints,
        encode: Callable[[Ints], Floats],
        heads: Callable[[Features], HeadOutputs],
        manifest: Manifest,
        add_rows: AddRows | None = None,
    ) -> None:
        assert manifest.screening
        guess = heads(estimates)
        if not np.isfinite(guess.feature_mean).all():
            raise NoShortcutError("the screener gave NaN")
        self._estimates, self._encode, self._heads = estimates, encode, heads
        self._manifest, self._screening = manifest, manifest.screening
        self._beside, self._rng = _neighbours(cells), np.random.default_rng(0)
        self._guessed, self._scores = guess.patch_scores, guess.patch_scores.copy()
        best_rank = np.minimum(_ranks(guess.patch_scores.max(axis=1)), _ranks(guess.attention))
        self._order = np.argsort(best_rank, kind="stable")
        self._add_rows = add_rows or HostRows()
        self._found: list[Floats] = []
        self._places = np.full(len(estimates), -1)  # of each patch's exact features, among all that were found
        # A patch is encoded because it was chosen, for its rank or a hot neighbour, or because it was sampled.
        self._chosen, self._sampled, self._hot = (np.zeros(len(estimates), bool) for _ in range(3))

    @property
    def _exact(self) -> Mask:
        return self._chosen | self._sampled

    def _look_at(self, rows: Ints) -> None:
        if len(rows := np.sort(rows[~self._exact[rows]])):
            self._places[rows] = sum(map(len, self._found)) + np.arange(len(rows))
            self._found.append(found := self._encode(rows))
            self._scores[rows] = scores = self._heads(found).patch_scores
            self._hot[rows] = self._manifest.task.has_negative & (scores.max(axis=1) >= HOT)

    def _choose(self, rows: Ints) -> None:
        """Encode these, and follow each hot one's lesion to its edge."""
        while len(rows := np.unique(rows[~self._chosen[rows]])):
            self._look_at(rows)
            self._chosen[rows] = True
            rows = self._beside[rows[self._hot[rows]]].ravel()

    def _choose_top(self, count: int) -> None:
        """Hot patches do not count, so that a large lesion leaves room for a small one."""
        while not self._chosen[top := self._order[: count + (self._hot & self._chosen).sum()]].all():
            self._choose(top)

    def _sample(self, count: int) -> Audit:
        """Encode one random patch from each of `count` stretches of the remaining ranks."""
        rest = self._order[~self._exact[self._order]]
        if len(rest) - count < (1 - MOST_ENCODED) * len(self._order):
            raise NoShortcutError("most of it had to be encoded anyway")
        places = ((np.arange(count) + self._rng.random(count)) / count) ** SAMPLE_TILT
        sample, known = np.unique(rest[(len(rest) * places).astype(int)]), self._hot.copy()
        self._look_at(sample)
        self._sampled[sample] = True
        self._choose(np.setdiff1d(self._beside[sample[self._hot[sample]]], sample))
        errors = log_odds(self._scores) - log_odds(self._guessed)
        missed = self._hot & ~known & (errors.max(axis=1) > MISSED_BY)
        return Audit(len(sample), int(missed.sum()), float(errors[sample].std(axis=0).max()))

    def _donors(self) -> Donors:
        found, sampled = np.concatenate(self._found), self._sampled & ~self._chosen
        return Donors(self._estimates, found, self._places, self._order, sampled, self._add_rows)

    def _shown(self) -> HeadOutputs:
        """Once all that is hot or among the top patches is exact."""
        while True:
            shown = self._heads(self._donors().centred())
            wanted = np.argsort(-shown.patch_scores, axis=0, kind="stable")[:SHOWN_PATCHES].ravel()
            if self._manifest.task.has_negative:
                wanted = np.r_[wanted, np.flatnonzero(shown.patch_scores.max(axis=1) >= HOT)]
            if not len(wanted := wanted[~self._exact[wanted]]):
                return shown
            self._choose(wanted)

    def _is_blind(self) -> bool:
        """Whether much of what proved hot had been ranked low. Another such lesion might then be met by nothing."""
        hot, count = self._hot.sum(), len(self._order)
        buried = self._hot[self._order[hot + round(BURIED_BELOW * (count - hot)) :]].sum()
        return bool(buried >= max(FEWEST_BURIED, MOST_BURIED * hot))

    def audit(self, number: int = 0) -> Audit:
        """Encode the top ranks and a sample of the rest. Both grow with each round from 0."""
        count = len(self._order)
        self._choose_top(round(max(FEWEST_RANKED, self._screening.share * count) * GROWTH**number))
        first = max(FEWEST_SAMPLED, SAMPLED_SHARE * count)
        return self._sample(round((GROWTH - 1) * self._sampled.sum() if number else first))

    def run(self) -> Screened:
        """Round after round, until the answer is sure. Raises `NoShortcutError`."""
        calibration, usual = self._manifest.calibration, self._screening
        for number in itertools.count():
            audit = self.audit(number)
            if self._is_blind() or _is_surprising(audit.misses, usual.miss_rate * audit.sampled):
                raise NoShortcutError("the audit found hot patches that the screener had missed")
            if audit.score_error > usual.score_error * SCORE_SLACK * SLACK_A_ROUND**number:
                continue
            shown, donors = self._shown(), self._donors()
            judged = self._heads(donors.scattered())
            logits = judged.bag_logits[0]
            spread = DOUBTED * np.abs(logits - shown.bag_logits[0])
            if is_sure(calibration, logits, spread):  # so far; the other part takes longer to find
                spread = np.hypot(spread, donors.spread(self._heads))
                if is_sure(calibration, logits, spread):
                    break
        return Screened(shown, judged, self._exact, probability_error(calibration, logits, spread))
