"""From the heads' outputs to a label, and the reasons to doubt it. Scoring, training and `--adapt` all ask here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mil_engine.backends.base import HeadOutputs
from mil_engine.core.arrays import Floats
from mil_engine.core.errors import BackendError, InputError
from mil_engine.inputs.features.bag import Bag, Layout
from mil_engine.model.bundle import Manifest
from mil_engine.model.checked import background, log_odds
from mil_engine.model.rules import Rules
from mil_engine.scoring.result import Quality


def require_fit(bag: Bag, manifest: Manifest) -> list[str]:
    """Refuse a feature file that the model cannot judge. Returns doubts about one that cannot be told."""
    recipe, width = manifest.recipe, len(manifest.summary.mean)
    remedy = "score the slide itself, or extract it with `--encoder` set to this bundle"
    if bag.features.shape[1] != width:
        raise InputError(f"it has {bag.features.shape[1]} features a patch, and the model takes {width}; {remedy}")
    if recipe and bag.recipe and bag.recipe != recipe:
        raise InputError(
            f"its features are of another recipe than the model's ({bag.recipe.differences(recipe)}); {remedy}"
        )
    if differences := bag.peer.differences(manifest.peer):
        raise InputError(f"its features are of another recipe than the model's ({differences}); extract them alike")
    if recipe and bag.peer.has_other_size(recipe):
        raise InputError(f"its patches are {bag.peer.patch_um:g} µm, and the model's {recipe.patch_um:g} µm; {remedy}")
    if recipe and not bag.recipe and not manifest.recipe_stated:
        return ["the file states no recipe, so its features may not be the model's kind"]
    if bag.recipe and not recipe:
        return ["the model's recipe is unknown, so these features may not be its kind"]
    return []


def require_finite(*outputs: Floats) -> None:
    if not all(np.isfinite(values).all() for values in outputs):
        raise BackendError("the model gave NaN or infinity; try --precision fp32")


@dataclass(frozen=True)
class Measures:
    """All that a slide's label and its reasons for review follow from."""

    logits: NDArray[Any]
    """[classes], before the calibration."""
    patches: int
    distance: float
    background: Floats
    stain_depth: Floats | None


def slide_logits(rules: Rules, heads: HeadOutputs, layout: Layout | None) -> Floats:
    """[classes]: the heads' own, which go by a lesion's share, with the evidence of the slide's peak."""
    if not rules.peaks:
        return np.asarray(heads.bag_logits[0])
    neighbours = layout.neighbours if layout else None
    return rules.peaks.added(heads.bag_logits[0], log_odds(heads.patch_scores), neighbours)


@dataclass(frozen=True)
class StandIns:
    """What to allow for in a bag where some patches stand in for others."""

    worth: float
    """In distinct patches."""
    patch_scores: Floats
    """With a guess for each stand-in. The stand-ins' own scores lie together by chance, and would make false peaks."""


def measure(
    rules: Rules,
    heads: HeadOutputs,
    layout: Layout | None,
    stain_depth: Floats | None,
    stand_ins: StandIns | None = None,
) -> Measures:
    require_finite(*vars(heads).values())
    patches = len(heads.patch_scores)
    bag = stand_ins or StandIns(patches, heads.patch_scores)
    logits = slide_logits(rules, replace(heads, patch_scores=bag.patch_scores), layout)
    distance = rules.summary.distance(heads.feature_mean, bag.worth)
    return Measures(logits, patches, distance, background(heads.patch_scores), stain_depth)


def own_doubts(doubts: Sequence[str], damaged: int) -> list[str]:
    """The reasons that lie in the slide, whichever the model."""
    return [*doubts, *[f"{damaged} damaged patches were left out"] * bool(damaged)]


def review_reasons(rules: Rules, slide: Measures, own: Sequence[str]) -> list[str]:
    """Why a person must look at the slide, beginning with its `own_doubts`. Empty if nobody need."""
    reasons = list(own)
    if slide.distance > rules.summary.limit:
        reasons.append("unlike the training slides (another stain or organ, or blur)")
    if rules.checked:
        reasons += rules.checked.doubts(slide.patches, slide.background, slide.stain_depth)
    return reasons + rules.calibration.doubts(rules.calibration.probabilities(slide.logits))


def judge(
    rules: Rules, slide: Measures, own: Sequence[str], marks_share: float | None = None, damaged: int = 0
) -> tuple[str, dict[str, float], Quality]:
    """The label, the probabilities and the quality."""
    calibration, classes, reasons = rules.calibration, rules.task.classes, review_reasons(rules, slide, own)
    probabilities = calibration.probabilities(slide.logits)
    quality = Quality(
        needs_review=bool(reasons),
        reasons=reasons,
        distance=slide.distance,
        background=slide.background.tolist(),
        stain_depth=None if slide.stain_depth is None else slide.stain_depth.tolist(),
        distance_limit=rules.summary.limit,
        marks_share=marks_share,
        damaged_patches=damaged,
    )
    return classes[calibration.decide(probabilities)], dict(zip(classes, probabilities.tolist(), strict=True)), quality
