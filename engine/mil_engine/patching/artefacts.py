"""Telling ink, folds and blur from sound tissue, by a cell's `Texture`. The tissue rule `stain-3` rests on this.

Colour alone cannot: blue ink has the hue of aniline blue, and red ink that of blood. But ink lies on the coverslip,
so it has no detail of its own, and it darkens the gaps in the tissue below it.
"""

from dataclasses import dataclass

import numpy as np

from mil_engine.core.arrays import Floats, Mask
from mil_engine.patching.texture import Texture

PADDING = 6  # of 255; black ink is lighter
FAINT, DENSE = 0.03, 0.12  # optical densities
FLAT = 0.012  # fine curvature, as a share of the glass
SMOOTH = 0.14  # or of the broad curvature
NOISE = 1.0  # in grey levels of broad curvature
# Optical densities of a block's brightest pixel.
BLACK_VEIL, BLUE_VEIL, DEEP_BLUE_VEIL, RED_VEIL = 0.8, 0.45, 2.3, (1.4, 0.9)
FILM, FILM_DETAIL = 0.2, 3  # serum and stained glass stay below this density, and this broad curvature
OPAQUE, GREY = 2, (0.05, 0.05)  # a density; and the most that a grey's densities differ, with a share of them
# A fold is this many times as dense in every colour as the slide's usual tissue, and leaves no gaps.
FOLD_DENSITY, FOLD_VEIL = 1.7, 2.5
# A pale fold must stand out from nearly all the tissue. A dark one need only exceed the median, which it cannot shift.
FOLDS = (0.8, 0.3, 0.25), (0.5, 0.7, 0.5)  # the quantile that is usual, the least veil, and the least share of a cell
FOLD_HUE = 1.35  # the most that one colour deepens beyond another
FOLD_SAMPLE = 10_000  # blocks
BLUE_STAIN_CLEAR, BLUE_STAIN_ALL = 0.15, 0.6  # shares of the tissue


@dataclass(frozen=True)
class Artefacts:
    """Each is [N]. The shares are of a cell."""

    ink: Floats
    tissue: Floats
    """Stained, with detail, and free of ink."""
    under_ink: Floats
    """Detail that shows through ink."""
    solid: Floats
    """More than a film of serum or stain."""
    clear: Floats
    """Grey and not opaque, so that any stain below would show."""
    folded: Mask
    focus: Floats
    """Fine detail over broad detail: 0.3 to 0.6 when sharp, and under 0.2 when blurred by 3 µm."""


def _density(colours: Floats, glass: Floats) -> Floats:
    """[3, N, blocks]"""
    return np.asarray(np.log((glass + 1) / (colours + 1)).transpose(2, 0, 1))


def _has_blue_stain(density: Floats, veil: Floats, detailed: Mask) -> bool:
    blue = detailed & (density[0] > 1.25 * density[1]) & (veil[0] < 0.6 * DEEP_BLUE_VEIL)
    clear = blue & (veil[0] < BLUE_VEIL) & (density[0] > 2 * veil[0])
    pure = blue & (density[2] < 0.5 * density[1])  # unlike green ink over eosin
    return bool(clear.sum() > BLUE_STAIN_CLEAR * detailed.sum() or pure.sum() > BLUE_STAIN_ALL * detailed.sum())


def _folded(density: Floats, veil: Floats, tissue: Mask, among: Mask) -> Mask:
    """[N]. More layers deepen the stain's own hue, where blood and ink bring another."""
    found, rows = np.zeros(len(tissue), bool), (veil > FOLDS[0][1]).any(axis=1)
    sample = np.vstack([density[:, tissue], veil[tissue]])[:, :: 1 + tissue.sum() // FOLD_SAMPLE]
    for quantile, least_veil, share in FOLDS if tissue.any() else ():
        *usual, usual_veil = np.quantile(sample, quantile, axis=1).clip(FAINT)
        times = density[:, rows] / np.reshape(usual, (3, 1, 1))
        is_deeper = (times.min(axis=0) > FOLD_DENSITY) & (times.max(axis=0) < FOLD_HUE * times.min(axis=0))
        blocks = among[rows] & is_deeper & (veil[rows] > max(least_veil, FOLD_VEIL * usual_veil))
        found[rows] |= blocks.mean(axis=1) >= share
    return found


def find_artefacts(texture: Texture, glass: Floats) -> Artefacts:
    density, veil = _density(texture.mean, glass), _density(texture.brightest, glass)
    (red, green, blue), depth = density, density.max(axis=0)
    stained = (depth > FAINT) & (texture.mean.max(axis=2) > PADDING)
    # Faint or darkened tissue has less contrast to show.
    flat = texture.fine < FLAT * texture.mean[..., 1] * np.minimum(1, depth / 0.3) + 0.3
    flat |= texture.fine < SMOOTH * texture.broad
    detailed = stained & ~flat
    is_blue = _has_blue_stain(density, veil, detailed)
    bare = flat & (flat.all(axis=1, keepdims=True) if is_blue else True)
    ink = stained & (
        (veil.min(axis=0) > BLACK_VEIL)
        | ((veil[1] > RED_VEIL[0]) & (veil[2] > RED_VEIL[1]))
        | ((veil[0] > (DEEP_BLUE_VEIL if is_blue else BLUE_VEIL)) & (veil[0] > veil[1]))
        | (bare & (depth > DENSE) & (np.maximum(red, blue) > 0.9 * green))  # H and E both absorb green most
    )
    sound = stained & ~ink
    solid = stained & ((depth > FILM) | (texture.broad > FILM_DETAIL))
    clear = (depth < OPAQUE) & (depth - density.min(axis=0) < GREY[0] + GREY[1] * depth)
    folded = _folded(density, veil[1], sound & (depth > FILM), ~(ink & flat))
    focus = texture.fine.mean(axis=1) / (texture.broad.mean(axis=1) + NOISE)
    shares = (
        each.mean(axis=1, dtype=np.float32)
        for each in (ink, sound & ~flat & (is_blue | (red < 1.1 * green)), ink & ~flat, solid, clear)
    )
    return Artefacts(*shares, folded=folded, focus=focus)  # type: ignore[misc]
