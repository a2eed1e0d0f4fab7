"""The scanner PC's installation: `[cpu]`, outside the checkout, with no torch. Gathering its wheels needs the index."""

import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent


def test_a_folder_of_wheels_and_a_git_url_install_and_score_without_torch(lab, tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True).stdout

    source, python = tmp_path / "source", tmp_path / "venv" / "bin" / "python"
    for name in ("engine", "train", "export"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    for step in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=test", "commit", "-m", "test"]):
        run("git", "-C", source, *step, "--quiet" if step[0] != "add" else "--all")
    run(sys.executable, "-m", "pip", "wheel", "--wheel-dir", "wheels", f"{source}[cpu]")
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    pip = sys.executable, "-m", "pip", "--python", python

    offline = "--no-index", "--no-cache-dir", "--find-links", "wheels", "slidemil[cpu]"
    for requirement in (offline, [f"slidemil[cpu] @ git+file://localhost{source}"]):
        run(*pip, "install", "--no-compile", *requirement)
        assert "torch" not in run(*pip, "list")
        scored = run(python.with_name("mil-infer"), lab.slide(13), "--model", lab.bundle, "--json", "--redo")
        assert json.loads(scored)["label"] == "tumor"
        assert "tumor" in (tmp_path / "results" / "slide_13" / "report.html").read_text()
        command = [python.with_name("mil-train"), "extract", lab.slide(13)]
        refused = subprocess.run(command, capture_output=True, text=True, check=False)
        assert (refused.returncode, refused.stderr.count("\n"), "[train]" in refused.stderr) == (2, 1, True)
        run(*pip, "uninstall", "--yes", "slidemil")


def test_the_gpu_extra_has_a_cpu_backend_and_no_tensorrt_and_training_allows_cuda_12():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    gpu, train = ({each.name: each.specifier for each in map(Requirement, extras[name])} for name in ("gpu", "train"))
    assert "openvino" in gpu
    assert not {"tensorrt", "onnxruntime"} & gpu.keys()
    assert "12.9.4" in train["cuda-bindings"]
