"""Which of a TIFF's pages are scans, their focal planes and their levels, and which are labels and other pictures."""

import re
from dataclasses import dataclass

import numpy as np
import tifffile
from tifffile import TiffPage

from mil_engine.core.errors import InputError

MICRONS_PER_UNIT = {2: 25_400.0, 3: 10_000.0, 4: 1_000.0, 5: 1.0}
MICRONS_PER_NAME = {"nm": 1e-3, "mm": 1e3, **dict.fromkeys(("µm", "\\u00B5m", "um", "micron", "microns"), 1.0)}
MOST_PRINT_DPI = 2400
LARGEST_LABEL_PX = 2048
OVERVIEW_FROM = 1.5  # times the µm/px of the finest scan
NOT_A_SCAN = re.compile(r"^(slide )?(label|macro|overview|thumbnail)(?![a-z])", re.IGNORECASE | re.MULTILINE)
NOT_RGB = "not an 8-bit RGB brightfield slide; export it as one from the scanner's software"

Picture = tuple[TiffPage, ...]
"""One page, or a page each for red, green and blue."""
Pyramid = list[Picture]
Mpp = tuple[float, float] | None


@dataclass(frozen=True)
class Scene:
    planes: list[Pyramid]
    mpp: Mpp


def size_of(page: TiffPage) -> tuple[int, int]:
    return page.imagewidth, page.imagelength


def _tagged_mpp(page: TiffPage, unit: float | None = None) -> Mpp:
    if found := re.search(r"^Aperio.*\|MPP = (\d*[.,]?\d+)", page.description, re.DOTALL):
        return (float(found[1].replace(",", ".")),) * 2
    x, y = page.resolution
    if not (x > 0 and y > 0 and (unit := unit or (MICRONS_PER_UNIT.get(page.resolutionunit) if x > 1 else None))):
        return None
    dpi = MICRONS_PER_UNIT[2] * x / unit
    is_for_print = dpi <= MOST_PRINT_DPI and abs(dpi - round(dpi)) < 0.02  # an image editor left it
    return None if is_for_print else (unit / x, unit / y)


def _ome_mpp(pixels: dict[str, object]) -> Mpp:
    unit = MICRONS_PER_NAME.get(str(pixels.get("PhysicalSizeXUnit", "µm")))
    x, y = pixels.get("PhysicalSizeX"), pixels.get("PhysicalSizeY")
    return (x * unit, y * unit) if unit and isinstance(x, int | float) and isinstance(y, int | float) else None


def _planes(level: tifffile.TiffPageSeries, colours: list[int]) -> list[Picture]:
    stacked = {axis: count for axis, count in level.sizes.items() if axis[0] in "cdt" or axis == "sequence"}
    pages = [page.aspage() for page in level.pages if page is not None]
    if stacked.keys() - {"channel", "depth"} or stacked.get("channel", 3) != 3:
        raise InputError(NOT_RGB)
    if len(pages) != np.prod([*stacked.values()]):
        raise InputError("not all of its planes are in this file; export it as one tiled OME-TIFF")
    places = np.arange(len(pages)).reshape([*stacked.values()])
    if "channel" in stacked:
        places = np.moveaxis(places, [*stacked].index("channel"), -1)[..., colours]
    return [tuple(pages[at] for at in row) for row in places.reshape(-1, stacked.get("channel", 1))]


def _colour_order(pixels: dict[str, object]) -> list[int]:
    channels = pixels.get("Channel")
    names = [str(each.get("Name", "")).lower() for each in channels] if isinstance(channels, list) else []
    colours = ["red", "green", "blue"]
    return list(map(names.index, colours)) if sorted(names) == sorted(colours) else [0, 1, 2]


