"""The int8 encoder: symmetric Q/DQ ONNX, which the CPU runtimes run and TensorRT builds."""

import io
import logging
from collections.abc import Sequence
from contextlib import closing, redirect_stdout
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from mil_engine.arrays import Floats, Pixels
from mil_engine.backends.base import ENCODER_INPUT, ENCODER_OUTPUT
from mil_engine.backends.ort import OrtEncoder
from mil_engine.errors import InputError
from mil_engine.patches import patches_of
from mil_engine.pipeline import Seconds, open_section
from mil_engine.reader import read_batches
from mil_engine.recipe import Recipe
from mil_engine.slides.discover import Source
from mil_engine.slides.slide import SlideOptions
from mil_train.encoders.probes import probe_patches

# isort: split
# After the engine's backend, which switches ONNX Runtime's telemetry off before it loads.
from onnxruntime.quantization import CalibrationDataReader, CalibrationMethod, quantize_static

PATCHES, RANGE_PATCHES = 256, 48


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


class _Reader(CalibrationDataReader):  # type: ignore[misc]
    """One patch at a time, since the calibrator holds every layer's output for all that it is given at once."""

    def __init__(self, patches: Pixels) -> None:
        self._patches = patches

    def __len__(self) -> int:
        return len(self._patches)

    def set_range(self, start_index: int, end_index: int) -> None:
        self._batches = iter([{ENCODER_INPUT: self._patches[start_index:end_index]}])

    def get_next(self) -> dict[str, Pixels] | None:
        return next(self._batches, None)


def _correct(path: Path, found: Floats, exact: Floats) -> None:
    """Append the line through each feature that best restores fp32's. Most of int8's error is such a bias."""
    spread = found.var(axis=0)
    prior = 0.1 * spread.mean()  # holds the slope near 1 for a feature that the sample hardly moves
    slope = (((found - found.mean(axis=0)) * exact).mean(axis=0) + prior) / (spread + prior)
    offset = exact.mean(axis=0) - slope * found.mean(axis=0)
    model = onnx.load(path, load_external_data=False)
    (last,) = (node for node in model.graph.node if ENCODER_OUTPUT in node.output)
    last.output[0] = "uncorrected"
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (slope, offset), ("slope", "offset")))
    model.graph.node.append(onnx.helper.make_node("Mul", ["uncorrected", "slope"], ["sloped"]))
    model.graph.node.append(onnx.helper.make_node("Add", ["sloped", "offset"], [ENCODER_OUTPUT]))
    onnx.save(model, path)


def quantise(exact: Path, out: Path, recipe: Recipe, slides: Sequence[Source], options: SlideOptions) -> None:
    """Write the int8 form of the graph `exact`, fitted to patches of `slides`."""
    # The probes too, so that the ranges hold tissue unlike these slides', and the self-check has a fair chance.
    patches = np.concatenate([probe_patches(recipe.patch_px), sample_patches(recipe, slides, options)])
    logging.getLogger().addFilter(lambda record: "onnxruntime" not in record.pathname)  # it advises the root logger
    with redirect_stdout(io.StringIO()):
        quantize_static(
            exact,
            out,
            _Reader(patches[:RANGE_PATCHES]),
            op_types_to_quantize=["Conv", "MatMul", "Gemm", "Relu", "Add", "MaxPool"],
            per_channel=True,
            reduce_range=True,  # with 8-bit weights, a processor without VNNI overflows its 16-bit sums
            calibrate_method=CalibrationMethod.Percentile,
            use_external_data_format=exact.with_name(f"{exact.name}.data").exists(),
            extra_options={"ActivationSymmetric": True, "QuantizeBias": False, "CalibStridedMinMax": 1},
        )
    _correct(out, *(OrtEncoder(graph).encode(patches_of(patches)) for graph in (out, exact)))
