"""What a run says of its own making."""

from mil_engine.model.card import sizes, thresholds
from mil_engine.validation.calibrate import MIN_SLIDES
from mil_train.training.fit import Fitted


def findings(fitted: Fitted) -> list[str]:
    """What the held-out slides decided."""
    checked, lines = fitted.checkpoint.about.checked, []
    assert checked
    lines.append(f"Sizes: {sizes(checked)}")
    lines.append(f"Thresholds: {thresholds(fitted.checkpoint.about.task, fitted.checkpoint.about.calibration)}")
    if fitted.influence:
        lines.append("Votes: " + ", ".join(f"{name} {share:.0%}" for name, share in fitted.influence.items()))
    return lines


def shortfalls(fitted: Fitted, why_few: str) -> list[str]:
    """What the cohort or its features lack, and what follows from that."""
    about, lines = fitted.checkpoint.about, []
    assert about.checked
    if not fitted.stopped_early:
        lines.append("Too few labelled patients to stop early: the schedule was fixed")
    if not about.calibration.slides:
        lines.append(
            f"Not calibrated, so every result will need review: that takes {MIN_SLIDES} held-out slides of each class. "
            + why_few
        )
    lacks = {
        "evened-out stain": not about.checked.stains,
        "twins (patches encoded again in other colours and focus)": about.model.damping and not about.checked.shifts,
    }
    if lacking := [name for name, missing in lacks.items() if missing]:
        lines.append(
            f"These features lack {' and '.join(lacking)}, so another stain or scanner can change the answers; "
            "given the slides, `mil-train extract` into a new folder adds both"
        )
    return lines
