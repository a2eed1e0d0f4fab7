"""The tissue rules: which cells of the grid are worth encoding, and what tissue cannot be judged.

`stain-1` and `stain-2` go by the overview's colours. `stain-3` also goes by the closer look, which the others take only
to find what is hidden. A rule's name is part of the recipe. A change that moves its results needs a new name.
"""

from dataclasses import dataclass

import numpy as np

from mil_engine.core import limits
from mil_engine.core.arrays import Floats, Mask
from mil_engine.core.errors import Fault, InputError, NoTissueError
from mil_engine.core.threads import MayStop
from mil_engine.inputs.slides.base import SlideFile
from mil_engine.model.recipe import Recipe
from mil_engine.patching.agreement import cell_colours, require_same
from mil_engine.patching.artefacts import find_artefacts
from mil_engine.patching.colours import colour_shares
from mil_engine.patching.geometry import Grid
from mil_engine.patching.neighbourhood import densest_place, in_clusters, reachable
from mil_engine.patching.overview import PX_PER_PATCH, Overview
from mil_engine.patching.texture import Tally, measure_texture

MIN_SHARE = 0.15  # of a patch, stained
INKED, CLEAR = 0.25, 0.75  # of a patch
SOFT, SOFTER = 0.21, 0.5  # a focus, and a share of the upper quartile of the slide's
RIM_UM, INK_REACH_UM = 200, 1000
# Hidden tissue needs review from the smaller of this share and this area, and never for a lone patch.
HIDDEN_SHARE, HIDDEN_MM2, FEWEST_HIDDEN = 0.01, 0.5, 2
FOLD_MM2 = 0.08  # real folds are narrow, so they count from less where their patches touch


@dataclass(frozen=True)
class Tissue:
    """Each array but `appearance` is [rows, columns]."""

    kept: Mask
    marks: Mask
    """Cells left out as pen or coverslip edge."""
    focus: Floats
    hidden: dict[str, Mask]
    """Tissue that cannot be judged, kept or not, by what is wrong with it."""
    appearance: Floats
    """[kept cells, measures], from the closer look."""
    met_damage: bool
    """Whether that look met a damaged tile."""

    @property
    def marks_share(self) -> float:
        return float(self.marks.sum() / (self.marks.sum() + self.kept.sum()))

    @property
    def all_hidden(self) -> Mask:
        return np.asarray(np.logical_or.reduce([*self.hidden.values()]))

    def doubts(self, grid: Grid, patch_um: float) -> list[str]:
        total = (self.kept | self.all_hidden).sum()
        fewest, found = max(FEWEST_HIDDEN, min(HIDDEN_SHARE * total, HIDDEN_MM2 * 1e6 / patch_um**2)), []
        for cause, cells in self.hidden.items():
            is_one_fold = cause == "folded" and in_clusters(cells, 3).sum() >= FOLD_MM2 * 1e6 / patch_um**2
            if cells.sum() >= fewest or is_one_fold:
                share, place = cells.sum() / total, densest_place(cells, grid)
                found.append(
                    f"about {max(share, 0.001):.1%} of the tissue is {cause}, as at {place}, and could hide a lesion"
                )
        return found


def find_tissue(
    slide: SlideFile, overview: Overview, grid: Grid, glass: Floats, recipe: Recipe, tally: Tally, may_stop: MayStop
) -> Tissue:
    stained, marked = colour_shares(overview, grid, glass, recipe.tissue_rule, may_stop)
    is_marked = marked >= 1 / PX_PER_PATCH
    # A stroke's blurred rim looks like pale stain, so a mostly marked cell needs more than that rim to stay.
    kept = (stained >= MIN_SHARE) & (~is_marked | (stained >= 0.3))
    no_tissue = NoTissueError(
        "no tissue found; look at the scan, and rescan it if there should be some", Fault.NO_TISSUE
    )
    if not kept.any():
        raise no_tissue
    if kept.sum() > limits.PATCHES:
        raise InputError(
            f"{kept.sum():,} patches are over the limit of {limits.PATCHES:,}; check its µm/px", Fault.DOUBTFUL_SCALE
        )
    seen = kept | is_marked
    texture = measure_texture(slide, grid, np.argwhere(seen)[:, ::-1], recipe.patch_um, tally, may_stop)
    if len(slide.levels) > 1:
        whole = ~texture.damaged
        require_same(texture.mean.mean(axis=1)[whole], cell_colours(overview, grid)[seen][whole], glass)
    found = find_artefacts(texture, glass)

    def on_grid(values: Floats | Mask) -> Floats:
        laid = np.zeros(seen.shape, np.float32)
        laid[seen] = values
        return laid

    judged = on_grid(1 - texture.damaged.astype(np.float32)) > 0  # damage is reported where its patches are encoded
    ink, tissue, focus = map(on_grid, (found.ink, found.tissue, found.focus))
    inked = judged & ((ink >= INKED) | ((ink > 0) & (tissue < 0.5)) | ~kept)
    inked |= reachable(inked, judged & (tissue < MIN_SHARE), max(1, round(RIM_UM / recipe.patch_um)))
    sound = kept & ~inked
    if recipe.tissue_rule == "stain-3":
        is_pen_alone = inked.sum() > sound.sum() and not (sound & (tissue >= 0.5) & (focus >= SOFT)).any()
        kept = sound & (not is_pen_alone)
    if not kept.any():
        raise no_tissue
    soft = focus < max(SOFT, SOFTER * float(np.quantile(focus[kept], 0.75)))
    solid, folded = on_grid(found.solid), judged & (on_grid(found.folded) > 0)
    veiled = inked & ~folded & (on_grid(found.clear) < CLEAR)
    covered = reachable(sound & (np.minimum(tissue, solid) >= 0.5), veiled, round(INK_REACH_UM / recipe.patch_um))
    hidden = {
        "under pen or another mark": in_clusters(covered & (ink > 0), 3)
        | in_clusters(veiled & (on_grid(found.under_ink) >= 0.75)),
        "out of focus": in_clusters(sound & judged & ~folded & (np.minimum(stained, solid) >= 0.3) & soft),
        "folded": folded,
    }
    return Tissue(kept, seen & ~kept, focus, hidden, texture.appearance()[kept[seen]], bool(texture.damaged.any()))
