"""The int8 encoder: symmetric Q/DQ ONNX, which the CPU runtimes run and TensorRT builds."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from mil_engine.arrays import Pixels
from mil_engine.backends.base import ENCODER_INPUT, ENCODER_OUTPUT
from mil_engine.backends.ort import OrtEncoder
from mil_engine.errors import InputError
from mil_engine.patches import patches_of
from mil_engine.pipeline import Seconds, open_section
from mil_engine.reader import read_batches
from mil_engine.recipe import Recipe
from mil_engine.slides.discover import Source
from mil_engine.slides.slide import SlideOptions

PATCHES = 512


def sample_patches(recipe: Recipe, slides: Sequence[Source], options: SlideOptions) -> Pixels:
    rng, batches = np.random.default_rng(0), []
    for source in slides[:PATCHES]:
        try:
            section = open_section(source.path, recipe, options, Seconds())
        except InputError as error:
            raise InputError(f"{source.path}: {error}") from error
        with closing(section.slide):
            chosen = np.sort(rng.permutation(len(section.patches))[: -(-PATCHES // len(slides))])
            patches = replace(section.patches, corners=section.patches.corners[chosen])
            batches.append(np.concatenate(list(read_batches(patches, 8)))[~patches.damaged()])
    return rng.permutation(np.concatenate(batches))