def _described_scenes(tiff: tifffile.TiffFile) -> list[Scene]:
    """The file says what its images are, and tifffile reads that."""
    images = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"] if tiff.ome_metadata else []
    images = images if isinstance(images, list) else [images]
    unit = MICRONS_PER_NAME.get((tiff.imagej_metadata or {}).get("unit", ""))
    if images and len(images) != len(tiff.series):
        raise InputError("not all of its images are in this file; export it as one tiled OME-TIFF")
    scans = []
    for index, series in enumerate(tiff.series):
        if len(tiff.series) == 1 or not NOT_A_SCAN.match(series.name):
            pixels = images[index]["Pixels"] if images else {}
            scans.append((series, pixels, _ome_mpp(pixels) or _tagged_mpp(series.keyframe, unit)))
    if not scans:
        raise InputError("it holds only a label or an overview; export the scan itself")
    if stated := [mpp[0] for *_, mpp in scans if mpp]:
        scans = [scan for scan in scans if scan[2] and scan[2][0] < OVERVIEW_FROM * min(stated)]
    elif len(scans) > 1:
        raise InputError("it holds several images and no µm/px, so a scan cannot be told from a label; export one")
    return [
        Scene(list(map(list, zip(*(_planes(each, _colour_order(pixels)) for each in series.levels), strict=True))), mpp)
        for series, pixels, mpp in scans
    ]


def _is_level(page: TiffPage, pyramid: Pyramid, is_aperio: bool) -> bool:
    """By its shape: writers of plain TIFF agree on nothing else, and tifffile knows only steps of 2, 3 and 4."""
    full, last, size = (np.array(size_of(each)) for each in (pyramid[0][0], pyramid[-1][0], page))
    downsample = full.max() / size[full.argmax()]
    if downsample <= 1 or any(size_of(page) == size_of(picture[0]) for picture in pyramid):
        return False
    if np.abs(size - full / downsample).max() <= 2:
        step = last.max() / size.max()
        return page.is_reduced or is_aperio or any(abs(step / usual - 1) < 0.02 for usual in (2, 3, 4, 8, 16, 32))
    padding = size - full / 2 ** len(pyramid)
    is_padded = not (np.r_[full, size] % page.tilewidth).any() and (padding >= 0).all()
    could_be_label = len(pyramid) > 1 and size.max() <= LARGEST_LABEL_PX  # and so small a level saves no time
    return bool(is_padded and not could_be_label and (padding < page.tilewidth).all() and page.is_reduced)


def _plain_scenes(pages: list[TiffPage], vendor: str | None) -> list[Scene]:
    first, *others = pages
    pyramids: list[Pyramid] = [[(first,)]]
    for page in others:
        if NOT_A_SCAN.search(page.description) or not (page.is_tiled or size_of(page) == size_of(first)):
            continue
        fitting = (each for each in pyramids if vendor == "philips" or _is_level(page, each, vendor == "aperio"))
        if pyramid := next(fitting, None):
            pyramid.append((page,))
        elif not page.is_reduced and (
            size_of(page) == size_of(first) or (_tagged_mpp(page) and _tagged_mpp(page) == _tagged_mpp(first))
        ):
            if vendor != "aperio" or size_of(page) == size_of(first):
                pyramids.append([(page,)])
        elif page.imagewidth > first.imagewidth:
            raise InputError("its first image is not its largest; export the scan alone, or as OME-TIFF")
    for pyramid in pyramids:
        pyramid.sort(key=lambda picture: -picture[0].imagewidth)
    if vendor == "aperio":  # which stores focal planes in this way, and no scenes
        return [Scene(pyramids, _tagged_mpp(first))]
    return [Scene([pyramid], _tagged_mpp(first)) for pyramid in pyramids]


def find_scenes(tiff: tifffile.TiffFile, vendor: str | None) -> list[Scene]:
    """`vendor` is OpenSlide's name for the format."""
    pages = [page.aspage() for top in tiff.pages for page in (top, *(top.aspage().pages or ()))]
    file = tiff.filehandle
    file.seek(tiff.pages.next_page_offset or 0)
    cut_off = any(file.read(tiff.tiff.offsetsize))
    if cut_off or any(np.add(page.dataoffsets, page.databytecounts).max() > file.size for page in pages):
        raise InputError("the file is cut off; copy it again")
    return _described_scenes(tiff) if is_described(tiff) else _plain_scenes(pages, vendor)


def is_described(tiff: tifffile.TiffFile) -> bool:
    return bool(tiff.is_ome or tiff.is_imagej or tiff.is_qpi)
