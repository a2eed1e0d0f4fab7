"""Where each scored slide lies now. A slide that was moved or renamed belongs to the case of its new place."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from functools import lru_cache
from pathlib import Path

from mil_engine.inputs.register import NUMBER
from mil_engine.inputs.source import Source
from mil_engine.scoring.result import Result


@lru_cache(maxsize=200_000)
def _content(source: Source, changed: float) -> str:
    return source.content()


def _name(result: Result) -> str:
    return NUMBER.sub("", result.slide_id)


def _result_of(source: Source, here: Sequence[Result], by_content: dict[str, list[Result]]) -> Result | None:
    """`here` holds the results that were scored at its place."""
    try:
        stat = source.path.stat()
    except OSError:
        return None
    changed = max(stat.st_mtime, stat.st_ctime)
    if len(here) == 1 and here[0].scored_at and changed < datetime.fromisoformat(here[0].scored_at).timestamp():
        return here[0]
    same = by_content.get(_content(source, changed), []) if by_content else []
    return max(same, key=lambda result: (result.source == source.place, _name(result) == source.name), default=None)


def locate(results: Sequence[Result], present: Sequence[Source]) -> dict[Source, Result | None]:
    """Each slide that is `present`, with its result if it has one; and each scored one that is gone, where it was."""
    by_place, by_content = defaultdict(list), defaultdict(list)
    for result in results:
        by_place[result.source, _name(result)].append(result)
        if result.content_hash:
            by_content[result.content_hash].append(result)
    found: dict[Source, Result | None] = {}
    for source in map(Source.absolute, present):
        own = _result_of(source, by_place.get((source.place, NUMBER.sub("", source.name)), []), by_content)
        found[replace(source, slide_id=own.slide_id if own else source.name)] = own
    known = {result.content_hash or result.slide_id for result in found.values() if result}
    for result in (result for result in results if (result.content_hash or result.slide_id) not in known):
        source = Source(result.slide_id, Path(result.source or result.slide_id), name=_name(result))
        if source in found:  # another slide has taken its place, and waits
            found[replace(source, slide_id=f"{source.name} (new)")] = None
        found[source] = result
    return found
