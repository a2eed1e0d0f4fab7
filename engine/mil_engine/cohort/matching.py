"""Finding each row's file, also among files of one name."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile

from mil_engine.cohort.columns import key
from mil_engine.cohort.rows import Row, path_parts
from mil_engine.core.errors import CohortError
from mil_engine.inputs.features.bag import Origin
from mil_engine.inputs.source import NUMBER, Source, strip_suffixes

log = logging.getLogger(__name__)


def some(names: Sequence[str]) -> str:
    return "; ".join(names[:5]) + (f"; and {len(names) - 5} more" if len(names) > 5 else "")


def _origin(source: Source) -> Origin | None:
    from mil_engine.inputs.features.files import origin_of

    return origin_of(source.path)


def _slide_path(source: Source) -> str:
    return origin.place if source.is_features and (origin := _origin(source)) else source.place


def row_folders(row: Row) -> list[str]:
    """The nearest first."""
    return [*map(key, path_parts(row.path))][-2::-1]


def _slide_parts(source: Source, name: str) -> list[str]:
    found = [*map(key, path_parts(_slide_path(source)))]
    return found if key(strip_suffixes(found[-1])) == key(name) else found[:-1]  # a DICOM series has its folder's name


def slide_folders(source: Source) -> list[str]:
    """The nearest first."""
    return _slide_parts(source, source.name)[-2::-1]


def likeness(row: Row, source: Source) -> tuple[int, bool]:
    """How many folders they share, counted from the file, and whether the suffix is the same."""
    found = _slide_parts(source, row.name)
    shared = sum(takewhile(bool, map(str.__eq__, row_folders(row), found[-2::-1])))
    return shared, [key(path_parts(row.path)[-1])] == found[-1:]


def _best_match(row: Row, candidates: list[Source]) -> Source | None:
    """Among files of the row's name. None if none fits better than the others."""
    if len(candidates) < 2:
        return next(iter(candidates), None)
    fits = [likeness(row, source) for source in candidates]
    return candidates[fits.index(max(fits))] if fits.count(max(fits)) == 1 else None


def _chosen(row: Row, candidates: list[Source]) -> Source:
    if not (best := _best_match(row, candidates)):
        names = some([f"{source.slide_id} from {_slide_path(source)}" for source in candidates])
        raise CohortError(f"{row.where}: {row.path} could be {names}; write its path in the sheet, or delete one file")
    return best


def match_files(rows: Sequence[Row], sources: Sequence[Source]) -> list[tuple[Row, Source]]:
    """Each row with its file. An unlabelled row may lack one; a file without a row is not used."""
    by_name = defaultdict(list)
    for source in sources:
        origin = _origin(source) if source.is_features and NUMBER.search(source.name) else None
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
