"""Building the Q/DQ graph, with the sample running through it and through the fp32 graph side by side."""

from pathlib import Path

import numpy as np
from onnx import NodeProto, helper

from mil_engine.backends.base import ENCODER_INPUT
from mil_engine.core.arrays import Pixels
from mil_export.int8.balance import balance
from mil_export.int8.graph import Batches, Graph, rewired
from mil_export.int8.layers import Layer, layer_of
from mil_export.int8.placement import Placement, Shift
from mil_export.int8.rounding import Rounded, fit_layer, tensor_step


class _Builder:
    """The int8 graph so far, and the sample's values in it. A tensor that will be shifted is uint8 until the end."""

    def __init__(self, exact: Graph) -> None:
        self.graph = Graph(exact.shell, [], dict(exact.constants))
        self.values: dict[str, Batches] = {}
        self.grids: dict[str, list[str]] = {}
        """A held tensor's step and zero point, by the constants' names."""
        self._layers: dict[str, Rounded] = {}

    def add(self, node: NodeProto) -> None:
        self.graph.nodes.append(node)
        self.values |= self.graph.run(node, self.values)

    def add_layer(self, layer: Layer, rounded: Rounded, output: str) -> None:
        name, source, constant = layer.node.output[0], layer.node.input[0], self.graph.constant
        self._layers[name] = rounded
        stored = [
            constant(f"{name}.integers", layer.shaped(rounded.integers).numpy()),
            constant(f"{name}.steps", rounded.steps.numpy()),
            constant(f"{name}.zeros", np.zeros(len(rounded.steps), np.int8)),
        ]
        weight, bias = f"{name}.dequantised", constant(f"{name}.bias", rounded.bias.numpy())
        axis = 0 if layer.is_convolution else 1
        self.graph.nodes.append(helper.make_node("DequantizeLinear", stored, [weight], axis=axis))
        self.values[weight] = [layer.shaped(rounded.matrix()).contiguous().numpy()] * len(self.values[source])
        if layer.is_convolution:
            self.add(rewired(layer.node, [source, weight, bias], [output]))
        else:
            self.add(rewired(layer.node, [source, weight], [f"{name}.product"]))
            self.add(helper.make_node("Add", [f"{name}.product", bias], [output]))

    def new_grid(self, source: str, unsigned: bool) -> list[str]:
        zero = np.array(0, np.uint8 if unsigned else np.int8)
        step = np.array(tensor_step(self.values[source], np.iinfo(zero.dtype).max), np.float32)
        return [self.graph.constant(f"{source}.step", step), self.graph.constant(f"{source}.zero", zero)]

    def add_rounding(self, source: str, output: str, grid: list[str]) -> None:
        self.grids[output] = grid
        self.add(helper.make_node("QuantizeLinear", [source, *grid], [f"{output}.int8"]))
        del self.values[source]
        self.add(helper.make_node("DequantizeLinear", [f"{output}.int8", *grid], [output]))

    def make_signed(self, name: str, shift: Shift) -> None:
        constants, nodes, (step, zero) = self.graph.constants, self.graph.nodes, self.grids[name]
        offset = 128 * constants[step]
        constants[zero] = np.array(0, np.int8)
        constants[f"{shift.maker}.bias"] -= offset
        for reader in shift.readers:
            constants[f"{reader}.bias"] += offset * self._layers[reader].matrix().sum(1).numpy()
        for addend in shift.addends:
            constants[f"{addend}.bias"] += offset
        rounding = next(index for index, node in enumerate(nodes) if node.output[0] == f"{name}.int8")
        nodes[rounding].input[0] = nodes[rounding - 1].input[0]
        del nodes[rounding - 1]  # the ReLU


def quantise(exact: Path, out: Path, patches: Pixels) -> None:
    """Write the int8 form of the graph `exact`, fitted to `patches`."""
    graph = balance(Graph.load(exact), patches)
    placement, built = Placement(graph), _Builder(graph)
    for node, values in graph.walk(patches):
        built.values = {name: built.values[name] for name in values if name in built.values}
        built.values[ENCODER_INPUT] = values[ENCODER_INPUT]
        outputs = [f"{name}.unrounded" if name in placement.held else name for name in node.output]
        if layer := layer_of(node, graph):
            built.add_layer(layer, fit_layer(layer, built.values[node.input[0]], values[node.output[0]]), outputs[0])
        else:
            built.add(rewired(node, outputs=outputs))
        for source, name in zip(outputs, node.output, strict=True):
            if name in placement.held:
                pooled = built.grids.get(node.input[0]) if node.op_type == "MaxPool" else None
                built.add_rounding(source, name, pooled or built.new_grid(source, name in placement.shifts))
    for name, shift in placement.shifts.items():
        built.make_signed(name, shift)
    built.graph.save(out)
