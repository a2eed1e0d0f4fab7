"""One input while it is scored."""

from collections.abc import Hashable
from datetime import datetime
from importlib.metadata import version

from mil_engine.backends.base import Encoder
from mil_engine.core.errors import Fault, InputError
from mil_engine.core.storage import digest
from mil_engine.core.threads import MayStop, never_stop
from mil_engine.core.timing import Seconds
from mil_engine.inputs.features.bag import Bag
from mil_engine.inputs.identity import Place, identify
from mil_engine.inputs.slides.slide import SlideOptions
from mil_engine.inputs.source import Source
from mil_engine.model.bundle import Bundle
from mil_engine.model.recipe import Recipe
from mil_engine.patching.texture import Tally
from mil_engine.scoring.pipeline import Section, open_section
from mil_engine.scoring.remembering import RememberingEncoder
from mil_engine.scoring.result import Result

VERSION = version("slidemil")


class Reading:
    """Whatever is asked of it is read once. Close it when done."""

    def __init__(
        self, source: Source, options: SlideOptions, may_stop: MayStop = never_stop, place: Place | None = None
    ) -> None:
        """`place` is what was found there, if somebody has looked already."""
        self.source, self.options, self._fingerprint = source, options, source.fingerprint()
        self.place, self._may_stop = place or identify(source), may_stop
        self._bag: Bag | None = None
        self._sections: dict[Recipe, Section] = {}
        self._encoders: dict[tuple[Recipe, Hashable], Encoder] = {}

    def bag(self, seconds: Seconds) -> Bag:
        from mil_engine.inputs.features.files import read_features

        with seconds.stage("open"):
            self._bag = self._bag or read_features(self.source, self.options.force_mpp or self.options.mpp)
        return self._bag

    def section(self, recipe: Recipe, seconds: Seconds, tally: Tally) -> Section:
        if recipe not in self._sections:
            self._sections[recipe] = open_section(
                self.source.path, recipe, self.options, seconds, self._may_stop, tally
            )
        return self._sections[recipe]

    def remembering(self, encoder: Encoder, recipe: Recipe, identity: Hashable) -> Encoder:
        """`encoder` for the recipe's section, sharing its work with the others of that `identity`."""
        if (recipe, identity) not in self._encoders:
            self._encoders[recipe, identity] = RememberingEncoder(encoder, self._sections[recipe].patches, recipe.width)
        return self._encoders[recipe, identity]

    def stamp(self, backend: str, precision: str, place: Place) -> str:
        """The `input_hash` of a result for this file, or for a copy of it."""
        return digest(place.content, place.header, self.options, backend, precision)

    def unscored(self, bundle: Bundle, backend: str, device: str, precision: str) -> Result:
        """All that is known of its result before it is read."""
        return Result(
            slide_id=self.source.slide_id,
            status="error",
            source=self.source.place,
            scored_at=datetime.now().astimezone().isoformat(timespec="seconds"),
            version=VERSION,
            backend=backend,
            device=device,
            precision=precision,
            model=bundle.name,
            model_hash=bundle.hash,
            model_note=bundle.manifest.note,
            threshold=bundle.manifest.calibration.cut,
            rule_in_threshold=bundle.manifest.calibration.rule_in,
            negative_class=bundle.manifest.task.classes[0] if bundle.manifest.task.has_negative else None,
            input_hash=self.stamp(backend, precision, self.place),
            content_hash=self.place.content,
        )

    def has_changed(self) -> bool:
        """A change of its rights or its links is none."""
        if self.source.state() == self.place.state:
            return False
        return self.source.fingerprint() != self._fingerprint or identify(self.source).content != self.place.content

    def require_unchanged(self) -> None:
        if self.has_changed():
            raise InputError("the file changed while it was read; score it again when it is complete", Fault.DAMAGED)

    def forget_features(self) -> None:
        self._bag = None
        self._encoders.clear()

    def close(self) -> None:
        for section in self._sections.values():
            section.slide.close()
