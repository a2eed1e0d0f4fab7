"""Reading what releases stored before there were `scan.json` and `view.json`."""

import re
from contextlib import suppress
from pathlib import Path, PurePath

from mil_engine.core.errors import UsageError
from mil_engine.core.storage import digest
from mil_engine.inputs.features.bag import Layout
from mil_engine.inputs.identity import Place
from mil_engine.inputs.slides.slide import SlideOptions
from mil_engine.inputs.source import NUMBER, Source, strip_suffixes
from mil_engine.model.task import Task
from mil_engine.outputs.folder import REPORT
from mil_engine.outputs.patch_map import stored_map
from mil_engine.records.reviews import Reviews
from mil_engine.records.scan import ABSENT, HIDDEN, Scan
from mil_engine.scoring.result import Result

PIXELS_SINCE = 5  # the first format of results whose `content_hash` is of the pixels
SCENE = re.compile(rb'<script id="scene" type="application/json">([^<]*)</script>')


def _entered_scale(out: Path, file_hash: str) -> float | None:
    path = out / HIDDEN / "scales" / f"{digest(file_hash)[:32]}.json"
    try:
        return SlideOptions(force_mpp=float(path.read_text())).force_mpp
    except ABSENT:
        return None
    except (ValueError, UsageError) as error:
        raise UsageError(f"{path}: damaged; delete it, and enter the µm/px again") from error


def implied_scan(folder: Path, result: Result | None, reviews: Reviews) -> Scan:
    """What `scan.json` would say, as far as the other files tell."""
    reviewed = sorted({review.content_hash for review in reviews.reviews})
    if not result:
        return Scan(former=reviewed)
    path, content = PurePath(result.source), result.content_hash
    is_own = result.slide_id in (strip_suffixes(path.name), path.parent.name)
    place = Place(path=result.source, name=result.slide_id if is_own else NUMBER.sub("", result.slide_id), content="")
    if result.format_version >= PIXELS_SINCE:
        return Scan(content=content, former=reviewed, places=[place], mpp=result.mpp if result.mpp_assumed else None)
    is_dismissed = reviews.dismissed == digest(content, result.message)
    return Scan(
        former=[content],
        places=[place],
        mpp=_entered_scale(folder.parent, content),
        dismissed=result.failure_hash if is_dismissed else "",
    )


def negative_class(folder: Path, result: Result) -> str | None:
    """Format 1 does not name it, but gives it no column of scores."""
    with suppress(OSError), (folder / "patches.csv").open("rb") as file:
        if file.readline().count(b",score_") < len(result.probabilities):
            return next(iter(result.probabilities))
    return None


def stamp(source: Source, options: SlideOptions, backend: str, precision: str) -> str:
    """`input_hash` before format 5."""
    return digest(source.fingerprint(), options, backend, precision)


def is_slide_of(source: Source, result: Result) -> bool:
    """Format 1 knows its slide only by size and time, and by the options, of which the scale is in the result."""
    given = SlideOptions(), SlideOptions(mpp=result.mpp), SlideOptions(force_mpp=result.mpp)
    return any(stamp(source, each, result.backend, result.precision) == result.input_hash for each in given)


def stored_scene(folder: Path, result: Result) -> bytes | None:
    """As JSON. Formats 2 to 4 have it in the report, and for format 1 it is made from the patch table."""
    from mil_engine.outputs.scene import scene_of_patches
    from mil_engine.scoring.regions import find_regions

    with suppress(OSError):
        if found := SCENE.search((folder / REPORT).read_bytes()):
            return found[1]
    with suppress(OSError):
        task = Task(classes=[*result.probabilities], has_negative=bool(result.negative_class))
        patches, drawn = stored_map(folder, task), result.likeliest(task.scored)
        if patches.coords is not None and patches.size:
            layout, scores = Layout(patches.coords, patches.size, result.mpp), patches.scores[drawn]
            regions = find_regions(layout, scores, patches.exact) if task.has_negative else []
            return scene_of_patches(layout, scores, patches.exact, regions, drawn).model_dump_json().encode()
    return None
