"""What a sheet's label cells mean: a class, no label yet, or something that the user must explain."""

import re
from collections.abc import Mapping
from itertools import combinations

from mil_engine.cohort.columns import key
from mil_engine.cohort.workbook import NO_VALUE
from mil_engine.core.errors import CohortError, UsageError

# Spreadsheets and R write these for an empty cell. `None` is not among them: it can be a class.
MISSING = {"na", "n/a", "#n/a", "nan", "null", "-", "?"}
ERROR = re.compile(r"#[¡¿]?[\w/]+[!?]|err:\d+|#{3,}|=\w+\(.*\)")  # a spreadsheet's, in any language
PLACEHOLDER = re.compile(r"\[.*\]|.*\?|unk(nown)?|pending|exclu\w+|missing|unlabell?ed|tb[acd]|to ?do")
SHORTEST_WORD = 5  # shorter ones differ by a letter on purpose


def cell_value(cell: str) -> str:
    return "" if key(cell) in MISSING else cell


def require_value(cell: str, where: str) -> None:
    if cell == NO_VALUE:
        raise CohortError(f"{where}: a formula has no stored value; open the workbook in a spreadsheet, and save it")
    if ERROR.fullmatch(key(cell)):
        raise CohortError(f"{where}: {cell} is a spreadsheet's error or formula, in place of a value; mend that cell")


def label_text(cell: str) -> str:
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", cell.strip())


def _is_respelt(one: str, other: str) -> bool:
    """`tumour` or `tumors` for `tumor`, and `non-tumor` for `non tumor`; not `atypical` for `typical`."""
    short, long = sorted(
        (re.findall(r"[^\s_-]+|-$", each) for each in (one, other)), key=lambda words: len("".join(words))
    )
    if "".join(short) == "".join(long):
        return any(map(str.isalpha, one))
    differing = [pair for pair in zip(short, long, strict=False) if pair[0] != pair[1]]
    if len(short) != len(long) or len(differing) != 1:
        return False
    word, longer = differing[0]
    places = [*range(1, len(longer) - 1), *[len(longer) - 1] * longer.endswith("s")]
    return (
        len(word) >= SHORTEST_WORD
        and longer.isalpha()
        and not longer.endswith("ii")
        and any(longer[:at] + longer[at + 1 :] == word for at in places)
    )


def meanings(cells: Mapping[str, str], stated: tuple[str, ...]) -> dict[str, str]:
    """From each distinct cell, with where it first stands, to its class; empty for none. `stated` holds `OLD=NEW`."""
    if faulty := [each for each in stated if "=" not in each]:
        raise UsageError(f"--label-as {faulty[0]}: write OLD=NEW, or OLD= for no label")
    said = {key(label_text(old)): label_text(new) for old, _, new in (each.rpartition("=") for each in stated)}
    has_signs = any(re.fullmatch(r"\d?\++", cell) for cell in cells)
    found, unexplained = {}, {}
    for cell, where in cells.items():
        label = label_text(cell if has_signs and cell == "-" else cell_value(cell))
        found[cell] = said.get(key(label_text(cell)), label)
        if label and key(label) not in said:
            unexplained[key(label)] = label, where
    for name, (label, where) in unexplained.items():
        require_value(label, where)
        if PLACEHOLDER.fullmatch(name):
            raise CohortError(
                f"{where}: the label {label} looks like a placeholder; delete such rows, or give --label-as '{label}=' "
                f"for no label, or --label-as '{label}={label}' for a class"
            )
    for (one, (first, _)), (other, (second, where)) in combinations(list(unexplained.items())[:200], 2):
        if _is_respelt(one, other):
            raise CohortError(
                f"{where}: the labels {first} and {second} may be one class; give --label-as '{second}={first}', "
                f"or --label-as '{second}={second}' to keep them apart"
            )
    return found
