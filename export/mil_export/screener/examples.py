"""What a screener is fitted and tried on: coarse pictures of patches, with their exact features."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mil_engine.backends.base import Encoder, Heads, Progress
from mil_engine.core.arrays import Floats, Ints, Pixels
from mil_engine.core.errors import InputError
from mil_engine.core.timing import Seconds
from mil_engine.inputs.features.bag import Bag
from mil_engine.inputs.features.files import read_features
from mil_engine.inputs.slides.slide import SlideOptions
from mil_engine.inputs.source import Source
from mil_engine.model.recipe import Recipe
from mil_engine.patching.patches import patches_of
from mil_engine.patching.reader import read_batches
from mil_engine.scoring.pipeline import open_section
from mil_train.extraction.encoders.probes import probe_patches

log = logging.getLogger(__name__)

TOP_SHARE = 0.3  # of a large slide's examples, taken for their scores

Pick = Callable[[int, int, Floats | None], Ints]
"""From (patches on the slide, patches wanted, their scores if known) to ascending rows."""


@dataclass(frozen=True)
class Examples:
    """Of one slide."""

    pixels: Pixels
    features: Floats
    cells: Ints


def scattered(count: int, wanted: int, scores: Floats | None) -> Ints:
    """To fit on: random patches, and the highest-scoring ones, which are few and matter most."""
    lots = np.random.default_rng(count).random(count)
    if scores is not None:
        lots[np.argsort(-scores)[: round(TOP_SHARE * wanted)]] = -1
    return np.sort(np.argsort(lots)[:wanted])


def band(count: int, wanted: int, scores: Floats | None) -> Ints:
    """To try on: whole rows of the slide, around its top patch or its middle."""
    middle = count // 2 if scores is None else int(scores.argmax())
    first = max(0, min(middle - wanted // 2, count - wanted))
    return np.arange(first, min(first + wanted, count))


@dataclass
class Gatherer:
    recipe: Recipe
    px: int
    heads: Heads
    stored: Mapping[str, Source]
    """Feature files by slide id."""
    start_encoder: Callable[[], Encoder]
    options: SlideOptions

    @cached_property
    def _encoder(self) -> tuple[Encoder, float]:
        """With its patches per second."""
        encoder, probes = self.start_encoder(), patches_of(probe_patches(self.recipe.patch_px))
        start, done = time.monotonic(), 0
        while time.monotonic() - start < 2:
            done += len(encoder.encode(probes))
        return encoder, done / (time.monotonic() - start)

    def _stored(self, slide: Source) -> Bag | None:
        if slide.slide_id not in self.stored:
            return None
        try:
            bag = read_features(self.stored[slide.slide_id])
        except InputError as error:
            log.warning("Not using %s: %s", self.stored[slide.slide_id].path, error)
            return None
        if bag.recipe != self.recipe or (bag.origin and bag.origin.content != slide.content()):
            log.warning("Not using %s: it is of another recipe or slide", self.stored[slide.slide_id].path)
            return None
        return bag

    def _of(self, slide: Source, pick: Pick, wanted: int, seconds: float) -> Examples:
        bag = self._stored(slide)
        options = replace(self.options, force_mpp=bag.layout.mpp) if bag and bag.layout else self.options
        section = open_section(slide.path, self.recipe, options, Seconds())
        with closing(section.slide):
            known = bag and bag.layout and np.array_equal(bag.layout.coords, section.layout().coords)
            if bag and known:
                rows = pick(len(bag.features), wanted, self.heads.run(bag.features).patch_scores.max(axis=1))
            else:
                rows = pick(len(section.patches), max(1, min(wanted, int(seconds * self._encoder[1]))), None)
            patches = replace(section.patches, corners=section.patches.corners[rows])
            features = bag.features[rows] if bag and known else np.array(self._encoder[0].encode(patches))
            coarse = section.coarse(self.px, rows)
            pixels = np.concatenate(list(read_batches(coarse, 32)))
        if patches.damage or coarse.damage:
            raise InputError("it has damaged tiles")
        return Examples(pixels, features, section.cells[rows])

    def gather(
        self, slides: Sequence[Source], pick: Pick, patches: int, seconds: float, fewest: int, progress: Progress
    ) -> list[Examples]:
        """Up to `patches` in all, within `seconds`. If time is short, fewer slides give `fewest` patches each."""
        found: list[Examples] = []
        deadline = time.monotonic() + seconds
        for done, slide in enumerate(slides):
            progress(done, len(slides))
            if (left := deadline - time.monotonic()) <= 0:
                break
            to_come = len(slides) - done
            wanted = (patches - sum(len(each.cells) for each in found)) // to_come
            share = left / to_come
            if slide.slide_id not in self.stored:
                share = min(left, max(share, fewest / self._encoder[1]))
            try:
                found.append(self._of(slide, pick, wanted, share))
            except InputError as error:
                log.warning("Leaving out %s: %s", slide.path, error)
        return found

    def close(self) -> None:
        if "_encoder" in vars(self):
            self._encoder[0].close()
