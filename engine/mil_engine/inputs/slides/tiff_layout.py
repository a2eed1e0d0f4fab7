"""Which of a TIFF's pages are scans, their focal planes and their levels, and which are labels and other pictures."""

import re
import threading
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import tifffile
from tifffile import TiffPage

from mil_engine.core.errors import Fault, InputError
from mil_engine.inputs.slides.base import NOT_RGB
from mil_engine.inputs.slides.levels import Level
from mil_engine.inputs.slides.likeness import show_the_same
from mil_engine.inputs.slides.scenes import MPP_SLACK
from mil_engine.inputs.slides.tiff_tiles import Picture, TiffTiles, is_readable

MICRONS_PER_UNIT = {2: 25_400.0, 3: 10_000.0, 4: 1_000.0, 5: 1.0}
MICRONS_PER_NAME = {"nm": 1e-3, "mm": 1e3, **dict.fromkeys(("µm", "\\u00B5m", "um", "micron", "microns"), 1.0)}
MOST_PRINT_DPI = 2400
LARGEST_MACRO_PX, LARGEST_LABEL_SHARE = 4096, 0.1  # the share is of the scan's pixels
OVERVIEW_FROM = 7.5  # times the µm/px of the finest scan
PYRAMID_STEPS = (2, 3, 4, 8, 9, 16, 27, 32, 64)
NOT_A_SCAN = re.compile(r'(?<![a-z])(label|macro|overview|thumbnail)([ _]?image)?(?=\s*$|"| ?\d)', re.I | re.M)
OME_COLOURS = {-16776961: "r", 16711935: "g", 65535: "b"}

Pyramid = list[Picture]
Mpp = tuple[float, float] | None


@dataclass(frozen=True)
class Scene:
    planes: list[Pyramid]
    mpp: Mpp


Found = tuple[list[Scene], list[TiffPage]]
"""The scenes, and the images that were left out though they may be scenes."""


def size_of(page: TiffPage) -> tuple[int, int]:
    return page.imagewidth, page.imagelength


def _has_label_size(page: TiffPage, scan: TiffPage) -> bool:
    return max(size_of(page)) <= LARGEST_MACRO_PX and bool(
        np.prod(size_of(page)) <= LARGEST_LABEL_SHARE * np.prod(size_of(scan))
    )


def _reduction(page: TiffPage, whole: TiffPage) -> float:
    """By how much it is smaller, if it has the same shape; else 0."""
    full, size = np.array(size_of(whole)), np.array(size_of(page))
    downsample = float(full.max() / size[full.argmax()])
    return downsample if downsample > 1 and np.abs(size - full / downsample).max() <= 2 else 0


def _is_same_scale(one: Mpp, other: Mpp) -> bool:
    return bool(one and other and abs(one[0] / other[0] - 1) <= MPP_SLACK)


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
        raise InputError(NOT_RGB, Fault.NOT_BRIGHTFIELD)
    if len(pages) != np.prod([*stacked.values()]):
        raise InputError("not all of its planes are in this file; export it as one tiled OME-TIFF", Fault.UNSUPPORTED)
    places = np.arange(len(pages)).reshape([*stacked.values()])
    if "channel" in stacked:
        places = np.moveaxis(places, [*stacked].index("channel"), -1)[..., colours]
    return [tuple(pages[at] for at in row) for row in places.reshape(-1, stacked.get("channel", 1))]


def _colour_order(pixels: dict[str, object]) -> list[int]:
    channels = pixels.get("Channel")
    listed = channels if isinstance(channels, list) else []
    initials = [OME_COLOURS.get(each.get("Color"), str(each.get("Name", "?"))[:1].lower()) for each in listed]
    return list(map(initials.index, "rgb")) if sorted(initials) == sorted("rgb") else [0, 1, 2]


