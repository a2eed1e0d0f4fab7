"""Which case a slide is of at the scanner: by a sheet, by its folder, or by a pattern in its name."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

from mil_engine.cohort.columns import key, patient_key
from mil_engine.cohort.matching import likeness, row_folders, slide_folders
from mil_engine.cohort.rows import Row
from mil_engine.cohort.sheet import read_cases
from mil_engine.core.errors import UsageError
from mil_engine.core.records import Record
from mil_engine.inputs.source import Source, as_text


class Grouping(Record):
    """One of the three is set, or none."""

    sheet: Path | None = None
    by_folder: bool = False
    pattern: str | None = None

    def __bool__(self) -> bool:
        return bool(self.sheet or self.by_folder or self.pattern)

    @property
    def way(self) -> str:
        """Cases of two ways have nothing to do with each other, whatever their names."""
        return "sheet" if self.sheet else "folder" if self.by_folder else self.pattern or ""

    def checked(self) -> Self:
        """A fault should show before any slide is scored."""
        if sum(map(bool, (self.sheet, self.by_folder, self.pattern))) > 1:
            raise UsageError("give only one of --case-sheet, --case-folder and --case-pattern")
        try:
            re.compile(self.pattern or "")
        except re.error as error:
            raise UsageError(f"--case-pattern is not a regular expression: {error}") from error
        if self.sheet:
            read_cases(self.sheet)
        return self.model_copy(update={"sheet": self.sheet and self.sheet.absolute()})


class Filing(NamedTuple):
    """Where a slide is filed."""

    case: str
    """Its name, in the one spelling by which cases are compared."""
    name: str
    folder: str = ""
    """Two folders of one name are two cases."""
    row: str = ""
    """The slide's id in the sheet."""
    fit: int = 0
    """How many of that row's folders it lies in. A row means the slides that fit it best."""


class Filer:
    """It reads the sheet once. `scanned` are the folders that were scanned; the first that holds a slide counts."""

    def __init__(self, grouping: Grouping, scanned: Sequence[Path]) -> None:
        self._grouping, self.way = grouping, grouping.way
        self._ranks = {Path(as_text(path)).parts: rank for rank, path in enumerate(scanned)}
        self._rows: dict[str, dict[str, list[Row]]] = defaultdict(dict)
        """By the slide's name, and then by its folder."""
        self.listed: dict[str, list[str]] = {}
        """For each case of the sheet, its name and then its rows."""
        self.rows = read_cases(grouping.sheet) if grouping.sheet else []
        for row in self.rows:
            self._rows[key(row.name)].setdefault("".join(row_folders(row)[:1]), []).append(row)
            self.listed.setdefault(patient_key(row.case_id), [row.case_id]).append(row.slide_id)

    def file(self, slide: Source) -> Filing | None:
        if self._grouping.sheet:
            return self._by_sheet(slide)
        if pattern := self._grouping.pattern:
            name = (match := re.search(pattern, slide.name)) and match[1 if match.re.groups else 0]
            return Filing(key(name), name) if name else None
        return self._by_folder(slide) if self._grouping.by_folder else None

    def _by_sheet(self, slide: Source) -> Filing | None:
        if not (by_folder := self._rows.get(key(slide.name))):
            return None
        # Where rows share a name, a slide from another folder must not stand in for one that is missing.
        folder = "".join(slide_folders(slide)[:1]) if len(by_folder) > 1 else next(iter(by_folder))
        fits = [likeness(row, slide) for row in by_folder.get(folder, ())]
        if not fits or fits.count(best := max(fits)) > 1:
            return None
        row = by_folder[folder][fits.index(best)]
        case = patient_key(row.case_id)
        return Filing(case, self.listed[case][0], row=row.slide_id, fit=best[0])

    def _by_folder(self, slide: Source) -> Filing | None:
        """A slide that was named alone, outside the scanned folders, is of the folder that it lies in."""
        parts = slide.path.parts
        holders = [(self._ranks[parts[:count]], count) for count in range(len(parts)) if parts[:count] in self._ranks]
        is_series = slide.path.parent.name == slide.name and not slide.path.name.startswith(slide.name)
        depth = min(holders)[1] if holders else len(parts) - 2 - is_series
        if not 0 < depth < len(parts) - 1:
            return None
        return Filing(parts[depth], parts[depth], str(Path(*parts[: depth + 1])))
