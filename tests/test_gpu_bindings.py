"""Our calls against NVIDIA's real packages, as far as that goes without a GPU."""

import ctypes
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from helpers import cli
from host_gpu import NATIVE, HostDevice, host_driver
from mil_engine.backends.gpu import nvjpeg, ort_cuda, plans, tensorrt
from mil_engine.backends.gpu.device import Buffer
from mil_engine.core.errors import BackendError
from mil_engine.model.bundle import HEAD, Bundle


def test_cuda_bindings_take_our_calls(lab):
    environment = os.environ | {"LD_LIBRARY_PATH": str(host_driver().parent), "PYTHONPATH": str(NATIVE.parent)}
    command = [sys.executable, NATIVE / "drive.py", "cuda-bindings", lab.slide(0)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert (done.stdout, done.returncode) == ("agrees\n", 0), done.stderr


def test_nvjpeg_constants_and_signatures_are_the_headers(tmp_path):
    (header,) = (file.locate() for file in metadata.files("nvidia-nvjpeg") if file.name == "nvjpeg.h")
    text = re.sub(r"//.*", "", Path(header).read_text())
    for name, value in vars(nvjpeg).items():
        if name.startswith(("BACKEND_", "OUTPUT_")):
            assert int(re.search(rf"NVJPEG_{name}\s*=\s*(\d+)", text)[1]) == value
        elif name.startswith("FLAGS_"):
            assert 1 << int(re.search(rf"NVJPEG_{name}\s+\(?1\s*<<\s*(\d+)", text)[1]) == value
    for name, ours in nvjpeg.SIGNATURES.items():
        declared = re.search(rf"NVJPEGAPI {name}\((.*?)\);", text, re.DOTALL)[1].split(",")
        is_pointer = [bool(re.search(r"\*|Handle_t|State_t|Stream_t", argument)) for argument in declared]
        assert is_pointer == [kind not in (ctypes.c_int, ctypes.c_uint) for kind in ours]
        assert getattr(nvjpeg.library(), name).argtypes == ours
    assert ctypes.sizeof(nvjpeg.Image) == 64


def test_bundle_holds_engines_that_tensorrt_recognises(lab):
    bundle = Bundle.open(lab.bundle)
    assert {(plan.source, plan.max_rows) for plan in bundle.manifest.plans} == {
        (HEAD, 200_000),
        ("encoder.fp16.onnx", 256),
    }
    for plan in bundle.manifest.plans:
        assert plan.runtime == tensorrt.runtime_name()
        assert bundle.file(plan.file).stat().st_size > 0.4 * bundle.file(plan.source).stat().st_size


def test_a_profile_warning_stops_the_build(tmp_path):
    ports = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [rows, 4]) for name, rows in (("x", "n"), ("y", 8))]
    node = helper.make_node("TopK", ["x", "k"], ["y", "at"], axis=0)
    graph = helper.make_graph([node], "top", ports[:1], ports[1:], [onnx.numpy_helper.from_array(np.array([8]), "k")])
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10), tmp_path / "top.onnx"
    )
    with pytest.raises(BackendError, match=r"(?i)profile"):
        tensorrt.build_engine(tmp_path / "top.onnx", 100, 1000, None)


def test_running_an_engine_uses_only_what_the_real_classes_have(monkeypatch):
    trt, device = tensorrt.library(), HostDevice()
    runtime, engine, context = (
        mock.Mock(spec_set=kind) for kind in (trt.Runtime, trt.ICudaEngine, trt.IExecutionContext)
    )
    runtime.deserialize_cuda_engine.return_value, engine.create_execution_context.return_value = engine, context
    context.update_device_memory_size_for_shapes.return_value = 4096
    monkeypatch.setattr(trt, "Runtime", lambda logger: runtime)
    with device.current():
        network = tensorrt.TensorRtNetwork(device, b"plan")
        arrays = [Buffer(device).array(network.stream, shape) for shape in ((5, 8), (5, 2))]
        run = network.bind({"x": arrays[0]}, {"y": arrays[1]})
        run()
        assert context.mock_calls == [
            mock.call.set_input_shape("x", (5, 8)),
            *(mock.call.set_tensor_address(name, array.address) for name, array in zip("xy", arrays, strict=True)),
            mock.call.update_device_memory_size_for_shapes(),
            mock.call.set_device_memory(list(device.blocks)[-1], 4096),
            mock.call.execute_async_v3(network.stream.handle),
        ]
        context.execute_async_v3.return_value = False
        with pytest.raises(BackendError, match="failed to run"):
            run()


def test_engines_are_built_once_shared_and_rebuilt_when_they_do_not_fit(lab, monkeypatch, tmp_path):
    built = []

    def load(device, plan):
        if not plan.startswith(device.name.encode()):
            raise BackendError("another GPU's")
        return plan

    monkeypatch.setenv("MIL_CACHE", str(tmp_path))
    monkeypatch.setattr(tensorrt, "TensorRtNetwork", load)
    monkeypatch.setattr(tensorrt, "build_engine", lambda *given: built.append(given) or given[-1].name.encode())
    bundle, device = Bundle.open(lab.bundle), HostDevice()
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: plans.load_network(device, bundle, HEAD), range(4))) == {b"host"}
    assert len(built) == 1
    (cached,) = tmp_path.glob("engines/*.plan")
    cached.write_bytes(cached.read_bytes() + b"damage")
    assert (plans.load_network(device, bundle, HEAD), len(built)) == (b"host", 2)
    device.name = "other"
    assert (plans.load_network(device, bundle, HEAD), len(built)) == (b"other", 3)


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_onnx_runtimes_silent_fall_to_the_cpu_is_an_error(lab, monkeypatch):
    monkeypatch.setattr(ort_cuda.onnxruntime, "preload_dlls", lambda: None)
    monkeypatch.setattr(ort_cuda, "PROVIDER", "AbsentExecutionProvider")
    with pytest.raises(BackendError, match="ONNX Runtime"):
        ort_cuda.load_network(HostDevice(), Bundle.open(lab.bundle), HEAD)
    monkeypatch.setattr(metadata, "distributions", lambda name: [name])
    with pytest.raises(BackendError, match="installed over onnxruntime-gpu"):
        ort_cuda.require_provider()


@pytest.mark.parametrize("asked", [["--backend", "tensorrt"], ["--backend", "cuda"], []])
def test_a_gpu_that_is_not_there_is_an_error_not_a_fall_to_the_cpu(lab, tmp_path, asked):
    done = cli(
        "mil-infer", lab.slide(0), "--model", lab.bundle, "--out", tmp_path / "out", "--device", 99, *asked, status=1
    )
    assert done.stderr.startswith("Error: no backend can run")
    assert not (tmp_path / "out").exists()


def test_devices_lists_every_backend():
    lines = [line.split()[:2] for line in cli("mil-infer", "--devices", "--device", 99).stdout.splitlines()]
    assert lines == [["tensorrt", "unusable"], ["cuda", "unusable"], ["openvino", "usable"], ["onnxruntime", "usable"]]
