"""Our calls against NVIDIA's real packages, as far as that goes without a GPU."""

import ctypes
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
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
from mil_engine.core.storage import file_sha256
from mil_engine.model.bundle import HEAD, Bundle
from mil_engine.model.task import Task
from mil_export.heads import export_head
from mil_train.config import ModelConfig
from mil_train.network.ensemble import Ensemble
from mil_train.network.model import Network


def test_cuda_bindings_take_our_calls(lab):
    environment = os.environ | {"LD_LIBRARY_PATH": str(host_driver().parent), "PYTHONPATH": os.pathsep.join(sys.path)}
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
        tensorrt.build_engine(tmp_path / "top.onnx", 100, 1000, False, None)


@pytest.fixture
def stand_ins(monkeypatch):
    """Objects with the real classes' members, since the real ones need a GPU."""
    trt = tensorrt.library()
    kinds = trt.Runtime, trt.ICudaEngine, trt.IExecutionContext, trt.IRuntimeConfig, trt.IRuntimeCache
    runtime, engine, context, config, cache = (mock.Mock(spec_set=kind) for kind in kinds)
    runtime.deserialize_cuda_engine.return_value, engine.create_execution_context.return_value = engine, context
    engine.create_runtime_config.return_value, config.create_runtime_cache.return_value = config, cache
    engine.num_io_tensors, engine.get_tensor_mode.return_value = 2, trt.TensorIOMode.INPUT
    engine.get_tensor_profile_shape.return_value = [trt.Dims([rows, 8]) for rows in (1, 10, 64)]
    context.update_device_memory_size_for_shapes.return_value, cache.serialize.return_value = 4096, b"kernels"
    monkeypatch.setattr(trt, "Runtime", lambda logger: runtime)
    return SimpleNamespace(trt=trt, engine=engine, context=context, config=config, cache=cache)


def bound(device, one_shape, kernels):
    network = tensorrt.TensorRtNetwork(device, b"plan", one_shape, kernels)
    arrays = [Buffer(device).array(network.stream, shape) for shape in ((5, 8), (5, 2))]
    return network, arrays, network.bind({"x": arrays[0]}, {"y": arrays[1]}, repeated=one_shape)


def test_running_an_engine_uses_only_what_the_real_classes_have(stand_ins, tmp_path):
    device, context = HostDevice(), stand_ins.context
    with device.current():
        network, arrays, run = bound(device, False, tmp_path / "kernels")
        run()
        assert context.mock_calls == [
            mock.call.set_input_shape("x", (5, 8)),
            *(mock.call.set_tensor_address(name, array.address) for name, array in zip("xy", arrays, strict=True)),
            mock.call.update_device_memory_size_for_shapes(),
            mock.call.set_device_memory(list(device.blocks)[-1], 4096),
            *2 * [mock.call.execute_async_v3(network.stream.handle)],
        ]
        assert network.max_rows == 64
        context.execute_async_v3.return_value = False
        with pytest.raises(BackendError, match="failed to run"):
            run()


@pytest.mark.parametrize("capturable", [True, False])
def test_tensorrt_rtx_specialises_before_a_graph_is_captured_and_keeps_its_kernels(stand_ins, tmp_path, capturable):
    device, trt, config = HostDevice(), stand_ins.trt, stand_ins.config
    device.capture, stand_ins.context.is_stream_capturable.return_value = mock.Mock(), capturable
    with device.current():
        _, _, run = bound(device, True, tmp_path / "kernels")
        assert (run is device.capture.return_value) == capturable
        assert (
            config.dynamic_shapes_kernel_specialization_strategy == trt.DynamicShapesKernelSpecializationStrategy.EAGER
        )
        ours = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        config.set_execution_context_allocation_strategy.assert_called_once_with(ours)
        config.set_runtime_cache.assert_called_once_with(stand_ins.cache)
        stand_ins.engine.create_execution_context.assert_called_once_with(config)
        stand_ins.cache.deserialize.assert_not_called()
        bound(device, True, tmp_path / "kernels")
        stand_ins.cache.deserialize.assert_called_once_with(b"kernels")


def test_a_tensorrt_that_cannot_start_is_a_backend_error(monkeypatch, tmp_path):
    null = TypeError("pybind11::init(): factory function returned nullptr")
    monkeypatch.setattr(tensorrt.library(), "Runtime", mock.Mock(side_effect=null))
    with pytest.raises(BackendError, match="check the NVIDIA driver"):
        tensorrt.TensorRtNetwork(HostDevice(), b"plan", True, tmp_path / "kernels")


def test_engines_are_built_once_shared_and_rebuilt_when_they_do_not_fit(lab, monkeypatch, tmp_path):
    built = []

    def load(device, plan, *_):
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


def test_an_unwritable_cache_stops_neither_the_bundles_engine_nor_a_new_one(lab, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MIL_CACHE", str(tmp_path / "file"))
    monkeypatch.setattr(tensorrt, "TensorRtNetwork", lambda device, plan, *_: plan)
    monkeypatch.setattr(tensorrt, "build_engine", lambda *_: b"new")
    bundle = Bundle.open(lab.bundle)
    assert plans.load_network(HostDevice(), bundle, HEAD) == bundle.file("head.plan").read_bytes()
    assert plans.load_network(HostDevice(), bundle, "encoder.onnx") == b"new"


@pytest.mark.filterwarnings("ignore:Use del obj")
def test_transmil_builds_for_a_card_of_8_gb_and_only_once(lab, monkeypatch, tmp_path):
    """The real builder, with its working memory held to the card's, as it is beside a real one."""
    task = Task(classes=["a", "b"], has_negative=True)
    export_head(
        Ensemble([Network(1024, task, "transmil", ModelConfig()) for _ in range(3)]).eval(), 1024, tmp_path / HEAD
    )
    trt, tried, build = tensorrt.library(), [], tensorrt.build_engine

    class Builder(trt.Builder):
        def create_builder_config(self):
            config = super().create_builder_config()
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, 7 << 30)
            return config

    monkeypatch.setenv("MIL_CACHE", str(tmp_path))
    monkeypatch.setattr(trt, "Builder", Builder)
    monkeypatch.setattr(tensorrt, "TensorRtNetwork", lambda device, plan, *_: plan)
    monkeypatch.setattr(tensorrt, "build_engine", lambda *given: tried.append(given[2]) or build(*given[:-1], None))
    held = {"files": {HEAD: file_sha256(tmp_path / HEAD)}, "plans": []}
    bundle = Bundle(tmp_path, Bundle.open(lab.bundle).manifest.model_copy(update=held))
    assert plans.load_network(HostDevice(), bundle, HEAD) == plans.load_network(HostDevice(), bundle, HEAD)
    assert tried == [200_000, 50_000]


def test_nvjpeg_is_set_up_again_only_for_another_batch_or_after_a_failure(monkeypatch):
    library, device = mock.Mock(spec_set=list(nvjpeg.SIGNATURES)), HostDevice()
    library.configure_mock(**{f"{name}.return_value": 0 for name in nvjpeg.SIGNATURES})
    monkeypatch.setattr(nvjpeg, "library", lambda: library)
    decoder, set_up = nvjpeg.NvJpeg(device), []
    for count, status in ((4, 0), (4, 0), (4, 3), (4, 0), (2, 0)):
        library.nvjpegDecodeBatched.return_value = status
        with pytest.raises(BackendError) if status else nullcontext():
            decoder.decode([b"tile"] * count, range(count), 8, device.stream())
        set_up.append(library.nvjpegDecodeBatchedInitialize.call_count)
    assert set_up == [1, 1, 1, 2, 3]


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
