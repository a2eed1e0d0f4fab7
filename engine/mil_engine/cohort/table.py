"""A spreadsheet as text cells, and finding its header row."""

import csv
import io
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

from python_calamine import CalamineError

from mil_engine.cohort.workbook import WORKBOOKS, Rows, header_key, read_workbook
from mil_engine.core import limits
from mil_engine.core.errors import CohortError, first_line

SEPARATORS = ",;\t|"
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252"]
HEADER_WITHIN = 50
KEPT_AS_TEXT = re.compile(r"^'(?=[=+\-@])")  # as in the sheets that we write, where it stops a formula


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]
    """Keys as `header_key` gives them; `1`, `2`, ... where the sheet has no header."""
    rows: list[tuple[int, list[str]]]
    """Each with its number in the sheet, and a cell for each header."""
    first_row: list[str]
    """The headers as they are written, or else the first row's cells."""
    has_header: bool = True

    def name(self, at: int) -> str:
        """For a message."""
        return self.first_row[at] if self.has_header and self.header[at] else str(at + 1)

    def column(self, names: Iterable[str]) -> int | None:
        """The position of the first of `names` that is a header, or the number of a column without one."""
        for key in map(header_key, names):
            if key.isdigit() and self.header[int(key) - 1 : int(key)] == [""]:
                return int(key) - 1
            if self.header.count(key) > 1:
                raise CohortError(
                    f"{self.path}: two columns are called {self.name(self.header.index(key))}; rename one"
                )
            if key in self.header:
                return self.header.index(key)
        return None


def _readings(path: Path, tab: str | None) -> dict[str, Rows]:
    """The ways to read the file: each visible tab of a workbook, or the text under each separator."""
    if path.suffix.lower() in WORKBOOKS:
        return read_workbook(path, tab)
    import charset_normalizer

    text = charset_normalizer.from_path(path, cp_isolation=ENCODINGS, threshold=1).best()
    if text is None:
        raise CohortError(f"{path}: not a text table; save it as CSV (UTF-8) or xlsx")
    return {
        separator: list(csv.reader(io.StringIO(str(text), newline=""), delimiter=separator, skipinitialspace=True))
        for separator in SEPARATORS
    }


def read_table(path: Path, known_headers: Collection[str], tab: str | None = None) -> Table:
    """The header is the early row that holds the most of `known_headers`; rows above it are titles."""
    if not path.is_file():
        raise CohortError(f"{path}: no such file; check the path")
    if path.stat().st_size > limits.SHEET_BYTES:
        raise CohortError(f"{path}: over the limit of {limits.SHEET_BYTES // 10**6} MB for a sheet; check the path")
    try:
        names, readings = list(found := _readings(path, tab)), list(found.values())
    except (csv.Error, CalamineError, BadZipFile, KeyError, ParseError) as error:
        raise CohortError(f"{path}: not a readable table ({first_line(error)}); save it as CSV or xlsx") from error
    known = set(map(header_key, known_headers))
    candidates = [
        (len(known & set(map(header_key, row))), sum(map(bool, row)), -number, which)
        for which, rows in enumerate(readings)
        for number, row in enumerate(rows[:HEADER_WITHIN])
    ]
    if not candidates:
        raise CohortError(f"{path}: the sheet is empty")
    matches, _, negated, which = max(candidates, key=lambda each: (*each[:3], -each[3]))
    fitting = {names[number]: None for count, cells, _, number in candidates if count >= min(matches, 2) and cells >= 2}
    if path.suffix.lower() in WORKBOOKS and len(fitting) > 1:
        raise CohortError(f"{path}: the tabs {' and '.join(fitting)} could each be the table; give --sheet")
    rows, at = readings[which], -negated
    if len(rows) > limits.SHEET_ROWS:
        raise CohortError(f"{path}: over the limit of {limits.SHEET_ROWS:,} rows")
    header = [header_key(cell) if matches else str(index + 1) for index, cell in enumerate(rows[at])]
    body: list[tuple[int, list[str]]] = []
    for number, row in enumerate(rows, 1):
        cells = [KEPT_AS_TEXT.sub("", " ".join(cell.split())) for cell in row] + [""] * len(header)
        if not matches and not body and sum(map(bool, cells)) < 2:
            continue  # a title
        if (number > at + 1 or not matches) and any(cells) and list(map(header_key, row)) != header:
            if any(cell and not cell.startswith("#") for cell in cells[len(header) :]):
                raise CohortError(
                    f"{path}, row {number}: more cells than the header has; quote text that holds a separator"
                )
            body.append((number, cells[: len(header)]))
    return Table(path, header, body, [" ".join(cell.split()) for cell in rows[at]], bool(matches))
