"""Convolutions and linear layers, seen alike: output rows = input rows @ matrix.T + bias."""

from dataclasses import dataclass
from typing import Any

import torch
from onnx import NodeProto, helper
from torch import Tensor
from torch.nn.functional import unfold

from mil_engine.core.arrays import Floats
from mil_export.int8.graph import Graph


@dataclass(frozen=True)
class Layer:
    node: NodeProto
    weight: Floats
    """[outputs, inputs, height, width] of a convolution, or [inputs, outputs]."""
    settings: dict[str, Any]

    @property
    def is_convolution(self) -> bool:
        return self.weight.ndim == 4

    @property
    def channel_axis(self) -> int:
        """Of its input and its output."""
        return 1 if self.is_convolution else -1

    def matrix(self) -> Tensor:
        weight = torch.tensor(self.weight)
        return weight.flatten(1) if self.is_convolution else weight.T

    def shaped(self, matrix: Tensor) -> Tensor:
        """The inverse of `matrix`."""
        return matrix.reshape(self.weight.shape) if self.is_convolution else matrix.T

    def input_rows(self, batch: Floats) -> Tensor:
        found = torch.from_numpy(batch)
        if self.is_convolution:
            dilation, padding, stride = (self.settings[name][:2] for name in ("dilations", "pads", "strides"))
            found = unfold(found, self.weight.shape[2:], dilation, padding, stride).transpose(1, 2)
        return found.flatten(0, -2)

    def output_rows(self, batch: Floats) -> Tensor:
        return torch.from_numpy(batch).movedim(self.channel_axis, -1).flatten(0, -2)


def layer_of(node: NodeProto, graph: Graph) -> Layer | None:
    """None for a node that stays in fp32, as grouped and unevenly padded convolutions do."""
    if (
        node.op_type not in ("Conv", "MatMul")
        or graph.variables(node) != node.input[:1]
        or node.input[1] not in graph.constants
    ):
        return None
    weight = graph.constants[node.input[1]]
    if node.op_type == "MatMul":
        return Layer(node, weight, {}) if weight.ndim == 2 else None
    settings: dict[str, Any] = {"group": 1, "dilations": [1, 1], "pads": [0] * 4, "strides": [1, 1]}
    settings |= {each.name: helper.get_attribute_value(each) for each in node.attribute}
    plain = weight.ndim == 4 and settings["group"] == 1 and settings["pads"][:2] == settings["pads"][2:]
    return Layer(node, weight, settings) if plain else None
