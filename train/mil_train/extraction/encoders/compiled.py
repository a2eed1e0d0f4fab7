"""The encoder in OpenVINO, which is faster on a CPU than PyTorch, by way of a cached ONNX graph."""

import logging
from importlib.metadata import version
from pathlib import Path

from mil_engine.backends.base import Encoder, Runtime
from mil_engine.backends.choose import backend_module
from mil_engine.core.errors import BackendError, ModelError
from mil_engine.core.precision import Precision
from mil_engine.core.storage import cache_dir, digest, file_sha256, temporary_name
from mil_engine.model.recipe import Recipe
from mil_train.extraction.encoders.network import PatchEncoder

log = logging.getLogger(__name__)

LARGEST_BYTES = 400_000_000  # beyond ViT-B, a second copy on disk and in memory is too high a price


def _graph(network: PatchEncoder, recipe: Recipe) -> Path:
    """A graph's name is its hash, so a damaged one is traced again."""
    versions = map(version, ("slidemil", "torch", "timm", "transformers"))
    key = digest(recipe.model_dump(exclude={"patch_um", "tissue_rule", "stain"}), *versions)
    folder = cache_dir() / "encoders" / key
    for path in folder.glob("*.onnx"):
        if file_sha256(path) == path.stem:
            return path
    from mil_train.extraction.tracing import export_encoder

    folder.mkdir(parents=True, exist_ok=True)
    log.info("Preparing %s for OpenVINO, once", recipe.encoder)
    partial = temporary_name(folder / "encoder.onnx")
    try:
        export_encoder(network, recipe.patch_px, partial)
        return partial.replace(folder / f"{file_sha256(partial)}.onnx")
    finally:
        partial.unlink(missing_ok=True)


def openvino_precisions(network: PatchEncoder) -> list[Precision]:
    """Fastest first. Raises `BackendError` if OpenVINO is missing or the encoder too large."""
    if sum(weight.nbytes for weight in network.parameters()) > LARGEST_BYTES:
        raise BackendError("the encoder is too large to keep a second copy")
    return backend_module("openvino").precisions(Runtime())


def openvino_encoder(network: PatchEncoder, recipe: Recipe, precision: Precision) -> Encoder:
    from mil_engine.backends.openvino_cpu import OpenVinoEncoder

    try:
        return OpenVinoEncoder(_graph(network, recipe), precision)
    except (ModelError, OSError) as error:
        raise BackendError(str(error)) from error
