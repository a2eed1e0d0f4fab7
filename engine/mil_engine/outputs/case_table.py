"""`cases.csv`: an answer for each case of a results folder."""

import csv
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

from mil_engine.cohort.grouping import Grouping
from mil_engine.core.errors import UsageError
from mil_engine.core.records import Record
from mil_engine.core.storage import require_version, write_text
from mil_engine.inputs.features.discover import inputs_around
from mil_engine.inputs.register import NUMBER
from mil_engine.inputs.source import Source
from mil_engine.model.task import Task
from mil_engine.outputs.text import sheet_text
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

    def _waiting(self, results: Sequence[Result]) -> Iterator[Source]:
        """A slide that was moved since it was scored is known by its content."""
        places = {(result.source, NUMBER.sub("", result.slide_id)) for result in results}
        names, contents = {name for _, name in places}, {result.content_hash for result in results}
        for source in inputs_around(self.inputs):
            name = NUMBER.sub("", source.name)
            if (source.place, name) not in places and not (name in names and source.content() in contents):
                yield replace(source.absolute(), slide_id=source.name)

    def cases(self, results: Sequence[Result]) -> list[Case]:
        scored = {
            Source(
                result.slide_id, Path(result.source or result.slide_id), name=NUMBER.sub("", result.slide_id)
            ): result
            for result in results
        }
        waiting = [source for source in self._waiting(results) if source not in scored]
        cases = []
        for group in self.grouping.groups([*scored, *waiting]):
            those = [scored[slide] for slide in group.slides if slide in scored]
            missing = [*(slide.slide_id for slide in group.slides if slide not in scored), *group.missing]
            case = judge_case(group.case_id, those, missing, self.task)
            if not group.is_stray:
                cases.append(case)
            elif those:
                reasons = ["the sheet or pattern gives this slide no case", *case.reasons]
                cases.append(replace(case, label=None, reasons=reasons))
        return sorted(cases, key=lambda case: case.case_id)

    def write(self, folder: Path, results: Sequence[Result]) -> None:
        _require_ours(folder)
        rows: list[list[object]] = [[*COLUMNS, *(f"probability_{name}" for name in self.task.classes)]]
        rows += [
            [
                *(case.case_id, case.label, case.answer, bool(case.reasons), "; ".join(case.reasons)),
                *(len(case.scored) + len(case.unscored), len(case.unscored)),
                "; ".join(sorted([*(result.slide_id for result in case.scored), *case.unscored])),
                *(case.probabilities.get(name) if case.label else None for name in self.task.classes),
            ]
            for case in self.cases(results)
        ]
        write_text(folder / CASES, sheet_text(rows))
