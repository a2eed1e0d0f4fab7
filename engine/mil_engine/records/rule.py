"""`.cases.json`: how a results folder's slides make cases. Whatever adds a result there follows it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Self

from mil_engine.cohort.grouping import Grouping
from mil_engine.core.errors import UsageError
from mil_engine.core.records import Record, read_record
from mil_engine.inputs.source import Source, full_path
from mil_engine.model.task import Task
from mil_engine.records.scan import ABSENT

RULE_FILE = ".cases.json"


class CaseRule(Record):
    format_version: int = 2
    grouping: Grouping
    task: Task
    class_order: list[str] = []
    """From the lowest grade up, if the classes are grades."""
    inputs: list[Path] = []
    """The folders and files that were scanned, the first first."""

    @classmethod
    def stored(cls, folder: Path) -> Self | None:
        try:
            return read_record(cls, folder / RULE_FILE)
        except ABSENT:
            return None
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{folder / RULE_FILE}: damaged; delete it, and give the case option again") from error


def with_inputs(earlier: Iterable[Path], inputs: Iterable[Path], is_chosen: bool) -> list[Path]:
    """A folder for which the case option `is_chosen` takes the place of those inside it.

    One file stands for those of its kind beside it. Its folder is a case, and stays one when it is named later.
    """
    earlier, inputs = list(earlier), [*map(full_path, inputs)]
    cases = {path.parent for path in earlier if path.is_file() and not is_chosen}
    inputs = [path for path in inputs if path not in cases or any(each.is_dir() for each in path.iterdir())]
    folders = {path for path in inputs if path.is_dir()}
    found: dict[object, Path] = {}
    for path in (*(each for each in earlier if not (is_chosen and folders.intersection(each.parents))), *inputs):
        found[(path.parent, Source("", path).is_features) if path.is_file() else path] = path
    return list(found.values())
