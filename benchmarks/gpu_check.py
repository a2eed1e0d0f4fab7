"""Accept a GPU: the parity and ceiling of each stage, then each backend from file to label. It needs no network.

    python benchmarks/gpu_check.py --model model.mil [--slide slide.svs]

Without a model, only the stages and PyTorch (with random weights) run. Exits with 1 if a check fails.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from mil_engine import Runtime, Scorer
from mil_engine.backends.choose import GPU_BACKENDS, survey
from mil_engine.backends.gpu import backend, decoder_check, nvjpeg
from mil_engine.backends.gpu.encoder import GpuEncoder
from mil_engine.bench.measure import encoder_rate, reader_rate, seconds_of, usable_runtimes
from mil_engine.core.errors import MilError
from mil_engine.core.machine import cores, cpu_name
from mil_engine.core.timing import Seconds
from mil_engine.inputs.slides.slide import SlideOptions
from mil_engine.model.bundle import Bundle
from mil_engine.model.parity import FEATURE_LIMITS, PROBABILITY_LIMITS, feature_error
from mil_engine.model.recipe import Recipe
from mil_engine.patching.reader import read_batches
from mil_engine.scoring.pipeline import open_section

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from synthetic import write_large_svs

SAMPLE = 256  # patches that the CPU encodes too
WORTHWHILE = 1.05
PLAIN = Recipe(encoder="", weights_sha256="", width=1, patch_um=128, patch_px=224, mean=(0, 0, 0), std=(1, 1, 1))


class Report:
    def __init__(self):
        self.rows = []

    def add(self, stage, what, value, verdict=""):
        self.rows.append({"stage": stage, "what": what, "value": value, "verdict": verdict})
        shown = f"{value:,.{0 if value >= 100 else 4}f}" if isinstance(value, float) else value
        print(f"| {stage} | {what} | {shown} | {verdict} |", flush=True)

    def check(self, stage, what, error, limit):
        error = float(np.nan_to_num(error, nan=1e9, posinf=1e9))
        self.add(stage, f"{what} (limit {limit:g})", error, "pass" if error <= limit else "FAIL")

    @contextmanager
    def trying(self, stage, verdict="FAIL"):
        """An error ends the stage, and the others still run."""
        try:
            yield
        except MilError as error:
            self.add(stage, "error", str(error), verdict)


class Copy:
    """In a network's place: its "features" are the batch's own bytes, as many as fit."""

    def __init__(self, device):
        self.device, self.stream = device, device.stream()

    def bind(self, inputs, outputs, lane=0, repeated=False):
        (source,), (target,) = inputs.values(), outputs.values()
        return lambda: self.device.copy(target.address, source.address, target.nbytes, self.stream)

    def release(self):
        pass


def sample_of(patches):
    return replace(patches, corners=patches.corners[len(patches) // 2 :][:SAMPLE])


def median_seconds(work):
    work()
    return statistics.median(seconds_of(work) for _ in range(3))


def check_route(report, device, patches, recipe, route):
    """Tiles to the encoder's input. Returns the rate, or 0 if the route is wrong or was not taken."""

    def start(width):
        with device.current():
            decoder = None if route == "cpu" else nvjpeg.NvJpeg(device)
            return closing(GpuEncoder(device, Copy(device), recipe.model_copy(update={"width": width}), decoder, route))

    stage, sample = f"decoder {route}", sample_of(patches)
    with start(recipe.patch_px**2 * 3 // 4) as encoder:
        found = np.asarray(encoder.encode(sample)).view(np.uint8).ravel()
    error = np.abs(found - np.concatenate(list(read_batches(sample, 8)), dtype=np.int16).ravel()).max()
    limit = 0 if route == "cpu" else decoder_check.MAX_DIFFERENCE
    report.check(stage, "grey levels from Pillow's patches", error, limit)
    with start(1) as encoder:
        rate = len(patches) / median_seconds(lambda: encoder.encode(patches))
    report.add(stage, "patches/s, read to resampled", rate)
    return rate if error <= limit else 0


def nvjpeg_fault(device, patches):
    tiles = patches.tiles
    streams = [tiles.jpeg(*tile) for tile in sample_of(patches).plan.tiles[:32].tolist()]
    if not all(stream and decoder_check.looks_whole(stream, tiles.width, tiles.height) for stream in streams):
        return "this slide's tiles are not JPEG"
    with device.current(), closing(nvjpeg.NvJpeg(device)) as decoder:
        stream = device.stream()
        colour = decoder_check.colour_fault(device, decoder, streams, (tiles.width, tiles.height), stream)
        return colour or decoder_check.damage_fault(device, decoder, stream)


def check_decoders(report, device, patches, recipe):
    """`--decoder auto` leaves the CPU only for a route that is right, reports damage, and is faster."""
    report.add("CPU reader", "patches/s, with Pillow's resampling", reader_rate(sample_of(patches)))
    rates = {"cpu": 0}
    with report.trying("decoder cpu"):
        rates["cpu"] = WORTHWHILE * check_route(report, device, patches, recipe, "cpu")
    with report.trying("nvJPEG", "not used"):
        if fault := nvjpeg_fault(device, patches):
            raise MilError(fault)
        report.add("nvJPEG", "colours match, and damage is reported", "yes", "pass")
        rates |= {route: check_route(report, device, patches, recipe, route) for route in ("gpu", "both")}
    decoder_check.approve(device, best := max(rates, key=rates.get))
    report.add("decoders", "taken by --decoder auto from now on", best)


def check_backends(report, bundle, asked, slide, patches):
    for found in survey(asked):
        if found.backend in GPU_BACKENDS and not found.usable:
            report.add(found.backend, "unusable", found.detail, "not run")
    sample, probabilities = sample_of(patches), bundle.manifest.calibration.probabilities
    with Scorer(bundle.folder, Runtime("onnxruntime", "fp32")) as cpu:
        reference = cpu.backend.encoder.encode(sample)
        expected = probabilities(cpu.backend.heads.run(reference).bag_logits)
    for name in GPU_BACKENDS:
        runtimes = usable_runtimes(bundle, replace(asked, backend=name))
        # The precision that `auto` tries first, and int8: building every engine would take too long.
        runtimes.sort(key=lambda runtime: bundle.manifest.precisions.index(runtime.precision))
        first = [runtime.precision for runtime in runtimes if runtime.precision != "int8"][:1]
        for runtime in (runtime for runtime in runtimes if runtime.precision in (*first, "int8")):
            precision = runtime.precision
            stage = f"{name} {precision}" + ("" if runtime.exhaustive else ", screened")
            with report.trying(stage), Scorer(bundle.folder, runtime) as scorer:
                features = scorer.backend.encoder.encode(sample)
                error = feature_error(np.asarray(features), reference)
                report.check(stage, "features from CPU fp32's", error, FEATURE_LIMITS[precision])
                error = np.abs(probabilities(scorer.backend.heads.run(features).bag_logits) - expected).max()
                report.check(stage, "probability from CPU fp32's", error, PROBABILITY_LIMITS[precision])
                report.add(stage, "patches/s, encoder alone", encoder_rate(scorer.backend.encoder, patches))
                if (result := scorer.score(slide)).status != "ok":
                    raise MilError(result.message)
                report.add(stage, "seconds, file to label", median_seconds(lambda: scorer.score(slide)))


def check_torch(report, device, slide):
    import torch

    from mil_train.extraction.encoders.build import build_timm
    from mil_train.extraction.encoders.cuda import torch_cuda_encoder
    from mil_train.extraction.encoders.network import PatchEncoder, fold_batch_norms
    from mil_train.extraction.encoders.presets import PRESETS

    if not torch.cuda.is_available():
        report.add("PyTorch", "unusable", "it sees no GPU", "not run")
        return
    torch.manual_seed(0)
    fold_batch_norms(body := build_timm(PRESETS["resnet50"], pretrained=False).eval())
    network = PatchEncoder(body, PRESETS["resnet50"]).requires_grad_(False)
    recipe, stage = PLAIN.model_copy(update={"width": 1024}), "PyTorch resnet50 fp16"

    def extract():
        with opened(slide, recipe) as patches:
            np.asarray(encoder.encode(patches))

    encoder = torch_cuda_encoder(network.in_precision("fp16"), recipe, device.index)
    with closing(encoder), opened(slide, recipe) as patches:
        sample = sample_of(patches)
        reference = torch.cat([network(torch.from_numpy(batch)) for batch in read_batches(sample, 8)]).numpy()
        error = feature_error(np.asarray(encoder.encode(sample)), reference)
        report.check(stage, "features from CPU fp32's", error, FEATURE_LIMITS["fp16"])
        report.add(stage, "patches/s, encoder alone", encoder_rate(encoder, patches))
        report.add(stage, "seconds, file to features", median_seconds(extract))


def run_baseline(report, slide):
    environment = os.environ | {"BASELINE_RANDOM_WEIGHTS": "1"}
    script = Path(__file__).with_name("yardstick.py")
    done = subprocess.run([sys.executable, script, slide], env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        report.add("baseline", "error", done.stderr.strip().rpartition("\n")[2], "not run")
    else:
        found = json.loads(done.stdout.splitlines()[-1])
        report.add("baseline", f"seconds, file to {found['patches']} features on {found['device']}", found["seconds"])


@contextmanager
def opened(slide, recipe):
    section = open_section(slide, recipe, SlideOptions(), Seconds())
    with closing(section.slide):
        yield section.patches


def run(slide, model, runtime, baseline=False):
    device, bundle, report = backend.device_of(runtime), model and Bundle.open(model), Report()
    recipe = bundle.recipe if bundle else PLAIN
    print("| Stage | What | Value | Verdict |\n|---|---|---|---|")
    report.add("machine", "hardware", f"{device.name} through {runtime.cuda_api}; {cores()} cores of {cpu_name()}")
    with opened(slide, recipe) as patches:
        report.add("slide", "patches", len(patches))
        check_decoders(report, device, patches, recipe)
        if bundle:
            with report.trying("backends"):
                check_backends(report, bundle, runtime, slide, patches)
    if find_spec("torch") and find_spec("timm"):
        with report.trying("PyTorch"):
            check_torch(report, device, slide)
    if baseline:
        run_baseline(report, slide)
    return report.rows


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--slide", type=Path, help="default: a drawn 20x slide of 20,000 patches")
    parser.add_argument("--baseline", action="store_true", help="also time yardstick.py")
    parser.add_argument("--device", type=int)
    parser.add_argument("--cuda-api", choices=["cuda-bindings", "pycuda"], default="cuda-bindings")
    parser.add_argument("--out", type=Path, default="gpu_check.json")
    given = parser.parse_args()
    runtime = Runtime(device=given.device, cuda_api=given.cuda_api)
    try:
        backend.device_of(runtime)
        with tempfile.TemporaryDirectory() as scratch:
            slide = given.slide or write_large_svs(Path(scratch, "drawn.svs"), tiles_a_side=152)
            rows = run(slide, given.model, runtime, given.baseline)
    except MilError as error:
        sys.exit(f"Error: {error}")
    given.out.write_text(json.dumps(rows, indent=1))
    sys.exit(any(row["verdict"] == "FAIL" for row in rows))


if __name__ == "__main__":
    main()
