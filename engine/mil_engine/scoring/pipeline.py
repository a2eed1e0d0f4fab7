"""The one path from a slide to features, for training and for scoring alike."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mil_engine.backends.base import Encoder, Features, Progress
from mil_engine.core.arrays import Floats, Ints, Mask
from mil_engine.core.errors import Fault, InputError
from mil_engine.core.threads import MayStop, never_stop
from mil_engine.core.timing import Seconds
from mil_engine.inputs.features.bag import Layout
from mil_engine.inputs.slides.base import SlideFile
from mil_engine.inputs.slides.slide import SlideOptions, microns_per_pixel, open_slide, scale_doubts
from mil_engine.model.recipe import Recipe
from mil_engine.patching.agreement import LevelsDifferError, check_level, lost_tissue
from mil_engine.patching.colours import find_glass
from mil_engine.patching.geometry import Grid, lay_grid
from mil_engine.patching.overview import Overview, read_overview
from mil_engine.patching.patches import Patches
from mil_engine.patching.stain import Stain, measure_stain
from mil_engine.patching.texture import Tally, tally_blocks
from mil_engine.patching.tissue import Tissue, find_tissue


@dataclass(frozen=True)
class Section:
    """An open slide whose tissue has been found. Close `slide` when done."""

    slide: SlideFile
    mpp: float
    mpp_assumed: bool
    grid: Grid
    overview: Overview
    tissue: Tissue
    patches: Patches
    stain: Stain | None
    doubts: list[str]

    @property
    def cells(self) -> Ints:
        """[N, 2]: each patch's (column, row)."""
        return self.patches.corners // self.grid.side

    @property
    def stain_depth(self) -> Floats | None:
        return self.stain.depth if self.stain else None

    def layout(self, kept: Mask | slice = slice(None)) -> Layout:
        return Layout(
            self.grid.level0(self.cells[kept]),
            round(self.grid.side_level0),
            self.mpp,
            origin=self.slide.origin,
            mpp_assumed=self.mpp_assumed,
            focus=self.tissue.focus[self.tissue.kept][kept],
        )


@dataclass(frozen=True)
class Encoded:
    features: Features
    layout: Layout
    damaged: int
    """Patches left out."""


def _locate(
    slide: SlideFile, mpp: float, recipe: Recipe, options: SlideOptions, may_stop: MayStop, tally: Tally
) -> tuple[Grid, Overview, Tissue, list[str]]:
    """Where the tissue is, and doubts about the levels. If those differ, level 0 alone is read."""
    grid = lay_grid(slide.levels, mpp, recipe.patch_um, recipe.patch_px)
    overview = read_overview(slide, grid, options.max_damaged > 0, may_stop)
    glass = find_glass(overview, recipe.tissue_rule)
    with suppress(LevelsDifferError):
        for level in {slide.levels[0], grid.level} if len(slide.levels) > 1 else ():
            check_level(slide.tiles(level, grid.side), overview, grid, glass)
        return grid, overview, find_tissue(slide, overview, grid, glass, recipe, tally, may_stop), []
    slide.levels = slide.levels[:1]
    slide.note = "; ".join(filter(None, [slide.note, "its levels differ, so only level 0 was read"]))
    grid = lay_grid(slide.levels, mpp, recipe.patch_um, recipe.patch_px)
    fine = read_overview(slide, grid, options.max_damaged > 0, may_stop)
    glass = find_glass(fine, recipe.tissue_rule)
    doubts = lost_tissue(overview, fine, grid, glass, options.max_damaged) if grid.columns and grid.rows else []
    return grid, fine, find_tissue(slide, fine, grid, glass, recipe, tally, may_stop), doubts


def open_section(
    path: Path,
    recipe: Recipe,
    options: SlideOptions,
    seconds: Seconds,
    may_stop: MayStop = never_stop,
    tally: Tally = tally_blocks,
) -> Section:
    with seconds.stage("open"):
        slide = open_slide(path)
    try:
        mpp, mpp_assumed = microns_per_pixel(slide, options)
        with seconds.stage("tissue"):
            grid, overview, tissue, doubts = _locate(slide, mpp, recipe, options, may_stop, tally)
        doubts += [*slide.doubts, *([] if mpp_assumed else scale_doubts(slide, mpp))]
        cells = np.argwhere(tissue.kept)[:, ::-1]
        with seconds.stage("open"):
            tiles = slide.tiles(grid.level, grid.side)
        patches, stain = Patches(tiles, cells * grid.side, grid.side, recipe.patch_px, recipe.resample), None
        if recipe.stain != "none":
            with seconds.stage("stain"):
                stain = measure_stain(patches, overview, recipe.patch_um, may_stop)
            patches.curves = stain.curves()
    except BaseException:
        slide.close()
        raise
    return Section(
        slide,
        mpp,
        mpp_assumed,
        grid,
        overview.within(4096),
        tissue,
        patches,
        stain,
        [*doubts, *tissue.doubts(grid, recipe.patch_um)],
    )


def encode_sound(
    patches: Patches, grid: Grid, encoder: Encoder, options: SlideOptions, progress: Progress
) -> tuple[Features, Mask]:
    """The features of the undamaged patches, and which patches are damaged."""
    features = encoder.encode(patches, progress)
    damaged = patches.damaged()
    if damaged.mean() > options.max_damaged:
        raise InputError(
            f"{patches.describe_damage(grid.level)}, under {damaged.sum()} of {len(patches)} tissue patches; "
            "copy or scan the slide again, or accept a share with --max-damaged",
            Fault.DAMAGED,
        )
    return np.asarray(features)[~damaged] if damaged.any() else features, damaged


def encode_section(section: Section, encoder: Encoder, options: SlideOptions, progress: Progress) -> Encoded:
    features, damaged = encode_sound(section.patches, section.grid, encoder, options, progress)
    return Encoded(features, section.layout(~damaged), int(damaged.sum()))
