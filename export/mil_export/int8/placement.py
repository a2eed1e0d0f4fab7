"""Which tensors are held in int8, and which of those can use the negative half of its range too."""

from collections import defaultdict
from dataclasses import dataclass

from onnx import NodeProto

from mil_export.int8.graph import Graph
from mil_export.int8.layers import layer_of


@dataclass(frozen=True)
class Shift:
    """How a ReLU's output can be stored 128 steps too low, which doubles its levels within symmetric int8.

    Biases take the offset out and put it back, and saturating at -128 is the ReLU. A padded convolution cannot read
    such a tensor, since its zeros would no longer mean zero. Convolutions go by the names of their outputs.
    """

    maker: str
    readers: list[str]
    """They convolve the tensor."""
    addends: list[str]
    """They are added to it."""


class Placement:
    def __init__(self, graph: Graph) -> None:
        layers = [layer for node in graph.nodes if (layer := layer_of(node, graph))]
        self._convolutions = {layer.node.output[0]: layer for layer in layers if layer.is_convolution}
        self._makers = {name: node for node in graph.nodes for name in node.output}
        self._users: dict[str, list[NodeProto]] = defaultdict(list)
        for node in graph.nodes:
            for name in node.input:
                self._users[name].append(node)

        # Layers' inputs, and no more than lets a runtime fuse convolution, residual sum and ReLU into one kernel.
        self.held = {layer.node.input[0] for layer in layers}
        for node in graph.nodes:
            if node.op_type == "Add" and self._convolutions.keys() >= set(node.input):
                self.held.add(node.input[1])
            elif node.op_type == "MaxPool" and node.output[0] in self.held:
                self.held.add(node.input[0])
        relus = [node for node in graph.nodes if node.op_type == "Relu" and node.output[0] in self.held]
        self.shifts = {node.output[0]: shift for node in relus if (shift := self._shift(node))}

    def _biased_by(self, name: str) -> str | None:
        """The convolution whose bias moves this tensor and nothing else."""
        if len(self._users[name]) != 1 or name in self.held or name not in self._makers:
            return None
        if self._makers[name].op_type == "Add":
            return self._addend(self._makers[name])
        return name if name in self._convolutions else None

    def _addend(self, add: NodeProto) -> str | None:
        """A convolution whose bias reaches this sum by one path alone."""
        return next(filter(None, map(self._biased_by, add.input)), None)

    def _shift(self, relu: NodeProto) -> Shift | None:
        if not (maker := self._biased_by(relu.input[0])):
            return None
        shift, users = Shift(maker, [], []), list(self._users[relu.output[0]])
        while users:
            node = users.pop()
            output = node.output[0]
            if output in self._convolutions and not any(self._convolutions[output].settings["pads"]):
                shift.readers.append(output)
            elif node.op_type == "Add" and (addend := self._addend(node)):
                shift.addends.append(addend)
            elif node.op_type == "MaxPool" and output in self.held:
                users += self._users[output]
            else:
                return None
        return shift
