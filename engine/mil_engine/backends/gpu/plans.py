"""Engines as a cache: taken from the bundle or the user's cache when they fit, else rebuilt from ONNX."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock

from mil_engine.backends.gpu import tensorrt
from mil_engine.backends.gpu.device import Device
from mil_engine.backends.gpu.encoder import batch_for
from mil_engine.backends.gpu.network import MAX_BATCH, Network
from mil_engine.core import limits
from mil_engine.core.errors import BackendError, ModelError, OutOfDeviceMemoryError
from mil_engine.core.storage import cache_dir, digest, read_cached, write_cached
from mil_engine.model.bundle import HEAD, Bundle

log = logging.getLogger(__name__)

ANY_RTX = "any RTX card from Ampere on"
USUAL_BAG = 10_000


def gpu_name(device: Device | None) -> str:
    return f"{device.name}, sm_{device.capability[0]}{device.capability[1]}" if device else ANY_RTX


def _row_limits(source: str) -> list[int]:
    """To try in turn. An engine's working memory grows with the most rows that it takes, and must fit the card."""
    return [(limits.PATCHES if source == HEAD else MAX_BATCH) // share for share in (1, 4, 16)]


def build_plan(bundle: Bundle, source: str, device: Device | None) -> tuple[bytes, int]:
    """An engine of one of the bundle's ONNX files, tuned for the card's free memory, and the most rows it takes."""
    usual = USUAL_BAG
    if source != HEAD:
        usual = batch_for(device.free_memory(), bundle.recipe.patch_px) if device else MAX_BATCH
    log.info("Building a TensorRT engine of %s for %s; this can take minutes", source, gpu_name(device))

    def build(rows: int) -> tuple[bytes, int]:
        return tensorrt.build_engine(bundle.file(source), min(usual, rows), rows, source != HEAD, device), rows

    *larger, smallest = _row_limits(source)
    for rows in larger:
        try:
            return build(rows)
        except BackendError as error:
            log.info("None for %d rows, so trying fewer: %s", rows, error)
    return build(smallest)


def _stored(device: Device, bundle: Bundle, source: str, cached: Path) -> Iterator[bytes]:
    """Intact engines that claim to fit."""
    if content := read_cached(cached):
        yield content
    for plan in bundle.manifest.plans:
        if (plan.source, plan.runtime) == (source, tensorrt.runtime_name()) and plan.gpu in (gpu_name(device), ANY_RTX):
            try:
                yield bundle.file(plan.file).read_bytes()
            except ModelError as error:
                log.warning("Passing over an engine: %s", error)


def load_network(device: Device, bundle: Bundle, source: str) -> Network:
    hashes = [bundle.manifest.files.get(name) for name in (source, f"{source}.data")]
    cached = cache_dir() / "engines" / f"{digest(gpu_name(device), tensorrt.runtime_name(), hashes)}.plan"

    def load(plan: bytes) -> Network:
        return tensorrt.TensorRtNetwork(device, plan, source != HEAD, cached.with_suffix(".kernels"))

    with ExitStack() as turn:
        with suppress(OSError):  # a cache that cannot be written can still be read
            cached.parent.mkdir(parents=True, exist_ok=True)
            turn.enter_context(FileLock(cached.with_suffix(".lock")))  # a second process waits, and finds the engine
        for plan in _stored(device, bundle, source, cached):
            try:
                return load(plan)
            except OutOfDeviceMemoryError:
                raise
            except BackendError as error:
                log.warning("A stored engine of %s does not fit: %s", source, error)
        plan, _ = build_plan(bundle, source, device)
        write_cached(cached, plan)
    return load(plan)
