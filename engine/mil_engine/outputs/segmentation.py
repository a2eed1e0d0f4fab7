"""`heatmap.dcm`: the scores as a DICOM segmentation that lies on its slide, with a fractional segment per class."""

import io
import logging
import re
from collections.abc import Sequence
from pathlib import Path

import highdicom as hd
import numpy as np
import pydicom
from pydicom.sr.codedict import codes

from mil_engine.core.errors import first_line
from mil_engine.outputs.ome import score_planes
from mil_engine.outputs.shown import Shown

log = logging.getLogger(__name__)

TILE_PX = 256
# The standard lets these be empty, and some scanners leave them out.
MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "ReferringPhysicianName"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime"),
)


def _short(text: str) -> str:
    """As a DICOM "long string"."""
    return re.sub(r"[\\\s]+", " ", text).encode()[:64].decode(errors="ignore")


def _finest_scan(series: Sequence[Path]) -> pydicom.Dataset:
    headers = (pydicom.dcmread(path, stop_before_pixels=True) for path in series)
    scans = (header for header in headers if "VOLUME" in header.get("ImageType", ()))
    scan = max(scans, key=lambda header: header.TotalPixelMatrixColumns)
    for keyword in MAY_BE_EMPTY:
        scan.setdefault(keyword, "")
    (origin,) = scan.setdefault("TotalPixelMatrixOriginSequence", [pydicom.Dataset()]).value
    for axis in "XY":  # readers put a scan that states no place at the origin
        origin.setdefault(f"{axis}OffsetInSlideCoordinateSystem", 0)
    return scan


def _segment(number: int, name: str, shown: Shown) -> hd.seg.SegmentDescription:
    algorithm = hd.AlgorithmIdentificationSequence(
        "SlideMIL",
        codes.DCM.ArtificialIntelligence,
        shown.result.version,
        parameters={"model": shown.result.model_hash},
    )
    # The classes are the user's words, so no code can say more than "tissue".
    return hd.seg.SegmentDescription(number, _short(name), codes.SCT.Tissue, codes.SCT.Tissue, "AUTOMATIC", algorithm)


def _segmentation(shown: Shown) -> pydicom.Dataset:
    scan, result, (planes, downsample) = _finest_scan(shown.series), shown.result, score_planes(shown)
    measures = scan.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
    # An image's position is that of its first pixel's centre, and ours are larger than the scan's.
    to_slide = hd.spatial.ImageToReferenceTransformer.for_image(scan, for_total_pixel_matrix=True)
    (first,) = to_slide(np.full((1, 2), downsample / 2)).tolist()
    review = ", needs review" * result.quality.needs_review
    segmentation = hd.seg.Segmentation(
        [scan],
        planes.transpose(1, 2, 0)[None],
        "FRACTIONAL",
        [_segment(number, name, shown) for number, name in enumerate(shown.evidence.task.scored, 1)],
        series_instance_uid=hd.UID(),
        series_number=100,
        sop_instance_uid=hd.UID(),
        instance_number=1,
        manufacturer="SlideMIL",
        manufacturer_model_name="SlideMIL",
        software_versions=result.version,
        device_serial_number=result.model_hash[:12],
        series_description="SlideMIL patch scores, research use only",
        pixel_measures=hd.PixelMeasuresSequence(
            [float(each) * downsample for each in measures.PixelSpacing], measures.get("SliceThickness") or 0.001
        ),
        plane_positions=[hd.PlanePositionSequence("SLIDE", first, (1, 1))],
        omit_empty_frames=False,
        dimension_organization_type="TILED_FULL",
        tile_pixel_array=True,
        tile_size=(TILE_PX, TILE_PX),
        specific_character_set="ISO_IR 192",
    )
    segmentation.ImageComments = f"Label: {result.label}{review}. {result.thresholds}"
    return segmentation


def heatmap_dcm(shown: Shown) -> bytes | None:
    """None, with a warning, if the slide's header lacks what a segmentation must refer to."""
    content = io.BytesIO()
    try:
        _segmentation(shown).save_as(content, enforce_file_format=True)
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        log.warning("%s gets no heatmap.dcm, as its header falls short (%s)", shown.result.slide_id, first_line(error))
        return None
    return content.getvalue()