@dataclass(frozen=True, eq=False)
class Listed:
    series: tifffile.TiffPageSeries
    pixels: dict[str, object]
    """OME's description of it."""
    mpp: Mpp
    flattened: list["Listed"] = field(default_factory=list)
    """Its coarser levels, where a converter has made each an image of its own."""

    def levels(self) -> list[list[Picture]]:
        """The focal planes of each."""
        return [_planes(level, _colour_order(self.pixels)) for level in self.series.levels]

    def has_as_level(self, other: "Listed") -> bool:
        """It is compared with the nearest level, since a far coarser one shows too little of a few tiles."""
        nearest = [self, *self.flattened][-1]
        downsample = _reduction(other.series.keyframe, nearest.series.keyframe)
        if not downsample or other.series.axes != self.series.axes:
            return False
        fine, coarse = nearest.levels()[0], other.levels()[0]
        return len(fine) == len(coarse) and _look_alike(fine[0], coarse[0], downsample, if_blank=False)

    def scene(self) -> Scene:
        by_level = self.levels()
        by_level += [each.levels()[0] for each in self.flattened if len(by_level) == 1]
        planes = [list(pyramid) for pyramid in zip(*by_level, strict=True)]
        if not all(_look_alike(one[0], other[0], 1) for one, other in pairwise(planes)):
            raise InputError(
                "its stack holds different pictures, not focal planes; export each as a file of its own",
                Fault.UNSUPPORTED,
            )
        return Scene(planes, self.mpp)


def _described_scenes(tiff: tifffile.TiffFile) -> Found:
    """The file says what its images are, and tifffile reads that."""
    images = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"] if tiff.ome_metadata else []
    images = images if isinstance(images, list) else [images]
    unit = MICRONS_PER_NAME.get((tiff.imagej_metadata or {}).get("unit", ""))
    if images and len(images) != len(tiff.series):
        raise InputError("not all of its images are in this file; export it as one tiled OME-TIFF", Fault.UNSUPPORTED)
    described: list[dict[str, object]] = [each["Pixels"] for each in images] or [{} for _ in tiff.series]
    listed = [
        Listed(series, pixels, _ome_mpp(pixels) or _tagged_mpp(series.keyframe, unit))
        for series, pixels in zip(tiff.series, described, strict=True)
    ]
    scans = [each for each in listed if len(listed) == 1 or not NOT_A_SCAN.search(each.series.name)]
    for each in sorted(scans, key=lambda each: -each.series.keyframe.imagewidth):
        if whole := next((other for other in scans if other.has_as_level(each)), None):
            whole.flattened.append(each)
            scans.remove(each)
            listed.remove(each)
    if not scans:
        raise InputError("it holds only a label or an overview; export the scan itself", Fault.UNSUPPORTED)
    unsure = []
    if stated := [each for each in scans if each.mpp]:
        finest = min(stated, key=lambda each: each.mpp or ())
        assert finest.mpp
        unsure = [e for e in listed if (not e.mpp if e in scans else _is_same_scale(e.mpp, finest.mpp))]
        unsure = [each for each in unsure if not _has_label_size(each.series.keyframe, finest.series.keyframe)]
        scans = [each for each in stated if each.mpp and each.mpp[0] < OVERVIEW_FROM * finest.mpp[0]]
    elif len(scans) > 1:
        raise InputError(
            "it holds several images and no µm/px, so a scan cannot be told from a label; export one", Fault.UNSUPPORTED
        )
    return [each.scene() for each in scans], [each.series.keyframe for each in unsure]


def _look_alike(fine: Picture, coarse: Picture, downsample: float, if_blank: bool = True) -> bool:
    if not (is_readable(fine) and is_readable(coarse)):
        return False
    lock = threading.Lock()
    one, other = (TiffTiles(lock, each, Level(0, *size_of(each[0]), 1)) for each in (fine, coarse))
    return show_the_same(one, other, downsample, if_blank)


