"""Accept a GPU: each component against the CPU, with its speed. It needs no model and no network.

    python benchmarks/gpu_check.py [--model model.mil] [--slide slide.svs]

Extraction, training and export run too where the `train` extra is installed. Exits with 1 if a check fails, or if no
GPU backend works.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

from acceptance import stages
from acceptance.backends import check_backends
from acceptance.report import Report
from mil_engine import Runtime
from mil_engine.backends.choose import GPU_BACKENDS, survey
from mil_engine.backends.gpu import backend
from mil_engine.core.machine import cores, cpu_name
from mil_engine.core.timing import Seconds
from mil_engine.inputs.slides.slide import SlideOptions
from mil_engine.model.bundle import Bundle
from mil_engine.scoring.pipeline import open_section
from synthetic import write_large_svs


@contextmanager
def opened(slide, recipe):
    section = open_section(slide, recipe, SlideOptions(), Seconds())
    with closing(section.slide):
        yield section


def bundle_for(model, scratch):
    if model:
        return Bundle.open(model)
    from acceptance.made_up import write_bundle

    return Bundle.open(write_bundle(scratch / "made-up.mil"))


def check_bundle(report, runtime, slide, bundle):
    with report.trying(bundle.name), opened(slide, bundle.recipe) as section:
        check_backends(report, bundle, runtime, slide, section)


def check_scoring(report, device, runtime, slide, bundle):
    with report.trying("CUDA graph"):
        stages.check_graphs(report, device)
    with opened(slide, bundle.recipe) as section:
        report.add("slide", "patches", len(section.patches))
        with report.trying("texture"):
            stages.check_texture(report, device, section, bundle.recipe)
        with report.trying("decoders"):
            stages.check_decoders(report, device, section.patches)
    check_bundle(report, runtime, slide, bundle)


def check_training(report, device, runtime, slide, scratch):
    import torch

    from acceptance import commands
    from acceptance.made_up import RECIPE

    if not torch.cuda.is_available():
        report.add("PyTorch", "unusable", f"{torch.__version__} sees no GPU", "not run")
        return
    with report.trying("PyTorch resnet50"), opened(slide, RECIPE) as section:
        commands.time_extraction(report, device.index, scratch, section.patches)
    bundle = commands.check_commands(report, device.index, scratch)
    check_bundle(report, runtime, scratch / "large" / "0.svs", bundle)


def run_baseline(report, slide):
    environment = os.environ | {"BASELINE_RANDOM_WEIGHTS": "1"}
    script = Path(__file__).with_name("yardstick.py")
    done = subprocess.run([sys.executable, script, slide], env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        report.add("baseline", "error", done.stderr.strip().rpartition("\n")[2], "not run")
    else:
        found = json.loads(done.stdout.splitlines()[-1])
        report.add("baseline", f"seconds, file to {found['patches']} features on {found['device']}", found["seconds"])


def run(report, given, scratch):
    runtime = Runtime(device=given.device, cuda_api=given.cuda_api)
    device = backend.device_of(runtime)
    report.add("machine", "hardware", f"{device.name} through {runtime.cuda_api}; {cores()} cores of {cpu_name()}")
    for found in survey(runtime):
        if found.backend in GPU_BACKENDS:
            report.add(found.backend, "runtime", found.detail, "" if found.usable else "not run")
    slide = given.slide or write_large_svs(scratch / "drawn.svs", tiles_a_side=152)
    with report.trying("scoring"):
        check_scoring(report, device, runtime, slide, bundle_for(given.model, scratch))
    if find_spec("torch") and find_spec("timm"):
        with report.trying("training and export"):
            check_training(report, device, runtime, slide, scratch)
    if given.baseline:
        run_baseline(report, slide)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, help="default: a small one of seeded weights")
    parser.add_argument("--slide", type=Path, help="default: a drawn 20x slide of 20,000 patches")
    parser.add_argument("--baseline", action="store_true", help="also time yardstick.py")
    parser.add_argument("--device", type=int, help="the GPU's number; default: 0")
    parser.add_argument("--cuda-api", choices=["cuda-bindings", "pycuda"], default="cuda-bindings")
    parser.add_argument("--out", type=Path, default="gpu_check.json", help="default: %(default)s")
    given, report = parser.parse_args(arguments), Report()
    try:
        with report.trying("machine"), tempfile.TemporaryDirectory() as scratch:
            run(report, given, Path(scratch))
    finally:
        given.out.write_text(json.dumps(report.rows, indent=1))
    return int(any(row["verdict"] == "FAIL" for row in report.rows))


if __name__ == "__main__":
    sys.exit(main())
