"""Evening out the channels of each layer's input, since they must share one int8 scale. The features stay the same."""

from collections import defaultdict

import numpy as np
from onnx import NodeProto, helper

from mil_engine.core.arrays import Floats, Pixels
from mil_export.int8.graph import Batches, Graph, rewired
from mil_export.int8.layers import layer_of

STRENGTH = 0.6  # SmoothQuant's alpha. At 1 the channels are even, and the weights have all of the problem
FAINTEST = 0.05  # of the strongest channel; one that is silent in the sample may not be on other slides


def _passes_factors_on(node: NodeProto, values: dict[str, Batches]) -> bool:
    if node.op_type not in ("Relu", "MaxPool", "Add") or not values.keys() >= set(node.input):
        return False
    return len({values[name][0].shape for name in node.input}) == 1


def _factors(graph: Graph, patches: Pixels) -> tuple[dict[str, Floats], set[str]]:
    """Each tensor's factor per channel, shaped to broadcast; and the outputs that inherit it from their inputs."""
    family: dict[str, set[str]] = {}  # tensors that can only be scaled together, as a ResNet's residual stream
    inherited: set[str] = set()
    peaks: dict[str, Floats] = {}
    for node, values in graph.walk(patches):
        if layer := layer_of(node, graph):
            batches = values[node.input[0]]
            others = tuple(np.delete(range(batches[0].ndim), layer.channel_axis))
            peak = np.max([np.abs(batch).max(axis=others) for batch in batches], axis=0)
            peaks[node.input[0]] = peak.reshape(-1, 1, 1) if layer.is_convolution else peak
        elif _passes_factors_on(node, values):
            members = set().union(*(family.get(name, {name}) for name in (*node.input, node.output[0])))
            family |= dict.fromkeys(members, members)
            inherited.add(node.output[0])
    found: dict[frozenset[str], list[Floats]] = defaultdict(list)
    for name, peak in peaks.items():
        found[frozenset(family.get(name, {name}))].append(peak)
    factors: dict[str, Floats] = {}
    for names, each in found.items():
        if len({peak.shape for peak in each}) == 1 and (peak := np.max(each, axis=0)).any():
            factors |= dict.fromkeys(names, np.maximum(peak / peak.max(), FAINTEST) ** -STRENGTH)
    return factors, inherited


def balance(graph: Graph, patches: Pixels) -> Graph:
    """Factors go into the weights on either side where there are any, and into a multiplication where not."""
    factors, inherited = _factors(graph, patches)
    balanced = Graph(graph.shell, [], dict(graph.constants))
    constant = balanced.constant

    def multiply(source: str, factor: Floats, target: str) -> NodeProto:
        return helper.make_node("Mul", [source, constant(f"{target}.factor", factor)], [target])

    for node in graph.nodes:
        inputs, first, pending = list(node.input), node.output[0], [name for name in node.output if name in factors]
        if layer := layer_of(node, graph):
            weight = layer.weight
            if inputs[0] in factors:
                weight = weight / (factors[inputs[0]] if layer.is_convolution else factors[inputs[0]][:, None])
            if layer.is_convolution and pending and factors[first].ndim == 3:
                weight, pending = weight * factors[first][:, None], []
                if inputs[2:]:
                    inputs[2] = constant(f"{first}.bias", graph.constants[inputs[2]] * factors[first].ravel())
            inputs[1] = constant(f"{first}.weight", weight)
        elif first in inherited:
            pending = []
        elif node.op_type != "Shape":
            for index, name in enumerate(node.input):
                if name in factors:
                    inputs[index] = f"{first}.input{index}"
                    balanced.nodes.append(multiply(name, np.reciprocal(factors[name]), inputs[index]))
        balanced.nodes.append(
            rewired(node, inputs, [f"{name}.plain" if name in pending else name for name in node.output])
        )
        balanced.nodes += [multiply(f"{name}.plain", factors[name], name) for name in pending]
    return balanced
