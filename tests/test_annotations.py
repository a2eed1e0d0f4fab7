"""Outlines as other programs write them."""

import json

import pytest

from mil_engine.core.errors import CohortError
from mil_train.evaluation.annotations import read_lesions

SQUARE = [[0, 0], [10, 0], [10, 10], [0, 10], [0, 0]]


def area(path, content):
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return read_lesions(path, {"tumor"}, {"exclusion"}, (0, 0)).area


def feature(ring=SQUARE, **properties):
    return {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}, "properties": properties}


def points(tag, corners):
    return "".join(f'<{tag} Order="{order}" X="{x}" Y="{y}"/>' for order, (x, y) in enumerate(corners))


def test_qupaths_derived_classes_and_older_detections(tmp_path):
    cell = feature([[x + 50, y] for x, y in SQUARE], object_type="detection", classification={"name": "Tumor"})
    for kind in ({"names": ["Tumor", "Positive"]}, {"name": "Tumor: Positive"}):
        assert area(tmp_path / "a.geojson", [feature(classification=kind), cell]) == 100


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (feature(classification={"name": None}), "unknown group unclassified"),
        (feature([[0, 0], [1e999, 0], [1, 1], [0, 0]], classification="Tumor"), "infinite"),
    ],
)
def test_faulty_geojson(tmp_path, content, said):
    with pytest.raises(CohortError, match=said):
        area(tmp_path / "a.geojson", content)


def test_asaps_points_are_no_outline(tmp_path):
    def asap(*kinds):
        shapes = (
            f'<Annotation Type="{kind}" PartOfGroup="tumor">'
            f"{points('Coordinate', [[x + 20 * n, y] for x, y in SQUARE])}</Annotation>"
            for n, kind in enumerate(kinds)
        )
        return f"<ASAP_Annotations>{''.join(shapes)}</ASAP_Annotations>"

    assert area(tmp_path / "a.xml", asap("Polygon", "PointSet")) == 100
    with pytest.raises(CohortError, match="only points"):
        area(tmp_path / "a.xml", asap("PointSet"))


def test_imagescope_is_read_and_other_xml_is_not_taken_for_no_lesion(tmp_path):
    regions = (
        (0, 0, SQUARE),
        (0, 1, [[x / 2, y / 2] for x, y in SQUARE]),
        (2, 0, [[20, 0], [40, 10]]),
        (4, 0, SQUARE[:2]),
    )
    layer = "".join(
        f'<Region Type="{kind}" NegativeROA="{negative}"><Vertices>{points("Vertex", corners)}</Vertices></Region>'
        for kind, negative, corners in regions
    )
    content = f'<Annotations><Annotation Id="1" Name="Tumor"><Regions>{layer}</Regions></Annotation></Annotations>'
    assert area(tmp_path / "a.xml", content) == pytest.approx(75 + 3.1416 * 50, rel=0.01)
    with pytest.raises(CohortError, match="unknown group layer 1"):
        area(tmp_path / "a.xml", content.replace("Tumor", ""))
    with pytest.raises(CohortError, match="its root is annotations"):
        area(tmp_path / "a.xml", "<annotations><ndpviewstate/></annotations>")
