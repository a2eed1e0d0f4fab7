"""An ONNX graph to edit, and to run one node at a time."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, helper, numpy_helper

from mil_engine.backends.base import ENCODER_INPUT
from mil_engine.backends.ort import onnxruntime, session_options
from mil_engine.core.arrays import Pixels
from mil_engine.core.machine import cores

BATCH = 4

Batches = list[NDArray[Any]]
"""A tensor's value for each batch of the sample."""


@dataclass
class Graph:
    shell: onnx.ModelProto
    """The versions, the input and the output."""
    nodes: list[NodeProto] = field(default_factory=list)
    constants: dict[str, NDArray[Any]] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> Self:
        model = onnx.load(path, load_external_data=False)
        constants = {each.name: numpy_helper.to_array(each, str(path.parent)) for each in model.graph.initializer}
        ends = helper.make_graph([], model.graph.name, model.graph.input, model.graph.output)
        shell = helper.make_model(ends, ir_version=model.ir_version, opset_imports=model.opset_import)
        return cls(shell, list(model.graph.node), constants)

    def _model(self, nodes: list[NodeProto], inputs: Any, outputs: Any) -> onnx.ModelProto:
        used = dict.fromkeys(name for node in nodes for name in node.input if name in self.constants)
        constants = [numpy_helper.from_array(self.constants[name], name) for name in used]
        graph = helper.make_graph(nodes, self.shell.graph.name, inputs, outputs, constants)
        return helper.make_model(graph, ir_version=self.shell.ir_version, opset_imports=self.shell.opset_import)

    def save(self, path: Path) -> None:
        onnx.save(self._model(self.nodes, self.shell.graph.input, self.shell.graph.output), path)

    def constant(self, name: str, value: NDArray[Any]) -> str:
        self.constants[name] = value
        return name

    def variables(self, node: NodeProto) -> list[str]:
        """The node's inputs that depend on the patches."""
        return [name for name in dict.fromkeys(node.input) if name and name not in self.constants]

    def run(self, node: NodeProto, values: Mapping[str, Batches]) -> dict[str, Batches]:
        """The node's outputs."""
        names, outputs = self.variables(node), list(filter(None, node.output))
        types = [helper.np_dtype_to_tensor_dtype(values[name][0].dtype) for name in names]
        inputs = [helper.make_tensor_value_info(name, kind, None) for name, kind in zip(names, types, strict=True)]
        model = self._model([node], inputs, list(map(helper.make_empty_tensor_value_info, outputs)))
        options = session_options(cores())
        options.enable_cpu_mem_arena = False
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        found = [
            session.run(outputs, {name: values[name][batch] for name in names})
            for batch in range(len(values[ENCODER_INPUT]))
        ]
        return {name: [batch[index] for batch in found] for index, name in enumerate(outputs)}

    def walk(self, patches: Pixels) -> Iterator[tuple[NodeProto, dict[str, Batches]]]:
        """Yield each node once it has run, with the tensors that it or a later node uses or makes."""
        last_use = {name: index for index, node in enumerate(self.nodes) for name in node.input}
        values = {ENCODER_INPUT: np.split(patches, range(BATCH, len(patches), BATCH))}
        for index, node in enumerate(self.nodes):
            values |= self.run(node, values)
            yield node, values
            for name in [name for name in values if name != ENCODER_INPUT and last_use.get(name, 0) <= index]:
                del values[name]


def rewired(node: NodeProto, inputs: list[str] | None = None, outputs: list[str] | None = None) -> NodeProto:
    copy = helper.make_node(node.op_type, inputs or node.input, outputs or node.output, node.name, domain=node.domain)
    copy.attribute.extend(node.attribute)
    return copy
