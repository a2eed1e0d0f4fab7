"""Lesion outlines from ASAP XML or QuPath GeoJSON, and the patches they make positive."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import shapely
from shapely.geometry import shape

from mil_engine.core.arrays import Mask
from mil_engine.core.errors import CohortError, first_line
from mil_engine.inputs.discover import strip_suffixes, walk
from mil_engine.inputs.features.bag import Layout
from mil_engine.model.task import Task
from mil_train.cohort.sheet import key

POSITIVE_COVER = 0.25
LESION_GROUPS = ("_0", "_1", "tumor", "tumour", "metastasis", "metastases")
CUT_OUT_GROUPS = ("_2", "normal", "exclusion")


def _asap(path: Path) -> Iterator[tuple[str, shapely.Geometry]]:
    for annotation in ElementTree.parse(path).iter("Annotation"):
        points = sorted(annotation.iter("Coordinate"), key=lambda point: int(point.attrib["Order"]))
        corners = [[float(point.attrib[axis].replace(",", ".")) for axis in "XY"] for point in points]
        if len(corners) >= 3:
            yield annotation.attrib["PartOfGroup"], shapely.Polygon(corners)


def _qupath(path: Path, origin: tuple[int, int]) -> Iterator[tuple[str, shapely.Geometry]]:
    content = json.loads(path.read_bytes())
    for feature in content if isinstance(content, list) else content.get("features", [content]):
        properties = feature.get("properties") or {}
        if properties.get("objectType", "annotation") == "annotation":
            kind = properties.get("classification") or "unclassified"
            outline = shapely.transform(shape(feature["geometry"]), lambda points: points + origin)
            yield kind if isinstance(kind, str) else kind["name"], outline


def read_lesions(
    path: Path, lesions: Collection[str], cut_outs: Collection[str], origin: tuple[int, int]
) -> shapely.Geometry:
    """The lesions less the cut-outs, in level-0 pixels."""
    try:
        outlines = list(_asap(path) if path.suffix.lower() == ".xml" else _qupath(path, origin))
    except (
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        ElementTree.ParseError,
        shapely.errors.ShapelyError,
    ) as error:
        raise CohortError(f"{path}: not ASAP XML or QuPath GeoJSON ({first_line(error)}); export it again") from error
    if unknown := {group for group, _ in outlines if key(group) not in {*lesions, *cut_outs}}:
        raise CohortError(f"{path}: unknown group {', '.join(sorted(unknown))}; give --lesion-group or --normal-group")

    def union(groups: Collection[str]) -> shapely.Geometry:
        return shapely.union_all([shapely.make_valid(outline) for group, outline in outlines if key(group) in groups])

    return union(lesions).difference(union(cut_outs))


def covered(lesions: shapely.Geometry, layout: Layout) -> Mask:
    boxes = shapely.box(*layout.coords.T, *(layout.coords + layout.size).T)
    shapely.prepare(lesions)
    positive: Mask = shapely.contains(lesions, boxes)
    edge = np.flatnonzero(shapely.intersects(lesions, boxes) & ~positive)
    positive[edge] = shapely.area(shapely.intersection(lesions, boxes[edge])) >= POSITIVE_COVER * layout.size**2
    return positive


@dataclass(frozen=True)
class Annotations:
    """A folder of `<slide_id>.xml` or `.geojson`, and further names for its groups."""

    folder: Path
    lesion_groups: tuple[str, ...] = ()
    normal_groups: tuple[str, ...] = ()

    def files(self) -> dict[str, Path]:
        found = {key(strip_suffixes(path.stem)): path for path in walk(self.folder, (".xml", ".geojson", ".json"))}
        if not found:
            raise CohortError(f"{self.folder}: no .xml or .geojson annotations there; check the path")
        return found

    def positive_patches(self, path: Path, layout: Layout, task: Task) -> Mask:
        normal = set(map(key, self.normal_groups))
        lesions = set(map(key, (*LESION_GROUPS, *task.scored, *self.lesion_groups))) - normal
        cut_outs = (set(map(key, (*CUT_OUT_GROUPS, task.classes[0]))) | normal) - lesions
        return covered(read_lesions(path, lesions, cut_outs, layout.origin), layout)
