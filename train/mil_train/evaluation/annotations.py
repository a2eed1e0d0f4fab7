"""Lesion outlines from ASAP or ImageScope XML or QuPath GeoJSON, and the patches they make positive."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry import shape

from mil_engine.cohort.columns import key
from mil_engine.cohort.matching import some
from mil_engine.core.arrays import Mask
from mil_engine.core.errors import CohortError, first_line
from mil_engine.inputs.discover import walk
from mil_engine.inputs.features.bag import Layout
from mil_engine.inputs.source import strip_suffixes
from mil_engine.model.task import Task

POSITIVE_COVER = 0.25
LEAST_ON_TISSUE, TINY_PATCHES, MOST_TINY_ASTRAY = 1 / 3, 4, 0.1
LESION_GROUPS = ("_0", "_1", "tumor", "tumour", "metastasis", "metastases")
CUT_OUT_GROUPS = ("_2", "normal", "exclusion")


Outline = tuple[str, shapely.Geometry]
ASAP_AREAS = ("Polygon", "Spline", "Rectangle")
IMAGESCOPE_AREAS, IMAGESCOPE_ELLIPSE = ("0", "1"), "2"


def _corners(points: Iterable[ElementTree.Element]) -> list[list[float]]:
    return [[float(point.attrib[axis].replace(",", ".")) for axis in "XY"] for point in points]


def _asap(root: ElementTree.Element) -> Iterator[Outline]:
    for annotation in root.iter("Annotation"):
        corners = _corners(sorted(annotation.iter("Coordinate"), key=lambda point: int(point.attrib["Order"])))
        is_area = annotation.get("Type", "Polygon") in ASAP_AREAS and len(corners) >= 3
        yield annotation.attrib["PartOfGroup"], shapely.Polygon(corners) if is_area else shapely.MultiPoint(corners)


def _imagescope(root: ElementTree.Element) -> Iterator[Outline]:
    for layer in root.iter("Annotation"):
        for region in layer.iter("Region"):
            corners, kind = np.array(_corners(region.iter("Vertex"))), region.get("Type", "0")
            outline = (
                shapely.Polygon(corners)
                if kind in IMAGESCOPE_AREAS and len(corners) >= 3
                else shapely.MultiPoint(corners)
            )
            if kind == IMAGESCOPE_ELLIPSE:  # by two corners of its box
                circle = shapely.get_coordinates(shapely.Point(0, 0).buffer(0.5))
                outline = shapely.Polygon(corners.mean(axis=0) + circle * np.ptp(corners, axis=0))
            name = layer.get("Name") or region.get("Text") or f"layer {layer.get('Id')}"
            yield "exclusion" if region.get("NegativeROA") == "1" else name, outline


def _xml(path: Path) -> Iterator[Outline]:
    root = ElementTree.parse(path).getroot()
    if root.tag == "ASAP_Annotations" or root.find(".//Coordinate") is not None:
        return _asap(root)
    if root.tag != "Annotations" or any(layer.find("Regions") is None for layer in root):
        raise ValueError(f"its root is {root.tag}, with no regions")
    return _imagescope(root)


def _qupath(path: Path, origin: tuple[int, int], known: Collection[str]) -> Iterator[Outline]:
    content = json.loads(path.read_bytes())
    for feature in content if isinstance(content, list) else content.get("features", [content]):
        properties = feature.get("properties") or {}
        oldest = (
            "detection" if re.fullmatch(r"Path(Detection|Cell|Tile)Object", str(feature.get("id"))) else "annotation"
        )
        if properties.get("objectType", properties.get("object_type", oldest)) == "annotation":
            kind = properties.get("classification") or "unclassified"
            name = kind if isinstance(kind, str) else ": ".join(kind.get("names") or [kind["name"] or "unclassified"])
            base = name.partition(":")[0]  # of a derived class, such as "Tumor: Positive"
            outline = shapely.transform(shape(feature["geometry"]), lambda points: points + origin)
            if outline.geom_type == "LineString" and outline.is_closed:
                outline = shapely.Polygon(outline)
            yield base if key(name) not in known and key(base) in known else name, outline
        else:
            yield "detection", shapely.Point()


def read_lesions(
    path: Path, lesions: Collection[str], cut_outs: Collection[str], origin: tuple[int, int]
) -> shapely.Geometry:
    """The lesions less the cut-outs, in level-0 pixels."""
    try:
        outlines = list(_xml(path) if path.suffix.lower() == ".xml" else _qupath(path, origin, {*lesions, *cut_outs}))
    except (
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        ElementTree.ParseError,
        shapely.errors.ShapelyError,
    ) as error:
        raise CohortError(
            f"{path}: not ASAP or ImageScope XML, or QuPath GeoJSON ({first_line(error)}); export it again"
        ) from error
    if not np.isfinite(shapely.get_coordinates([outline for _, outline in outlines])).all():
        raise CohortError(f"{path}: a coordinate is infinite or not a number; export it again")
    areas = [(group, outline) for group, outline in outlines if shapely.get_dimensions(outline) == 2]
    if outlines and not areas:
        raise CohortError(
            f"{path}: it holds only points, lines or detections; outline the lesions, or take the file away"
        )
    if unknown := {group for group, _ in areas if key(group) not in {*lesions, *cut_outs}}:
        raise CohortError(f"{path}: unknown group {', '.join(sorted(unknown))}; give --lesion-group or --normal-group")

    def parts(groups: Collection[str]) -> list[shapely.Geometry]:
        valid = [shapely.make_valid(outline) for group, outline in areas if key(group) in groups]
        return [each for each in shapely.get_parts(shapely.get_parts(np.array(valid, object))) if each.area]

    holes = shapely.STRtree(parts(cut_outs))

    def cut(lesion: shapely.Geometry) -> shapely.Geometry:
        """The inner outline wins, so one of normal tissue around the lesion cuts nothing."""
        near = holes.geometries[holes.query(lesion)]
        inner = (hole for hole in near if hole.area <= lesion.area or (hole & lesion).area < lesion.area / 2)
        return lesion.difference(shapely.union_all([*inner]))

    return shapely.union_all([*map(cut, parts(lesions))])


def _boxes(layout: Layout) -> NDArray[np.object_]:
    return np.asarray(shapely.box(*layout.coords.T, *(layout.coords + layout.size).T))


def share_on_tissue(lesions: shapely.Geometry, layout: Layout) -> float:
    shapely.prepare(lesions)
    touched = (boxes := _boxes(layout))[shapely.intersects(lesions, boxes)]
    return float(lesions.intersection(shapely.union_all(touched)).area / lesions.area)


def covered(lesions: shapely.Geometry, layout: Layout) -> Mask:
    boxes = _boxes(layout)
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
        found: dict[str, Path] = {}
        for path in walk(self.folder, (".xml", ".geojson", ".json")):
            if (first := found.setdefault(key(strip_suffixes(path.stem)), path)) != path:
                raise CohortError(f"{first} and {path} are for one id; name each after its features, or delete one")
        if not found:
            raise CohortError(f"{self.folder}: no .xml or .geojson annotations there; check the path")
        return found

    def lesions(self, path: Path, layout: Layout, task: Task) -> shapely.Geometry:
        normal = set(map(key, self.normal_groups))
        lesions = set(map(key, (*LESION_GROUPS, *task.scored, *self.lesion_groups))) - normal
        cut_outs = (set(map(key, (*CUT_OUT_GROUPS, task.classes[0]))) | normal) - lesions
        return read_lesions(path, lesions, cut_outs, layout.origin)

    def positive_patches(self, path: Path, layout: Layout, task: Task) -> Mask:
        return covered(self.lesions(path, layout, task), layout)

    def require_on_tissue(self, layouts: Mapping[str, Layout | None], task: Task) -> None:
        """At a wrong scale or offset, outlines land on glass. A tiny one may truly lie where no patch was cut."""
        files, outlined, astray, is_plain = self.files(), 0, [], False
        for slide_id, layout in layouts.items():
            path = files.get(key(slide_id))
            if path and layout and layout.in_pixels and (lesions := self.lesions(path, layout, task)).area:
                outlined += 1
                if (share := share_on_tissue(lesions, layout)) < LEAST_ON_TISSUE:
                    astray.append(f"{slide_id} ({1 - share:.0%})")
                    is_plain |= lesions.area >= TINY_PATCHES * layout.size**2
        if is_plain or len(astray) > max(1, MOST_TINY_ASTRAY * outlined):
            raise CohortError(
                f"{self.folder}: the outlines of {len(astray)} of {outlined} slides lie mostly on glass: "
                f"{some(astray)}; export them in level-0 pixels of the same scans, or take those files away"
            )
