"""Opening a slide with the right reader, and settling its scale."""

from dataclasses import dataclass
from pathlib import Path

import openslide

from mil_engine.core import limits
from mil_engine.core.errors import Fault, InputError, UsageError, first_line, within_memory
from mil_engine.inputs.series import series_of
from mil_engine.inputs.slides.base import SlideFile
from mil_engine.inputs.slides.openslide_file import OpenSlideFile
from mil_engine.inputs.slides.picture import PictureSlide
from mil_engine.inputs.slides.tiff import TiffSlide, open_tiff
from mil_engine.inputs.source import PICTURE_SUFFIXES, TIFF_SUFFIXES, UNREAD_SUFFIXES

SQUARE_PIXEL_SLACK = 0.02
MPP_AT_1X, MAGNIFICATION_SLACK = 10, 1.6
PLAIN_TIFF_VENDORS = ("aperio", "generic-tiff", "philips")


@dataclass(frozen=True)
class SlideOptions:
    """How to treat slides that are not as they should be."""

    mpp: float | None = None
    """µm/px for slides that state none, or an implausible one."""
    force_mpp: float | None = None
    """µm/px for every slide, whatever it states."""
    max_damaged: float = 0.0
    """The share of tissue patches that may be left out as damaged."""

    def __post_init__(self) -> None:
        low, high = limits.PLAUSIBLE_MPP
        for value in (self.mpp, self.force_mpp):
            if value is not None and not low <= value <= high:
                raise UsageError(f"{value} µm/px is implausible; give a value from {low} to {high} (0.5 is 20x)")
        if not 0 <= self.max_damaged < 1:
            raise UsageError("--max-damaged is a share of the patches, from 0 up to but not including 1")


def open_slide(path: Path) -> SlideFile:
    if path.exists() and path.suffix.lower() in UNREAD_SUFFIXES:
        raise InputError(
            f"passed over, as {path.suffix} files cannot be read; convert it to OME-TIFF or DICOM", Fault.UNSUPPORTED
        )
    if not path.is_file():
        raise InputError("no such file; check the path", Fault.MISSING)
    try:
        with within_memory():
            slide = _open(path)
    except InputError:
        raise
    except Exception as error:  # parsers of a damaged file fail in any way
        remedy = "check that it was copied whole"
        if path.suffix.lower() == ".czi":
            remedy += ", and if it is compressed with JPEG XR, which cannot be read, export it with zstd"
        raise InputError(f"not a readable slide ({first_line(error)}); {remedy}", Fault.DAMAGED) from error
    full = slide.levels[0]
    if max(full.width, full.height) > limits.SLIDE_SIDE_PX:
        slide.close()
        raise InputError(f"{full.width:,} x {full.height:,} px is over the limit of {limits.SLIDE_SIDE_PX:,} a side")
    return slide


def _open(path: Path) -> SlideFile:
    suffix = path.suffix.lower()
    if series := series_of(path):
        from mil_engine.inputs.slides.dicom import DicomSlide

        return DicomSlide(series)
    if suffix in PICTURE_SUFFIXES:
        return PictureSlide(path)
    vendor = openslide.OpenSlide.detect_format(path)
    if vendor not in PLAIN_TIFF_VENDORS and (vendor or suffix not in TIFF_SUFFIXES):
        return OpenSlideFile(path)
    tiff = open_tiff(path, vendor)
    if not (vendor and isinstance(tiff, TiffSlide) and tiff.suits_openslide):
        return tiff
    try:
        return OpenSlideFile(path, tiff)
    except openslide.OpenSlideError:  # as for a codec that it lacks
        return tiff


def scale_doubts(slide: SlideFile, mpp: float) -> list[str]:
    """A converter may change one of the two and leave the other."""
    if not slide.magnification or 1 / MAGNIFICATION_SLACK < mpp * slide.magnification / MPP_AT_1X < MAGNIFICATION_SLACK:
        return []
    return [
        f"it states {mpp:.3g} µm/px, but its magnification of {slide.magnification:g}x means about "
        f"{MPP_AT_1X / slide.magnification:.2g}; give the right µm/px with --force-mpp"
    ]


def microns_per_pixel(slide: SlideFile, options: SlideOptions) -> tuple[float, bool]:
    """And whether that is the user's word, and not the file's."""
    if options.force_mpp:
        return options.force_mpp, True
    low, high = limits.PLAUSIBLE_MPP
    if slide.mpp and all(low <= value <= high for value in slide.mpp):
        x, y = slide.mpp
        if abs(x / y - 1) > SQUARE_PIXEL_SLACK:
            raise InputError(
                f"its pixels are not square ({x:.4g} x {y:.4g} µm); if that is wrong, give --force-mpp", Fault.NO_SCALE
            )
        return x, False
    if options.mpp:
        return options.mpp, True
    stated = f"states an implausible {slide.mpp[0]:.3g} µm/px" if slide.mpp else "states no µm/px"
    raise InputError(f"the file {stated}; give the scanner's value with --mpp", Fault.NO_SCALE)
