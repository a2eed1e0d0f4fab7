"""The patches that int8 is fitted to."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from mil_engine.core.arrays import Pixels
from mil_engine.core.errors import InputError
from mil_engine.core.timing import Seconds
from mil_engine.inputs.slides.slide import SlideOptions
from mil_engine.inputs.source import Source
from mil_engine.model.recipe import Recipe
from mil_engine.patching.reader import read_batches
from mil_engine.scoring.pipeline import open_section
from mil_train.extraction.encoders.probes import probe_patches

PIXELS = 96 * 224**2  # the fit holds a few layers' outputs for all of them at once
FEWEST, MOST = 16, 512
PROBES = 4  # more would cost accuracy on real tissue


def sample_patches(recipe: Recipe, slides: Sequence[Source], options: SlideOptions) -> Pixels:
    """An equal share from each slide, and a few probes, so that the fit also holds for tissue unlike these slides'."""
    rng, batches = np.random.default_rng(0), []
    count = min(max(PIXELS // recipe.patch_px**2, FEWEST), MOST)
    for index in rng.permutation(len(slides))[:count]:
        try:
            section = open_section(slides[index].path, recipe, options, Seconds())
        except InputError as error:
            raise InputError(f"{slides[index].path}: {error}") from error
        with closing(section.slide):
            chosen = np.sort(rng.permutation(len(section.patches))[: -(-count // len(slides))])
            patches = replace(section.patches, corners=section.patches.corners[chosen])
            batches.append(np.concatenate(list(read_batches(patches, 8)))[~patches.damaged()])
    return np.concatenate([probe_patches(recipe.patch_px)[:PROBES], rng.permutation(np.concatenate(batches))[:count]])
