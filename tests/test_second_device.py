"""Training on a device other than the CPU, as far as that can be told without a GPU."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from helpers import cli, write_bags
from mil_train.catalogue import BACKBONES, RIVALS
from mil_train.training import device


def test_every_method_trains_on_a_stand_in_without_waiting_for_it(tmp_path):
    script = Path(__file__).with_name("on_second_device.py")
    done = subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["refuses"]
    assert found["cases"].keys() >= {*BACKBONES, *RIVALS}
    for name, case in found["cases"].items():
        assert (case["steps"] >= 6, case["waits"], case["gap"] < 1e-5) == (True, 0, True), name
    assert found["uploads"] < 0.5


@pytest.fixture
def cards(monkeypatch):
    """For each GPU that PyTorch is to see, whether it has kernels for it."""
    working = []

    def ones(*shape, device):
        if not working[device.index]:
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nMore advice")
        return torch.ones(*shape)

    cuda = SimpleNamespace(is_available=lambda: bool(working), device_count=lambda: len(working))
    monkeypatch.setattr(device, "torch", SimpleNamespace(cuda=cuda, ones=ones, device=torch.device))
    device.training_device.cache_clear()
    yield working
    device.training_device.cache_clear()


@pytest.mark.parametrize(
    ("working", "asked", "expected"),
    [
        ([], None, "cpu"),
        ([True, True], None, "cuda:0"),
        ([True, True], 1, "cuda:1"),
        ([True], "cpu", "cpu"),
        ([False, True], None, "cuda:1"),
        ([False], None, "cpu"),
    ],
)
def test_the_default_is_the_first_gpu_that_has_kernels(cards, caplog, working, asked, expected):
    cards += working
    device.log.addHandler(caplog.handler)
    assert str(device.training_device(asked)) == expected
    device.log.removeHandler(caplog.handler)
    assert ("no kernel image" in caplog.text) == (False in working)


def test_the_command_obeys_device(cards, tmp_path):
    given = "mil-train", "baseline", *write_bags(tmp_path), "--out", tmp_path / "run", "--device"
    cards += [True, False]
    assert "sees 2 GPU(s)" in cli(*given, 2, status=2).stderr
    assert "no kernel image" in cli(*given, 1, status=2).stderr
    assert not (tmp_path / "run").exists()
    assert "on cpu" in cli(*given, "cpu").stderr  # anything sent to these cards would fail
