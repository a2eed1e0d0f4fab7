"""Cards that are small, old or dead, on stand-ins for a GPU."""

import json
import os
import subprocess
from unittest import mock

import numpy as np
import pytest
import torch

from helpers import cli, program, read_csv
from host_gpu import HostDevice, Pixelwise, Queued, host_driver, run_cuda_on_host
from mil_engine import Runtime, Scorer
from mil_engine.backends.gpu import ort_cuda
from mil_engine.backends.gpu.device import Buffer
from mil_engine.backends.gpu.encoder import GpuEncoder
from mil_engine.core.errors import BackendError, DeviceLostError
from mil_train.extraction.encoders import cuda, runtime

SMALL_ENCODER = "--encoder", "resnet18", "--patch-um", 64, "--patch-px", 64


@pytest.fixture
def device(monkeypatch):
    return run_cuda_on_host(monkeypatch)


@pytest.fixture
def hungry_heads(device, monkeypatch):
    """Heads that need a megabyte for each patch."""
    load = ort_cuda.load_network

    def load_hungry(device, bundle, source):
        network, scratch = load(device, bundle, source), Buffer(device)
        if source == "head.onnx":
            bind = network.bind
            network.bind = lambda given, wanted: scratch.reserve(len(given["features"]) << 20) and bind(given, wanted)
            network.release = scratch.release
        return network

    monkeypatch.setattr(ort_cuda, "load_network", load_hungry)


@pytest.mark.usefixtures("hungry_heads")
def test_heads_give_back_their_memory_and_run_on_the_cpu_where_they_have_no_room(lab, scorer, device):
    bag = np.random.default_rng(0).random((1000, scorer.bundle.recipe.width), np.float32)
    with Scorer(lab.bundle, Runtime("cuda", "fp32")) as gpu:
        free = device.free_memory()
        for rows in (bag[: int(0.8 * free) >> 20], bag, bag[:10]):
            found, expected = gpu.backend.heads.run(rows), scorer.backend.heads.run(rows)
            assert found.patch_scores == pytest.approx(expected.patch_scores, abs=1e-5)
            assert device.free_memory() > free / 2
        assert gpu.score(lab.slide(13)).probabilities == pytest.approx(
            scorer.score(lab.slide(13)).probabilities, abs=1e-4
        )


def test_a_batch_stays_within_its_engines_rows():
    device = HostDevice()
    with device.current():
        network = Queued(device, Pixelwise(device))
        network.max_rows = 16
        assert GpuEncoder(device, network, 32, 3).batch_size == 16


def test_a_backend_that_fails_to_load_leaves_no_memory_behind(lab, device, monkeypatch):
    monkeypatch.setattr("mil_engine.backends.gpu.tally.FINE_PX", 2)
    with pytest.raises(BackendError, match="other pixels than the CPU"):
        Scorer(lab.bundle, Runtime("cuda", "fp32"))
    assert not device.blocks


def die_at(monkeypatch, device, fatal_call):
    """The context dies in that call of `encode` on a slide's patches, and only the network's library says so."""
    encode, calls = GpuEncoder._encode, []

    def dying(self, patches, progress):
        calls.extend([patches] * (self._px == 64 and len(patches) > 40))
        if len(calls) >= fatal_call:
            device.is_dead = True
            raise BackendError("TensorRT failed to run")
        return encode(self, patches, progress)

    monkeypatch.setattr(GpuEncoder, "_encode", dying)


def test_a_dead_context_ends_mil_infer_and_blames_no_slide(lab, device, monkeypatch, tmp_path):
    die_at(monkeypatch, device, 2)
    options = "--model", lab.bundle, "--out", tmp_path, "--backend", "cuda", "--precision", "fp32"
    said = cli("mil-infer", *map(lab.slide, range(12, 18)), *options, status=1).stderr
    assert said.splitlines()[-1].startswith("Error: the GPU failed (an illegal memory access")
    assert [json.loads(path.read_text())["status"] for path in tmp_path.glob("*/result.json")] == ["ok"]
    assert [row["status"] for row in read_csv(tmp_path / "results.csv")] == ["ok"]


def test_a_dead_context_ends_extraction(lab, device, monkeypatch, tmp_path):
    die_at(monkeypatch, device, 1)
    monkeypatch.setattr("mil_engine.backends.choose.GPU_BACKENDS", ["cuda"])
    options = "--encoder", lab.bundle, "--out", tmp_path, "--device", 0, "--precision", "fp32"
    said = cli("mil-train", "extract", lab.slide(0), lab.slide(1), *options, status=1).stderr
    assert said.count("the GPU failed") == 1
    assert not list(tmp_path.glob("*.h5"))


def test_a_dead_context_is_no_reason_to_step_down(lab, device, monkeypatch):
    monkeypatch.setattr("mil_engine.backends.gpu.tensorrt_gpu.start", mock.Mock(side_effect=DeviceLostError("dead")))
    with pytest.raises(DeviceLostError):
        Scorer(lab.bundle)


@pytest.mark.parametrize(
    ("setting", "line"),
    [
        ({"HOST_CUDA_VERSION": "12040"}, "the NVIDIA driver is too old for CUDA 13; install 580 or later"),
        ({"HOST_CAPABILITY": "61"}, "Host memory is too old for CUDA 13, which needs a Turing card or later"),
    ],
)
def test_an_old_card_or_driver_gets_one_line_and_the_fastest_cpu_backend(lab, tmp_path, setting, line):
    environment = os.environ | setting | {"LD_LIBRARY_PATH": str(host_driver().parent)}
    command = [program("mil-infer"), lab.slide(13), "--model", lab.bundle, "--out", tmp_path, "--json"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["backend"] == "openvino"
    assert done.stderr.splitlines() == [mock.ANY]
    assert done.stderr.endswith(f"Not tensorrt or cuda: {line}\n")


def test_device_cpu_leaves_a_working_gpu_alone(lab, device, tmp_path):
    given = "mil-infer", lab.slide(13), "--model", lab.bundle, "--out", tmp_path, "--json", "--device"
    assert json.loads(cli(*given, "cpu").stdout)["backend"] == "openvino"
    assert not device.uploaded
    for wrong in (["cpu", "--backend", "cuda"], [0, "--backend", "openvino"], ["gpu"], ["-1"]):
        assert "--device" in cli(*given, *wrong, status=2).stderr


def test_extraction_passes_over_a_card_that_pytorch_has_no_kernels_for_unless_it_was_named(lab, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "_lazy_init", mock.Mock(side_effect=RuntimeError("no kernel image is available")))
    monkeypatch.setattr(runtime, "open_device", lambda *_: HostDevice())
    given = "mil-train", "extract", lab.slide(0), *SMALL_ENCODER, "--out", tmp_path
    assert "no kernel image" in cli(*given, "--device", 0, status=1).stderr
    assert "GPU" not in cli(*given, "--device", "cpu").stderr
    said = cli(*given, "--precision", "fp32").stderr
    assert "OpenVINO on the CPU in fp32. Not PyTorch on GPU 0: PyTorch failed: no kernel image" in said


def test_cudnn_tunes_for_the_encoder_alone(monkeypatch):
    def module(patches):
        seen.append((torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32))
        return patches

    module.to, seen, device = lambda *_, **__: module, [], HostDevice()
    monkeypatch.setattr(cuda.torch, "cuda", mock.MagicMock())
    monkeypatch.setattr(cuda.torch, "as_tensor", lambda *_, **__: torch.zeros(1))
    cuda.TorchNetwork(device, module).bind({"patches": None}, {"features": None})()
    module(None)
    assert seen == [(True, False), (False, True)]
