"""The user's slides on which export fits int8, and those on which it checks the reduced precisions."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mil_engine.core.errors import UsageError
from mil_engine.inputs.discover import find_slides
from mil_engine.inputs.source import Source
from mil_train.provenance import Provenance

log = logging.getLogger(__name__)

MOST_FITTED, MOST_HELD_OUT, HELD_OUT_PATCHES = 24, 8, 128


@dataclass(frozen=True)
class CheckedSlides:
    sources: Sequence[Source]
    patches: int | None = None
    """At most, of each slide. None takes all."""


@dataclass(frozen=True)
class ExportSlides:
    checked: CheckedSlides | None = None
    """Those that the user named for the check."""
    fitted: Sequence[Source] = ()
    """Empty if there is to be no int8."""
    held_out: CheckedSlides | None = None
    """From the fit, to check int8 on where the user named none."""


def _slides_of_run(model: Path) -> list[Source]:
    noted = Provenance.load(model.parent)
    present = [path for path in noted.slides if path.exists()] if noted else []
    return find_slides(present) if present else []


def choose_slides(
    model: Path, to_fit: Path | None, to_check: Path | None, wants_int8: bool, requires_int8: bool
) -> ExportSlides:
    checked = CheckedSlides(find_slides([to_check])) if to_check else None
    if not wants_int8:
        return ExportSlides(checked)
    taken = {source.slide_id for source in checked.sources} if checked else set()
    found = [
        each for each in (find_slides([to_fit]) if to_fit else _slides_of_run(model)) if each.slide_id not in taken
    ]
    found = [found[index] for index in np.random.default_rng(0).permutation(len(found))]
    held_out = [] if checked else found[1::2][:MOST_HELD_OUT]
    fitted = [source for source in found if source not in held_out][:MOST_FITTED]
    if fitted and (checked or held_out):
        return ExportSlides(checked, fitted, CheckedSlides(held_out, HELD_OUT_PATCHES))
    advice = "int8 needs slides to calibrate on and others to check on; give --calibrate at least two different ones"
    if requires_int8:
        raise UsageError(advice)
    log.info("A CPU would score faster in int8. %s", advice)
    return ExportSlides(checked)
