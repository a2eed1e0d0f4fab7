"""The acceptance script and the host's benchmark, on stand-ins for a GPU."""

import json
import re
import subprocess
import sys
from unittest import mock

import pytest

import gpu_check
from acceptance import backends, commands, made_up, stages
from acceptance.report import Report
from host_gpu import HostDecoder, run_cuda_on_host
from mil_engine.backends.gpu import ort_cuda, plans
from mil_engine.model.bundle import Bundle
from synthetic import write_large_svs


@pytest.fixture
def check(monkeypatch, tmp_path):
    def run(*options):
        slide, out = write_large_svs(tmp_path / "a.svs", 4), tmp_path / "found.json"
        status = gpu_check.main(["--slide", str(slide), "--out", str(out), *map(str, options)])
        rows = json.loads(out.read_text())
        return status, *({row["stage"] for row in rows if row["verdict"] == verdict} for verdict in ("pass", "FAIL"))

    monkeypatch.setenv("MIL_CACHE", str(tmp_path))
    monkeypatch.setattr(backends, "GPU_BACKENDS", ["cuda"])
    monkeypatch.setattr(backends, "LARGE_BAG", 2000)
    monkeypatch.setattr(backends, "encoder_rate", lambda encoder, patches: 1.0)
    monkeypatch.setattr(Report, "time", lambda self, stage, what, work: (work(), 1 / len(stage))[1])
    monkeypatch.setattr("mil_engine.backends.gpu.nvjpeg.NvJpeg", lambda _: HostDecoder(lenient_above=0))
    return run


def test_each_stage_runs_with_no_model(check, monkeypatch, tmp_path):
    run_cuda_on_host(monkeypatch)
    monkeypatch.setattr("mil_engine.backends.gpu.nvjpeg.NvJpeg", lambda _: HostDecoder())
    monkeypatch.setattr("mil_engine.backends.gpu.decoder_check.BATCH_BYTES", 1 << 20)
    decoders = {"nvJPEG", "decoder cpu", "decoder gpu", "decoder both"}
    model = {"made-up", "made-up: cuda fp16", "made-up: cuda fp16, screened"}
    assert check() == (0, {"texture", *decoders, *model}, set())
    assert next((tmp_path / "decoders").iterdir()).read_text() == "both"


def test_the_users_model_runs_and_no_decoder_that_hides_damage_is_approved(lab, check, monkeypatch, tmp_path):
    run_cuda_on_host(monkeypatch)
    monkeypatch.setattr(ort_cuda, "precisions", lambda runtime: ["fp32"])
    monkeypatch.setattr(stages, "WORTHWHILE", 1e-6)
    status, passed, _ = check("--model", lab.bundle)
    assert (status, "nvJPEG" in passed) == (0, False)
    assert {"model: cuda fp32", "model: cuda fp32, screened"} < passed
    assert next((tmp_path / "decoders").iterdir()).read_text() == "cpu"


def test_it_fails_without_a_gpu_or_a_backend_and_any_error_leaves_its_table(check, monkeypatch):
    assert check("--device", 99) == (1, set(), {"machine"})
    run_cuda_on_host(monkeypatch)
    monkeypatch.setattr(backends, "GPU_BACKENDS", [])
    monkeypatch.setattr(gpu_check, "check_training", mock.Mock(side_effect=RuntimeError("CUDA error")))
    assert check() == (1, {"texture", "decoder cpu"}, {"made-up", "training and export"})


def test_its_commands_need_no_network(tmp_path, monkeypatch):
    monkeypatch.setattr("mil_train.extraction.encoders.build.load_state_dict_from_hf", None)
    report = Report()
    bundle = commands.check_commands(report, "cpu", tmp_path)
    assert [row["verdict"] for row in report.rows] == ["pass"] * 4
    assert bundle.manifest.parity


def test_the_made_up_model_builds_in_tensorrt_and_is_screened_on_the_null_device(tmp_path):
    bundle = Bundle.open(made_up.write_bundle(tmp_path / "a.mil"))
    assert all(plans.build_plan(bundle, name, None)[0] for name in bundle.manifest.files if name.endswith(".onnx"))
    command = [sys.executable, gpu_check.__file__.replace("gpu_check", "host_cost"), "--model", bundle.folder]
    said = subprocess.check_output([*command, write_large_svs(tmp_path / "a.svs", 36), "--passes", "1"], text=True)
    python, library = map(int, re.findall(r"(\d+)% of", said))
    assert python > 50 > library  # how far apart they are depends on the load
    whole, screened = ([int(cell.replace(",", "")) for cell in row.split("|")[2:4]] for row in said.splitlines()[-2:])
    assert whole[0] == whole[1] == screened[0] > 3 * screened[1]
