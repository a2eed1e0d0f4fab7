"""`patches.geojson`: every patch as a QuPath tile, and the hot ones merged into measured regions."""

import json
from collections.abc import Iterator, Sequence

import numpy as np
import shapely

from mil_engine.core.arrays import Ints
from mil_engine.inputs.features.bag import Layout
from mil_engine.model.task import HOT
from mil_engine.outputs.shown import Shown
from mil_engine.scoring.result import Result

REGION_COLOUR = [255, 200, 0]


def _merged(coords: Ints, size: int) -> Sequence[shapely.Polygon]:
    """The outlines of touching patches. Rounding can leave a pixel between neighbours, which is bridged."""
    x, y = coords[np.lexsort(coords.T)].T
    starts = np.flatnonzero(np.r_[True, (np.diff(y) != 0) | (np.diff(x) > size + 1)])
    ends = np.r_[starts[1:], len(x)] - 1
    rows = np.unique(y)
    bottoms = y[starts] + size + np.isin(y[starts] + size + 1, rows)
    runs = shapely.box(x[starts], y[starts], x[ends] + size, bottoms)
    return list(shapely.get_parts(shapely.disjoint_subset_union_all(runs)))


def _regions(result: Result, layout: Layout, name: str, hot: Ints) -> Iterator[str]:
    outlines = _merged(hot, layout.size)
    sizes: list[dict[str, float]] = [{} for _ in outlines]
    if layout.mpp:
        mm = layout.mpp / 1000
        for measured, hull, area in zip(sizes, shapely.convex_hull(outlines), shapely.area(outlines), strict=True):
            corners = shapely.get_coordinates(hull)
            span = np.linalg.norm(corners[:, None] - corners, axis=2).max()
            measured.update(area_mm2=round(area * mm**2, 5), diameter_mm=round(span * mm, 4))
    title = f"{name} hot region{' (needs review)' if result.quality.needs_review else ''}"
    common = {"objectType": "annotation", "name": title, "classification": {"name": name, "color": REGION_COLOUR}}
    for geometry, measured in zip(shapely.to_geojson(outlines), sizes, strict=True):
        properties = json.dumps(common | {"measurements": measured})
        yield f'{{"type":"Feature","geometry":{geometry},"properties":{properties}}}'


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
    for name, hot in zip(names, heads.patch_scores.T >= HOT, strict=True):
        if hot.any() and shown.evidence.exact[hot].all():  # a screened subtype is hot nearly everywhere
            features += _regions(result, layout, name, coords[hot])
    about = json.dumps(result.model_dump(include={"format_version", "slide_id", "label", "quality", "model_hash"}))
    head = f'{{"type":"FeatureCollection","slidemil":{about},"features":[\n'
    return (head + ",\n".join(features) + "\n]}").encode()
