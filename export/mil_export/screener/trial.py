"""Trying the whole shortcut against encoding everything, and settling how much it encodes."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from mil_engine.backends.base import Heads
from mil_engine.core.arrays import Floats, Ints
from mil_engine.model.bundle import Manifest
from mil_engine.model.screening import Screening, Trial
from mil_engine.model.task import HOT
from mil_engine.scoring.screening import Audit, NoShortcutError, Screened, Shortcut
from mil_engine.scoring.stand_ins import TOLERANCE

SHARES = (0.02, 0.04, 0.08, 0.16)
USUAL_PATCHES = 3000
MOST_ENCODED = 0.5
SHARE_S, FEWEST_TRIED = 30, 8  # for slow heads: the time for a share, and the slides that are tried in any case
LEAST_MISSES, MOST_MISSES = 0.003, 0.01  # or a screener that is blind on every slide would set its own standard
LEAST_SCORE_ERROR = 0.1


@dataclass(frozen=True)
class TrialSlide:
    estimates: Floats
    features: Floats
    cells: Ints

    def shortcut(self, heads: Heads, manifest: Manifest) -> Shortcut:
        return Shortcut(self.estimates, self.cells, self.features.__getitem__, heads.run, manifest)

    def screened(self, heads: Heads, manifest: Manifest) -> Screened | None:
        """None if it would be encoded whole."""
        try:
            return self.shortcut(heads, manifest).run()
        except NoShortcutError:
            return None


def _joined(slides: Sequence[TrialSlide]) -> TrialSlide:
    """One below the other, with a gap."""
    tops = np.cumsum([0, *(slide.cells[:, 1].max() + 2 for slide in slides[:-1])])
    cells = np.concatenate([slide.cells + np.array([0, top]) for slide, top in zip(slides, tops, strict=True)])
    estimates, features = zip(*((slide.estimates, slide.features) for slide in slides), strict=True)
    return TrialSlide(np.concatenate(estimates), np.concatenate(features), cells)


def full_size(slides: Sequence[TrialSlide], heads: Heads, manifest: Manifest) -> list[TrialSlide]:
    """Small slides are never screened, so each is joined with negative ones, or in subtyping with its own kind."""
    calibration, rng, enlarged = manifest.calibration, np.random.default_rng(0), []
    labels = [calibration.decide(calibration.probabilities(heads.run(each.features).bag_logits[0])) for each in slides]
    for index, slide in enumerate(slides):
        filler, parts = 0 if manifest.task.has_negative else labels[index], [slide]
        for other in sorted(rng.permutation(len(slides)), key=lambda other: labels[other] != filler):
            if other != index and sum(len(part.cells) for part in parts) < (
                USUAL_PATCHES if labels[other] == filler else USUAL_PATCHES // 2
            ):
                parts.append(slides[other])
        enlarged.append(_joined(parts) if len(parts) > 1 else slide)
    return enlarged


def _audited(slides: Sequence[TrialSlide], heads: Heads, manifest: Manifest, px: int, share: float) -> Screening:
    """With what an audit finds on these slides, to which it will hold others."""
    lenient = manifest.model_copy(update={"screening": Screening(px=px, share=share, miss_rate=1, score_error=1)})
    audits: list[Audit] = []
    for slide in slides:
        with suppress(NoShortcutError):
            audits.append(slide.shortcut(heads, lenient).audit())
    miss_rate = sum(audit.misses for audit in audits) / max(1, sum(audit.sampled for audit in audits))
    return Screening(
        px=px,
        share=share,
        miss_rate=min(max(miss_rate, LEAST_MISSES), MOST_MISSES),
        score_error=max(sum(audit.score_error for audit in audits) / max(1, len(audits)), LEAST_SCORE_ERROR),
    )


def _trial(slides: Sequence[TrialSlide], heads: Heads, manifest: Manifest) -> Trial:
    calibration, same, shares = manifest.calibration, 0, []
    errors: list[float] = []
    deadline = time.monotonic() + SHARE_S
    for slide in slides:
        if len(errors) >= FEWEST_TRIED and time.monotonic() > deadline:
            break
        whole, screened = heads.run(slide.features), slide.screened(heads, manifest)
        truth, found = (
            calibration.probabilities(each.bag_logits[0]) for each in (whole, screened.judged if screened else whole)
        )
        same += calibration.decide(truth) == calibration.decide(found)
        errors.append(np.abs(found - truth).max())
        cold = ~(manifest.task.has_negative & (whole.patch_scores.max(axis=1) >= HOT))
        shares.append(screened.exact[cold].mean() if screened else 1)
    return Trial(slides=len(errors), same_labels=same, probability_error=max(errors), encoded_share=np.mean(shares))


def failure(trial: Trial) -> str:
    """Empty if it passed."""
    if trial.same_labels < trial.slides:
        return f"it changed the label of {trial.slides - trial.same_labels} of {trial.slides} held-out slides"
    if trial.probability_error > TOLERANCE:
        return f"it moved a held-out slide's probability by {trial.probability_error:.3f}, over {TOLERANCE}"
    if trial.encoded_share > MOST_ENCODED:
        return f"{trial.encoded_share:.0%} of the held-out patches still had to be encoded"
    return ""


def settle(slides: Sequence[TrialSlide], heads: Heads, manifest: Manifest, px: int) -> Screening:
    """The smallest share that passes, or else the last that was worth trying, with its failed trial."""
    for share in SHARES:
        screening = _audited(slides, heads, manifest, px, share)
        trial = _trial(slides, heads, manifest.model_copy(update={"screening": screening}))
        if not failure(trial) or trial.encoded_share > MOST_ENCODED:
            break
    return screening.model_copy(update={"trial": trial})
