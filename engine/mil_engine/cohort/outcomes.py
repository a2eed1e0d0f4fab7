"""Outcomes that are no classes: a score, or a time to an event that some patients have not had yet."""

import math
import re
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from mil_engine.cohort.columns import key
from mil_engine.cohort.labels import cell_value, label_text, require_value
from mil_engine.core.errors import CohortError
from mil_engine.model.task import Outcome

HAPPENED = {"1", "true", "yes", "event", "dead", "died", "deceased", "1:deceased"}
CENSORED = {"0", "false", "no", "censored", "alive", "living", "0:living"}
THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")


class Observed(NamedTuple):
    outcome: Outcome
    value: float
    """The score, or the time of the event or of the last follow-up."""
    event: bool = True
    is_open: bool = False
    """Censored so early that its class is a guess."""


def read_number(cell: str, where: str) -> float | None:
    require_value(cell, where)
    if not cell_value(cell):
        return None
    if THOUSANDS.fullmatch(cell):
        raise CohortError(
            f"{where}: the comma in {cell} could mark decimals or thousands; write it with a point, or none"
        )
    try:
        number = float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise CohortError(f"{where}: {cell} is not a number; mend it, or leave the cell empty")
    return number


def require_plain_numbers(cells: Sequence[str], where: str) -> None:
    """Among whole numbers in the hundreds, 1.250 is likely a thousand and more."""
    pointed = [cell for cell in cells if "." in cell]
    if (
        pointed
        and all(THOUSANDS.fullmatch(cell.replace(".", ",")) for cell in pointed)
        and any(re.fullmatch(r"\d{3}", c) for c in cells)
    ):
        raise CohortError(
            f"{where}: the point in {pointed[0]} may mark thousands; write the numbers without such marks"
        )


def read_survival(time_cell: str, event_cell: str, event_header: str, where: str) -> tuple[float, bool] | None:
    require_value(event_cell, where)
    time, said = read_number(time_cell, where), key(label_text(cell_value(event_cell)))
    if time is None or not said:
        return None
    if time < 0:
        raise CohortError(f"{where}: the time {time_cell} is negative; mend it, or leave the cell empty")
    if said not in HAPPENED | CENSORED:
        raise CohortError(f"{where}: the event is {event_cell}; write 1 where it happened, and 0 where it has not yet")
    if re.search("cens|alive|living|free|surviv(ed|or|ing|al$)", key(event_header)) and said in (
        "0",
        "1",
        "true",
        "false",
        "yes",
        "no",
    ):
        raise CohortError(
            f"{where}: in a column called {event_header}, 1 may mean that there was no event; give a column called "
            "event, with 1 where it happened"
        )
    return time, said in HAPPENED


def at_horizon(time: float, event: bool, horizon: float) -> str:
    """Its class. A patient who was censored earlier has none."""
    if event and time <= horizon:
        return f"event by {horizon:g}"
    return f"no event by {horizon:g}" if time >= horizon else ""


def dividing_value(known: Sequence[Observed]) -> float:
    """The networks learn two classes. This parts them as evenly as the censoring allows."""
    if known[0].outcome.kind == "score":
        middle, values = median(each.value for each in known), {each.value for each in known}
        return middle if middle < max(values) else max(values - {middle}, default=middle)
    events, best = 0, (0, 0.0)
    for count, each in enumerate(sorted(known, key=lambda each: each.value), 1):
        events += each.event
        best = max(best, (min(events, len(known) - count), each.value))
    return best[1]


def with_class(observed: Observed, dividing: float) -> tuple[str, Observed]:
    low, high = observed.outcome.classes
    if observed.outcome.kind == "score":
        return high if observed.value > dividing else low, observed
    is_early = observed.value <= dividing
    return high if is_early and observed.event else low, observed._replace(is_open=is_early and not observed.event)
