"""The ensemble as `head.onnx`."""

from pathlib import Path

import torch

from mil_engine.backends.base import HEAD_INPUT, HEAD_OUTPUTS
from mil_train.extraction.tracing import trace
from mil_train.network.ensemble import Ensemble


def export_head(ensemble: Ensemble, width: int, path: Path) -> None:
    trace(ensemble, torch.zeros(1000, width), "patches", [HEAD_INPUT, *HEAD_OUTPUTS], path)
