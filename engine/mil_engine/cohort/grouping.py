"""Which slides make a case at the scanner: by a sheet, by their folder, or by a pattern in their names."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from mil_engine.cohort.columns import key, patient_key
from mil_engine.cohort.matching import best_match, likeness
from mil_engine.cohort.sheet import read_cases
from mil_engine.core.errors import UsageError
from mil_engine.core.records import Record
from mil_engine.inputs.source import Source


@dataclass
class Group:
    case_id: str
    slides: list[Source] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    """Slides that the sheet lists, and that are not there or cannot be told from another of their name."""
    is_stray: bool = False
    """One slide that the rule gives no case."""


class Grouping(Record):
    """One of the three is set, or none."""

    sheet: Path | None = None
    by_folder: bool = False
    pattern: str | None = None

    def __bool__(self) -> bool:
        return bool(self.sheet or self.by_folder or self.pattern)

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

    def groups(self, slides: Sequence[Source]) -> list[Group]:
        if self.sheet:
            groups = _by_sheet(self.sheet, slides)
        else:
            groups = _by_pattern(re.compile(self.pattern), slides) if self.pattern else _by_folder(slides)
        placed = {slide for group in groups for slide in group.slides}
        return groups + [Group(slide.slide_id, [slide], is_stray=True) for slide in slides if slide not in placed]


def _by_sheet(sheet: Path, slides: Sequence[Source]) -> list[Group]:
    by_name = defaultdict(list)
    for slide in slides:
        by_name[key(slide.name)].append(slide)
    groups: dict[str, Group] = {}
    for row in read_cases(sheet):
        group = groups.setdefault(patient_key(row.case_id), Group(row.case_id))
        # Where rows share a name, a slide from another folder must not stand in for one that is missing.
        candidates = [each for each in by_name[key(row.name)] if row.slide_id == row.name or likeness(row, each)[0]]
        if found := best_match(row, candidates):
            group.slides.append(found)
        else:
            group.missing.append(row.slide_id)
    return list(groups.values())


def _by_pattern(pattern: re.Pattern[str], slides: Sequence[Source]) -> list[Group]:
    groups: dict[str, Group] = {}
    for slide in slides:
        if (match := pattern.search(slide.name)) and (name := match[1 if pattern.groups else 0]):
            groups.setdefault(key(name), Group(name)).slides.append(slide)
    return list(groups.values())


def _by_folder(slides: Sequence[Source]) -> list[Group]:
    folders = defaultdict(list)
    for slide in (slide for slide in slides if slide.path.is_absolute()):  # a result of format 1 has no path
        parent = slide.path.parent
        is_own = parent.name == slide.name and not slide.path.name.startswith(slide.name)  # as a DICOM series has
        folders[parent.parent if is_own else parent].append(slide)
    names = Counter(folder.name for folder in folders)
    return [Group(folder.name if names[folder.name] == 1 else str(folder), those) for folder, those in folders.items()]
