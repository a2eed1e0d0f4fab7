"""Slides to feature files, through the engine's pipeline."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from mil_engine.backends.base import Encoder, Progress, Runtime, no_progress
from mil_engine.backends.choose import start_backend
from mil_engine.core.cluster import spread
from mil_engine.core.errors import InputError, UsageError, within_memory
from mil_engine.core.storage import digest, write_bytes
from mil_engine.core.threads import Closing, one_ahead
from mil_engine.core.timing import Seconds
from mil_engine.inputs.features.bag import Bag, Origin
from mil_engine.inputs.features.files import write_features, written_from
from mil_engine.inputs.identity import identify
from mil_engine.inputs.slides.slide import SlideOptions
from mil_engine.inputs.source import Source
from mil_engine.model.bundle import Bundle
from mil_engine.model.recipe import Recipe
from mil_engine.outputs.pictures import image_bytes, tissue_picture
from mil_engine.scoring.pipeline import Section, encode_section, open_section
from mil_train.extraction.encoders.choice import EncoderChoice
from mil_train.extraction.encoders.load import load_encoder
from mil_train.extraction.encoders.runtime import start_encoder
from mil_train.extraction.ids import FeatureIds
from mil_train.extraction.twins import encode_twins

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Extracted:
    slide_id: str
    status: Literal["ok", "skipped", "error"]
    message: str


@dataclass(frozen=True)
class Job:
    slide_id: str
    origin: Origin
    stamp: str
    section: Section | None
    """None if its features are there already."""


def _first_features(folder: Path) -> tuple[Path | None, Recipe | None]:
    """A readable feature file that is there already, and its recipe."""
    for path in folder.glob("[!.]*.h5"):
        with suppress(OSError, KeyError, ValueError):
            return path, written_from(path)[0]
    return None, None


class Extractor:
    """Holds one loaded encoder, and writes `out/<slide_id>.h5` and `out/tissue/<slide_id>.jpg` for slides."""

    def __init__(self, out: Path, choice: EncoderChoice, options: SlideOptions) -> None:
        self.out, self.options, self._asked = out, options, choice.precision
        self._closing, self._ids = Closing(), FeatureIds(out)
        self.encoder: Encoder
        self.recipe: Recipe
        first, stored = _first_features(out)
        if choice.name.rstrip("/\\").endswith(".mil") or Path(choice.name, "manifest.json").exists():
            bundle = Bundle.open(choice.name)
            self.recipe = bundle.recipe
            if choice.patch_um not in (None, self.recipe.patch_um) or choice.patch_px not in (
                None,
                self.recipe.patch_px,
            ):
                raise UsageError(f"{choice.name} fixes the patch size; leave out --patch-um and --patch-px")
            if choice.recipe not in (None, self.recipe.kind):
                raise UsageError(f"{choice.name} fixes the recipe; leave out --recipe")
            backend = start_backend(
                bundle, Runtime(precision=choice.precision, device=choice.device), for_training=True
            )
            assert backend.encoder
            self.encoder, self.precision = backend.encoder, backend.precision
        else:
            kind = choice.recipe or (stored.kind if stored else None)
            network, self.recipe = load_encoder(replace(choice, recipe=kind), stored)
            self.encoder, self.precision = start_encoder(network, self.recipe, choice.precision, choice.device)
            if self.recipe.kind == "plain" and not choice.recipe:
                log.warning("Keeping the plain recipe of the features in %s; a new folder gets the robust one", out)
        if first:
            self._stored_source(first)

    def _stored_source(self, path: Path) -> str:
        """What an existing file was made from. Features of another recipe are neither mixed in nor overwritten."""
        try:
            recipe, source = written_from(path)
        except (OSError, KeyError, ValueError):
            return ""
        if recipe != self.recipe:
            how = recipe.differences(self.recipe) if recipe else "written by another tool"
            raise UsageError(f"{path} holds features of another recipe ({how}); extract into another folder")
        return source

    def _may_replace(self, stamp: str) -> Callable[[Path], bool]:
        """Format 1 names no slide, and a damaged file has no stamp."""
        return lambda path: self._stored_source(path) in (stamp, "")

    def _open(self, source: Source) -> Job:
        stamp = digest(source.fingerprint(), self.options, self._asked)
        origin = Origin(
            name=source.name, place=source.place, content=source.file_hash(), pixels=identify(source).content
        )
        slide_id = self._ids.find(origin, self._may_replace(stamp))
        is_done = stamp == self._stored_source(self.out / f"{slide_id}.h5")
        section = (
            None
            if is_done
            else open_section(source.path, self.recipe, self.options, Seconds(), self._closing.stop_if_set)
        )
        return Job(slide_id, origin, stamp, section)

    def _write(self, job: Job, section: Section, progress: Progress) -> Extracted:
        encoded = encode_section(section, self.encoder, self.options, progress)
        features = np.asarray(encoded.features)
        twins = encode_twins(section, self.encoder, self.recipe)
        if not (np.isfinite(features).all() and np.isfinite(twins.features).all()):
            raise InputError(f"the encoder gave NaN in {self.precision}; try --precision fp32")
        bag = Bag(
            features,
            encoded.layout,
            self.recipe,
            twins=twins,
            stain_depth=section.stain_depth,
            damaged=encoded.damaged,
            doubts=section.doubts,
            origin=job.origin,
        )
        with self._ids.writing(job.origin, self._may_replace(job.stamp)) as slide_id:
            write_bytes(self.out / "tissue" / f"{slide_id}.jpg", image_bytes(tissue_picture(section), "JPEG"))
            write_features(self.out / f"{slide_id}.h5", bag, self.precision, job.stamp)
        damage = encoded.damaged and f"{encoded.damaged} left out as damaged"
        remarks = filter(None, (f"{len(features)} patches", damage, section.slide.note, *section.doubts))
        return Extracted(slide_id, "ok", "; ".join(map(str, remarks)))

    def extract(self, sources: Iterable[Source], progress: Progress = no_progress) -> Iterator[Extracted]:
        """Go through the slides in order, past any bad one, skipping those already done."""
        self._closing.clear()
        with closing(one_ahead(self._open, sources, self._closing.set)) as openings:
            for source, opening in openings:
                try:
                    with within_memory():
                        job = opening.result()
                    if not job.section:
                        yield Extracted(job.slide_id, "skipped", "already extracted")
                        continue
                    with closing(job.section.slide), within_memory():
                        done = self._write(job, job.section, progress)
                    yield done
                except InputError as error:
                    yield Extracted(source.slide_id, "error", f"{source.path}: {error}")


def extract(
    sources: Sequence[Source],
    out: Path,
    choice: EncoderChoice | None = None,
    options: SlideOptions | None = None,
    ray_address: str | None = None,
    progress: Progress = no_progress,
) -> Iterator[Extracted]:
    """Extract here, or on a Ray cluster whose nodes all see the slides and `out` at the same paths."""
    choice, options, out = choice or EncoderChoice(), options or SlideOptions(), out.absolute()
    if not ray_address:
        extractor = Extractor(out, choice, options)
        with closing(extractor.encoder):
            yield from extractor.extract(sources, progress)
        return

    name = str(Path(choice.name).absolute()) if Path(choice.name).exists() else choice.name
    everywhere = replace(choice, name=name, weights=choice.weights and choice.weights.absolute())

    def start() -> Callable[[Source], Extracted]:
        extractor = Extractor(out, everywhere, options)
        return lambda source: next(extractor.extract([source]))

    def give_up(source: Source, reason: str) -> Extracted:
        return Extracted(source.slide_id, "error", f"{source.path}: {reason}")

    absolute = [source.absolute() for source in sources]
    yield from (extracted for _, extracted in spread(ray_address, start, absolute, choice.device != "cpu", give_up))
