"""Ray on this machine: the same results as one process, though a worker dies."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np

from helpers import cli, program, read_csv, write_bags
from mil_engine import Result, Scorer


def workers_below(process):
    found = []
    with suppress(OSError):
        for children in Path(f"/proc/{process}/task").glob("*/children"):
            for child in map(int, children.read_text().split()):
                is_worker = Path(f"/proc/{child}/cmdline").read_bytes().startswith(b"ray::_Worker")
                found += [child] if is_worker else workers_below(child)
    return found


def test_scoring_survives_a_killed_worker(lab, tmp_path, monkeypatch):
    monkeypatch.setenv("MIL_THREADS", "2")
    slides = list(map(lab.slide, range(8, 18)))
    command = [program("mil-infer"), *slides, "--model", lab.bundle, "--out", tmp_path, "--ray", "local"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            process.stdout.readline()
            workers = workers_below(process.pid)
            os.kill(workers[0], signal.SIGKILL)
            said = process.communicate(timeout=200)[1]
        finally:
            process.kill()
    assert (process.returncode, len(workers), "A worker died" in said) == (0, 2, True), said
    with Scorer(lab.bundle) as scorer:
        for alone in scorer.score_many(slides):
            assert Result.stored(tmp_path / alone.slide_id).probabilities == alone.probabilities
    assert len(read_csv(tmp_path / "results.csv")) == len(slides)


def test_a_worker_without_room_is_not_waited_for_and_a_local_head_has_its_launchers_file():
    script = """
import os, pathlib, psutil
from mil_engine.core import cluster

def start():
    heads = [each for each in psutil.Process(driver).children() if "dashboard.py" in str(each.cmdline())]
    found = [pathlib.Path(each.environ()["HOME"], "ray_bootstrap_config.yaml").exists() for each in heads]
    return lambda item: (os.environ["HOME"], found)

driver, cluster._places = os.getpid(), lambda nodes, gpus: [(1000, 0), (1, 0)]
assert dict(cluster.spread("local", start, range(3))) == dict.fromkeys(range(3), (str(pathlib.Path.home()), [True]))
"""
    subprocess.run([sys.executable, "-c", "import ray" + script], check=True, timeout=100)


def test_a_worker_that_loses_its_gpu_is_replaced(tmp_path):
    script = """
import os, pathlib, sys
from mil_engine.core import cluster
from mil_engine.core.errors import DeviceLostError

def work(item):
    if not dead.exists() or dead.read_text() == str(os.getpid()):
        dead.write_text(str(os.getpid()))
        raise DeviceLostError("the GPU failed")
    return -item

dead, cluster._places = pathlib.Path(sys.argv[1]), lambda nodes, gpus: [(1, 0)]
assert dict(cluster.spread("local", lambda: work, range(3))) == {0: 0, 1: -1, 2: -2}
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "dead"], check=True, timeout=100)


def test_extraction_and_folds_equal_one_processs(lab, tmp_path, monkeypatch):
    def on_ray(*arguments):
        subprocess.run([program("mil-train"), *map(str, arguments), "--ray", "local"], check=True)

    monkeypatch.setenv("MIL_THREADS", "2")
    recipe = "--encoder", "resnet18", "--patch-um", 64, "--patch-px", 64
    on_ray("extract", lab.slide(0), "--out", tmp_path / "extracted", *recipe)
    with h5py.File(tmp_path / "extracted" / "slide_00.h5") as found, h5py.File(lab.features(0)) as expected:
        assert np.array_equal(found["features"], expected["features"])

    given = "baseline", *write_bags(tmp_path), "--folds", 2
    cli("mil-train", *given, "--out", tmp_path / "here")
    on_ray(*given, "--out", tmp_path / "there")
    assert read_csv(tmp_path / "there" / "predictions.csv") == read_csv(tmp_path / "here" / "predictions.csv")
