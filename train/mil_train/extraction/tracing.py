"""Tracing the PyTorch modules to ONNX files."""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from onnxscript import ir
from torch import Tensor, nn

from mil_engine.backends.base import ENCODER_INPUT, ENCODER_OUTPUT
from mil_engine.core import limits
from mil_engine.core.errors import ModelError, first_line
from mil_train.extraction.encoders.network import PatchEncoder

OPSET = 22  # the first with bf16 convolutions
INLINE_BYTES = 1_900_000_000  # a protobuf message ends at 2 GiB

for chatty in ("torch.onnx", "torch.export", "onnxscript", "onnx_ir"):
    logging.getLogger(chatty).setLevel(logging.ERROR)


def trace(module: nn.Module, example: Tensor, axis: str, names: Sequence[str], path: Path) -> None:
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module,
                (example,),
                input_names=names[:1],
                output_names=names[1:],
                dynamic_shapes=({0: torch.export.Dim(axis, min=1, max=limits.PATCHES)},),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise ModelError(f"PyTorch cannot export {path.name} ({first_line(error.__cause__ or error)})") from error
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    weights = sum(tensor.nbytes for tensor in module.state_dict().values())
    ir.save(program.model, path, external_data=f"{path.name}.data" if weights > INLINE_BYTES else None)


def export_encoder(network: PatchEncoder, patch_px: int, path: Path) -> None:
    example = torch.zeros(2, patch_px, patch_px, 3, dtype=torch.uint8)
    trace(network, example, "batch", [ENCODER_INPUT, ENCODER_OUTPUT], path)
