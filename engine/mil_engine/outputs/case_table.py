"""`cases.csv`: an answer for each case of a results folder."""

import csv
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

from mil_engine.cohort.grouping import Grouping
from mil_engine.core.errors import MilError, UsageError
from mil_engine.core.records import Record
from mil_engine.core.storage import require_version, write_text
from mil_engine.inputs.features.discover import inputs_around
from mil_engine.model.task import Task
from mil_engine.outputs.text import sheet_text
from mil_engine.outputs.whereabouts import locate
from mil_engine.scoring.cases import Case, judge_case
from mil_engine.scoring.result import Result

FORMAT_VERSION = 1
CASES, RULE = "cases.csv", ".cases.json"
COLUMNS = ["case_id", "label", "answer", "needs_review", "reasons", "slides", "not_scored", "slide_ids"]


def _require_ours(folder: Path) -> None:
    path = folder / CASES
    with suppress(FileNotFoundError, PermissionError), path.open(encoding="utf-8-sig", errors="replace") as file:
        if [name for name in next(csv.reader(file), COLUMNS) if not name.startswith("probability_")] != COLUMNS:
            raise UsageError(f"{path} is not as SlideMIL wrote it; move it away, or choose another --out")


class CaseTable(Record):
    """It is stored in the folder, so that whatever adds a result there keeps `cases.csv` true."""

    format_version: int = FORMAT_VERSION
    grouping: Grouping
    task: Task
    inputs: list[Path]
    """Where slides that have no result yet may lie."""

    @classmethod
    def stored(cls, folder: Path) -> Self | None:
        try:
            content = json.loads((folder / RULE).read_bytes())
            require_version(content["format_version"], FORMAT_VERSION, folder / RULE, UsageError)
            return cls.model_validate(content)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{folder / RULE}: damaged; delete it, and give the case option again") from error

    @classmethod
    def keep(cls, folder: Path, grouping: Grouping, task: Task, inputs: Iterable[Path]) -> None:
        """From now on the folder has a `cases.csv`. An empty `grouping` leaves it the one it has, or none."""
        earlier = cls.stored(folder)
        if chosen := grouping.checked() or (earlier and earlier.grouping):
            _require_ours(folder)
            places = {*(earlier.inputs if earlier else ()), *(path.absolute() for path in inputs)}
            write_text(folder / RULE, cls(grouping=chosen, task=task, inputs=sorted(places)).model_dump_json())

    def cases(self, results: Sequence[Result]) -> list[Case]:
        slides = locate(results, inputs_around(self.inputs))
        groups, cases = self.grouping.groups(list(slides)), []
        scored = [[result for slide in group.slides if (result := slides[slide])] for group in groups]
        filed = Counter(content for those in scored for content in {each.content_hash for each in those if each.label})
        for group, those in zip(groups, scored, strict=True):
            missing = [*(slide.slide_id for slide in group.slides if not slides[slide]), *group.missing]
            distinct = {result.content_hash or result.slide_id: result for result in those}
            case = judge_case(group.case_id, list(distinct.values()), missing, self.task)
            if twice := [each.slide_id for each in case.scored if each.content_hash and filed[each.content_hash] > 1]:
                case = replace(case, reasons=[f"also filed under another case: {', '.join(twice)}", *case.reasons])
            if not group.is_stray:
                cases.append(case)
            elif those:
                cases.append(replace(case, label=None, reasons=["this slide is of no known case", *case.reasons]))
        return sorted(cases, key=lambda case: case.case_id)

    def write(self, folder: Path, results: Sequence[Result]) -> None:
        _require_ours(folder)
        try:
            cases = self.cases(results)
        except MilError:
            (folder / CASES).unlink(missing_ok=True)  # or it would go on giving answers that new slides have overturned
            raise
        rows: list[list[object]] = [[*COLUMNS, *(f"probability_{name}" for name in self.task.classes)]]
        rows += [
            [
                *(case.case_id, case.label, case.answer, bool(case.reasons), "; ".join(case.reasons)),
                *(len(case.scored) + len(case.unscored), len(case.unscored)),
                "; ".join(sorted([*(result.slide_id for result in case.scored), *case.unscored])),
                *(case.probabilities.get(name) if case.label else None for name in self.task.classes),
            ]
            for case in cases
        ]
        write_text(folder / CASES, sheet_text(rows))
