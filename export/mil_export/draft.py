"""A bundle while it is built, in a hidden folder, and putting it in place."""

import logging
import shutil
from contextlib import nullcontext, suppress
from itertools import filterfalse
from pathlib import Path

from mil_engine.backends.base import Runtime
from mil_engine.backends.choose import INT8_BACKEND
from mil_engine.backends.gpu import plans, tensorrt
from mil_engine.backends.gpu.backend import gpu_precisions
from mil_engine.backends.gpu.device import Device
from mil_engine.core.errors import BackendError, MilError
from mil_engine.core.machine import AskedDevice
from mil_engine.core.precision import Precision
from mil_engine.core.storage import file_sha256, temporary_name
from mil_engine.inputs.slides.slide import SlideOptions
from mil_engine.inputs.source import numbered
from mil_engine.model.bundle import CARD, HEAD, MANIFEST, PROBES, Bundle, Check, Manifest, Plan, encoder_file
from mil_engine.model.card import Card
from mil_engine.model.recipe import Recipe
from mil_export.checks import check_slides, failure, require
from mil_export.slides import CheckedSlides
from mil_train.extraction.encoders.presets import licence_of
from mil_train.network.checkpoint import Checkpoint

log = logging.getLogger(__name__)

OUR_FILES = (MANIFEST, CARD, HEAD, PROBES, "screener.onnx", "encoder*.onnx", "encoder*.onnx.data", "*.plan")


class Draft:
    def __init__(
        self, folder: Path, checkpoint: Checkpoint, recipe: Recipe | None, note: str, asked: Precision | None
    ) -> None:
        self.folder, self.about, self.recipe, self.note = folder, checkpoint.about, recipe, note
        self.asked = asked
        self.card = (checkpoint.card or Card()).model_copy(update={"licence": licence_of(recipe)})
        self.precisions: list[Precision] = []
        self.checks: list[Check] = []
        self.plans: list[Plan] = []
        self.int8_error: float | None = None
        self.int8_on_cpu = False

    def bundle(self) -> Bundle:
        manifest = Manifest(
            **self.about.rules(),
            recipe=self.recipe,
            recipe_stated=bool(self.recipe and not self.about.recipe),
            peer=self.about.peer,
            note=self.note,
            precisions=[*self.precisions, "fp32"],
            files={path.name: file_sha256(path) for path in sorted(self.folder.iterdir())},
            plans=self.plans,
            parity=self.checks,
            int8_error=self.int8_error,
            int8_on_cpu=self.int8_on_cpu,
            card=self.card,
            trained_on=self.about.trained_on,
        )
        return Bundle(self.folder, manifest)

    def admit(
        self,
        precision: Precision,
        checks: list[Check],
        slides: CheckedSlides | None,
        options: SlideOptions,
        device: AskedDevice,
    ) -> None:
        """Keep a reduced encoder that passes. One that fails is dropped or, if it was asked for, stops the export."""
        self.precisions.append(precision)
        if slides and not failure(checks):
            try:
                checks = checks + check_slides(self.bundle(), precision, slides, options, Runtime(device=device))
            except BackendError as error:
                if precision == self.asked:
                    raise
                log.warning("%s was not checked on your slides: %s", precision, error)
        if precision == self.asked:
            require(checks, "Choose another --precision.")
        if failed := failure(checks):
            log.warning("Leaving out %s: %s", precision, failed)
            self.drop(precision)
        else:
            self.checks += checks

    def try_int8_on_cpu(self, slides: CheckedSlides, options: SlideOptions) -> None:
        """Make it the CPU's default if it passes there. If not, it is dropped unless it was asked for."""
        try:
            checks = check_slides(self.bundle(), "int8", slides, options, Runtime(INT8_BACKEND), with_odds=True)
            failed = failure(checks)
        except BackendError as error:
            failed = str(error)
        if not failed:
            self.int8_on_cpu, self.checks = True, self.checks + checks
        elif self.asked == "int8":
            log.warning("A CPU will use int8 only when told to: %s", failed)
        else:
            log.warning("Leaving out int8: %s", failed)
            self.drop("int8")

    def drop(self, precision: Precision) -> None:
        if precision in self.precisions:
            self.precisions.remove(precision)
        if precision == "int8":
            self.int8_error = None
            self.checks = [check for check in self.checks if encoder_file(precision) not in check.what]
        for path in self.folder.glob(f"{encoder_file(precision)}*"):
            path.unlink()

    def build_engines(self, device: Device | None) -> None:
        bundle, sources = self.bundle(), [HEAD]
        if self.recipe:
            runnable = [each for each in bundle.manifest.precisions if not device or each in gpu_precisions(device)]
            usual = next(each for each in runnable if each != "int8")
            sources += map(encoder_file, {usual, self.asked or usual})
        for source in sources:
            with device.current() if device else nullcontext():
                engine, max_rows = plans.build_plan(bundle, source, device)
            name = source.replace(".onnx", ".plan")
            (self.folder / name).write_bytes(engine)
            fits = {"runtime": tensorrt.runtime_name(), "gpu": plans.gpu_name(device)}
            self.plans.append(Plan(file=name, source=source, max_rows=max_rows, **fits))


def _is_of_same_model(old: Path, new: Path) -> bool:
    with suppress(MilError):
        before, now = (Bundle.open(each).manifest for each in (old, new))
        return (before.rules(), before.recipe, before.files[HEAD]) == (now.rules(), now.recipe, now.files[HEAD])
    return not (old / HEAD).exists()


def publish(folder: Path, out: Path) -> None:
    """Put `folder` in place of an older bundle, which is kept if it is another model's."""
    if out.exists() and not _is_of_same_model(out, folder):
        names = (out.with_stem(name) for name in numbered(f"{out.stem}.earlier"))
        log.warning("%s held another model, which is now %s", out, out.rename(next(filterfalse(Path.exists, names))))
    if not out.exists():
        folder.rename(out)
        return
    old = out.rename(temporary_name(out))
    folder.rename(out)
    for path in old.iterdir():
        if not any(map(path.match, OUR_FILES)):
            path.rename(out / path.name)
    shutil.rmtree(old)
