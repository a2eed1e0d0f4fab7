"""Finding each row's file, also among files of one name."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile

from mil_engine.core.errors import CohortError
from mil_engine.inputs.features.files import origin_of
from mil_engine.inputs.register import NUMBER
from mil_engine.inputs.source import Source, strip_suffixes
from mil_train.cohort.columns import key
from mil_train.cohort.sheet import Row, path_parts

log = logging.getLogger(__name__)


def some(names: Sequence[str]) -> str:
    return "; ".join(names[:5]) + (f"; and {len(names) - 5} more" if len(names) > 5 else "")


def _slide_path(source: Source) -> str:
    return origin.place if source.is_features and (origin := origin_of(source.path)) else source.place


def _likeness(row: Row, source: Source) -> tuple[int, bool]:
    """How many folders they share, counted from the file, and whether the suffix is the same."""
    said, found = ([*map(key, path_parts(path))] for path in (row.path, _slide_path(source)))
    if key(strip_suffixes(found[-1])) != key(row.name):  # a DICOM series has its folder's name
        found.pop()
    shared = sum(takewhile(bool, map(str.__eq__, said[-2::-1], found[-2::-1])))
    return shared, said[-1] == found[-1]


def _chosen(row: Row, candidates: list[Source]) -> Source:
    if len(candidates) == 1:
        return candidates[0]
    likeness = [_likeness(row, source) for source in candidates]
    if likeness.count(max(likeness)) > 1:
        names = some([f"{source.slide_id} from {_slide_path(source)}" for source in candidates])
        raise CohortError(f"{row.where}: {row.path} could be {names}; write its path in the sheet, or delete one file")
    return candidates[likeness.index(max(likeness))]


def match_files(rows: Sequence[Row], sources: Sequence[Source]) -> list[tuple[Row, Source]]:
    """Each row with its file. An unlabelled row may lack one; a file without a row is not used."""
    by_name = defaultdict(list)
    for source in sources:
        origin = origin_of(source.path) if source.is_features and NUMBER.search(source.name) else None
        for name in {key(source.name), key(origin.name if origin else source.name)}:
            by_name[name].append(source)
    missing = [row for row in rows if key(row.name) not in by_name]
    if labelled := [f"{row.slide_id} ({row.where})" for row in missing if row.label]:
        raise CohortError(f"no file for the labelled slide {some(labelled)}; add the file or delete the row")
    if missing:
        log.warning("Leaving out unlabelled slides that have no file: %s", some([row.slide_id for row in missing]))
    matched: dict[Source, Row] = {}
    for row in (row for row in rows if key(row.name) in by_name):
        source = _chosen(row, by_name[key(row.name)])
        if (first := matched.setdefault(source, row)) is not row:
            raise CohortError(
                f"{source.path} is the file of {first.where} and of {row.where}; add the other, or delete a row"
            )
    return [(row, source) for source, row in matched.items()]