def _is_level(page: TiffPage, pyramid: Pyramid, is_aperio: bool) -> bool:
    """By its shape and then its content: writers of plain TIFF agree on little, and tifffile knows few steps."""
    full, size = np.array(size_of(pyramid[0][0])), np.array(size_of(page))
    if (
        not page.is_tiled
        or size[full.argmax()] >= full.max()
        or any(size_of(page) == size_of(each[0]) for each in pyramid)
    ):
        return False
    if downsample := _reduction(page, pyramid[0][0]):
        return page.is_reduced or is_aperio or _look_alike(pyramid[0], (page,), downsample)
    padding = size - full / (downsample := 2 ** len(pyramid))
    is_padded = not (size % page.tilewidth).any() and (padding >= 0).all() and (padding < page.tilewidth).all()
    return bool(is_padded and _look_alike(pyramid[0], (page,), downsample))


def _is_padded_copy(page: TiffPage, scan: TiffPage) -> bool:
    """A level whose padding hides its scale. It is of no use, and no scene either."""
    full, size = np.array(size_of(scan)), np.array(size_of(page))
    steps = (
        step
        for step in PYRAMID_STEPS
        if ((padding := size - full // step) >= 0).all() and (padding <= page.tilewidth).all()
    )
    return any(_look_alike((scan,), (page,), step, if_blank=False) for step in steps)


def _plain_scenes(pages: list[TiffPage], vendor: str | None) -> Found:
    first, *others = pages
    mpp, is_aperio = _tagged_mpp(first), vendor == "aperio"
    if vendor == "philips":
        return [Scene([[(page,) for page in pages if page.is_tiled]], mpp)], []
    scenes, unsure = [Scene([[(first,)]], mpp)], []
    for page in others:
        if NOT_A_SCAN.search(f"{page.description}\n{page.tags.valueof('PageName', '')}"):
            continue
        pyramids = (each for scene in scenes for each in scene.planes if _is_level(page, each, is_aperio))
        same_size = (each for each in scenes if size_of(each.planes[0][0][0]) == size_of(page))
        own = _tagged_mpp(page)
        if pyramid := next(pyramids, None):
            pyramid.append((page,))
            pyramid.sort(key=lambda picture: -picture[0].imagewidth)
        elif scene := next(
            (each for each in same_size if is_aperio or _look_alike(each.planes[0][0], (page,), 1)), None
        ):
            scene.planes.append([(page,)])
        elif page.imagewidth > first.imagewidth and own and mpp and OVERVIEW_FROM * own[0] < mpp[0]:
            raise InputError(
                "its first image is only an overview; export the scan alone, or as OME-TIFF", Fault.UNSUPPORTED
            )
        elif page.is_reduced or (is_aperio and not page.is_tiled) or _is_padded_copy(page, first):
            continue
        elif _is_same_scale(own, mpp) and not _has_label_size(page, first):
            scenes.append(Scene([[(page,)]], mpp))
        elif _is_same_scale(own, mpp) or not _has_label_size(page, first):
            unsure.append(page)
    return scenes, unsure


def find_scenes(tiff: tifffile.TiffFile, vendor: str | None) -> Found:
    """`vendor` is OpenSlide's name for the format."""
    pages = [page.aspage() for top in tiff.pages for page in (top, *(top.aspage().pages or ()))]
    file = tiff.filehandle
    file.seek(tiff.pages.next_page_offset or 0)
    cut_off = any(file.read(tiff.tiff.offsetsize))
    if cut_off or any(np.add(page.dataoffsets, page.databytecounts).max() > file.size for page in pages):
        raise InputError("the file is cut off; copy it again", Fault.DAMAGED)
    return _described_scenes(tiff) if is_described(tiff) else _plain_scenes(pages, vendor)


def is_described(tiff: tifffile.TiffFile) -> bool:
    return bool(tiff.is_ome or tiff.is_imagej or tiff.is_qpi)
