"""The int8 fit, on small networks of each family."""

import numpy as np
import onnx
import pytest
import timm
import torch

from mil_engine.backends.choose import INT8_SLACK
from mil_engine.backends.gpu import tensorrt
from mil_engine.backends.openvino_cpu import OpenVinoEncoder
from mil_engine.backends.ort import OrtEncoder
from mil_engine.model.parity import feature_error
from mil_engine.patching.patches import patches_of
from mil_export.int8 import quantise as building
from mil_export.int8.balance import balance
from mil_export.int8.graph import Graph
from mil_export.int8.placement import Placement
from mil_export.int8.quantise import quantise
from mil_export.int8.rounding import BLOCK, round_with_feedback
from mil_train.extraction import tracing
from mil_train.extraction.encoders.network import PatchEncoder
from mil_train.extraction.encoders.presets import Preset
from mil_train.extraction.encoders.probes import probe_patches

SIDE = 64
PATCHES = np.stack([part for probe in probe_patches(2 * SIDE) for part in (probe[:SIDE, :SIDE], probe[SIDE:, SIDE:])])
SAMPLE, UNSEEN = PATCHES[:25], PATCHES[25:]
FAMILIES = {
    "resnet50": {"layers": (2, 2, 1, 1), "channels": (16, 16, 16, 16), "zero_init_last": False},
    "test_efficientnet": {},
    "test_vit": {"img_size": SIDE},
}


def features(graph, runtime=OrtEncoder):
    return runtime(graph).encode(patches_of(UNSEEN))


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    """Each family's fp32 graph, with external weights and with channels of uneven strength."""
    folder = tmp_path_factory.mktemp("graphs")
    for name, arguments in FAMILIES.items():
        torch.manual_seed(0)
        body = timm.create_model(name, num_classes=0, **arguments).eval().requires_grad_(False)
        for module in body.modules():
            if isinstance(module, torch.nn.BatchNorm2d | torch.nn.LayerNorm):
                module.weight.uniform_(0.1, 2)
                module.bias.normal_(0, 0.2)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(tracing, "INLINE_BYTES", 1000)
            tracing.export_encoder(PatchEncoder(body, Preset("", name, "", "mean")).eval(), SIDE, folder / name)
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_balancing_changes_the_weights_and_not_the_features(exact, tmp_path, family):
    balanced = balance(Graph.load(exact / family), SAMPLE)
    balanced.save(tmp_path / "balanced.onnx")
    assert feature_error(features(tmp_path / "balanced.onnx"), features(exact / family)) < 1e-3
    assert balanced.constants.keys() > Graph.load(exact / family).constants.keys()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_graph_is_symmetric_near_fp32_in_both_runtimes_and_builds(exact, tmp_path, family):
    quantise(exact / family, out := tmp_path / "int8.onnx", SAMPLE)
    onnx.checker.check_model(out, full_check=True)
    graph = Graph.load(out)
    zeros = [graph.constants[node.input[2]] for node in graph.nodes if node.op_type.endswith("uantizeLinear")]
    assert len(zeros) > 20
    assert all(zero.dtype == np.int8 and not zero.any() for zero in zeros)
    reference, openvino = features(exact / family), OpenVinoEncoder(out, "int8")
    at_export = feature_error(features(out), reference)
    assert at_export < 0.25
    if family == "test_efficientnet":
        # With AVX-512, OpenVINO miscomputes this graph in batches of one or two. The self-check must then refuse it.
        assert not 0.25 <= feature_error(openvino.encode(patches_of(UNSEEN)), reference) <= INT8_SLACK * at_export
        openvino.batch_size = len(UNSEEN)
    assert feature_error(openvino.encode(patches_of(UNSEEN)), reference) < 0.25
    assert tensorrt.build_engine(out, 64, 256, True, None)


def test_shifting_into_signed_integers_keeps_the_features(exact, tmp_path, monkeypatch):
    shifts = Placement(Graph.load(exact / "resnet50")).shifts.values()
    assert any(shift.readers and shift.addends for shift in shifts)
    quantise(exact / "resnet50", tmp_path / "signed.onnx", SAMPLE)
    monkeypatch.setattr(building._Builder, "make_signed", lambda *_: None)
    quantise(exact / "resnet50", tmp_path / "unsigned.onnx", SAMPLE)
    unsigned = features(tmp_path / "unsigned.onnx")
    rounding = feature_error(unsigned, features(exact / "resnet50"))
    assert feature_error(features(tmp_path / "signed.onnx"), unsigned) < rounding  # a near tie may fall either way


def test_feedback_halves_the_error_of_plain_rounding_on_correlated_inputs():
    torch.manual_seed(0)
    width = 2 * BLOCK + 5
    inputs = torch.randn(2000, width // 4) @ torch.randn(width // 4, width) + 0.3 * torch.randn(2000, width)
    weights = 10 * torch.randn(8, width)
    integers = round_with_feedback(weights, (inputs.T @ inputs).double())
    assert integers.equal(integers.round())
    assert (inputs @ (weights - integers).T).norm() < 0.5 * (inputs @ (weights - weights.round()).T).norm()
