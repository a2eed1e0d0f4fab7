"""`patches.geojson`: every patch as a QuPath tile, and the hot ones merged into measured regions."""

import json
from collections.abc import Iterator

import numpy as np
import shapely

from mil_engine.core.arrays import Ints
from mil_engine.outputs.outlines import outlines
from mil_engine.outputs.shown import Shown

REGION_COLOUR = [255, 200, 0]
ABOUT = {"format_version", "slide_id", "label", "threshold", "rule_in_threshold", "quality", "model_hash"}


def _regions(shown: Shown, name: str, coords: Ints) -> Iterator[str]:
    """A negative slide's carry no class, so that nothing downstream counts them as lesions."""
    regions, review = shown.evidence.regions[name], " (needs review)" * shown.result.quality.needs_review
    common: dict[str, object] = {"objectType": "annotation", "color": REGION_COLOUR}
    if is_positive := shown.result.label in shown.evidence.regions:
        common["classification"] = {"name": name, "color": REGION_COLOUR}
    for number, (region, outline) in enumerate(zip(regions, outlines(coords, shown.layout.size, regions), strict=True)):
        sizes = {"area_mm2": region.area_mm2, "diameter_mm": region.diameter_mm} if region.area_mm2 is not None else {}
        kind = "hot region" if region.counts else "scattered hot spot"
        title = f"{name} {kind} {number + 1}" if is_positive else f"hot spot {number + 1} on a negative slide"
        own = {"name": title + review, "measurements": sizes}
        yield f'{{"type":"Feature","geometry":{shapely.to_geojson(outline)},"properties":{json.dumps(common | own)}}}'


def geojson(shown: Shown) -> bytes:
    """In QuPath's pixels, which start at the slide's `origin`."""
    result, layout, names, heads = shown.result, shown.layout, shown.evidence.task.scored, shown.evidence.heads
    coords = layout.coords - layout.origin
    (left, top), (right, bottom) = coords.T, coords.T + layout.size
    rings = np.stack([left, top, right, top, right, bottom, left, bottom, left, top], axis=1).tolist()
    scores = "".join("," + json.dumps(f"score_{name}").replace("%", "%%") + ":%.5g" for name in names)
    columns = [heads.attention, heads.patch_scores]
    if shown.evidence.encoded is not None:
        scores, columns = scores + ',"exact":%d', [*columns, shown.evidence.encoded.astype(np.float32)]
    # One format call a tile: building dictionaries for `json` takes several times as long.
    tile = (
        '{"type":"Feature","geometry":{"type":"Polygon","coordinates":[[[%d,%d],[%d,%d],[%d,%d],[%d,%d],[%d,%d]]]},'
        '"properties":{"objectType":"tile","measurements":{"attention":%.5g' + scores + "}}}"
    )
    values = np.column_stack(columns).tolist()
    features = [tile % (*ring, *row) for ring, row in zip(rings, values, strict=True)]
    # A subtype is hot nearly everywhere, and its edges are not traced.
    for name in names if shown.evidence.task.has_negative or shown.evidence.exact.all() else ():
        features += _regions(shown, name, coords)
    about = json.dumps(result.model_dump(include=ABOUT))
    head = f'{{"type":"FeatureCollection","slidemil":{about},"features":[\n'
    return (head + ",\n".join(features) + "\n]}").encode()
