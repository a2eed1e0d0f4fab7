"""Each GPU backend with a bundle: the encoder and the heads against the CPU, then file to label."""

from dataclasses import replace

import numpy as np

from acceptance.stages import sample_of
from mil_engine import Runtime, Scorer
from mil_engine.backends.choose import GPU_BACKENDS
from mil_engine.bench.measure import encoder_rate, usable_runtimes
from mil_engine.core.errors import MilError
from mil_engine.model.parity import FEATURE_LIMITS, PROBABILITY_LIMITS, feature_error

LARGE_BAG = 50_000


def _runtimes(bundle, asked):
    """The precision that `auto` tries first, and int8: building every engine would take too long."""
    for name in GPU_BACKENDS:
        runtimes = usable_runtimes(bundle, replace(asked, backend=name))
        runtimes.sort(key=lambda runtime: (bundle.manifest.precisions.index(runtime.precision), not runtime.exhaustive))
        first = [runtime.precision for runtime in runtimes if runtime.precision != "int8"][:1]
        yield from (runtime for runtime in runtimes if runtime.precision in (*first, "int8"))


def _scored(report, stage, scorer, slide):
    if (result := scorer.score(slide)).status != "ok":
        raise MilError(result.message)
    report.time(stage, f"file to label, encoding {result.patches_encoded:,}", lambda: scorer.score(slide))
    return result


def _check_whole(report, stage, scorer, cpu, sample, reference):
    backend, probabilities = scorer.backend, scorer.bundle.manifest.calibration.probabilities
    features = backend.encoder.encode(sample)
    error = feature_error(np.asarray(features), reference)
    report.check(stage, "features from CPU fp32's", error, FEATURE_LIMITS[backend.precision])
    large = np.resize(reference, (LARGE_BAG, reference.shape[1]))
    for what, ours, theirs, precision in (
        ("probability from CPU fp32's", features, reference, backend.precision),
        (f"heads on {LARGE_BAG:,} patches, from the CPU's", large, large, "fp32"),
    ):
        found, expected = backend.heads.run(ours), cpu.heads.run(theirs)
        error = np.abs(probabilities(found.bag_logits) - probabilities(expected.bag_logits)).max()
        report.check(stage, what, error, PROBABILITY_LIMITS[precision])
    error = np.abs(found.patch_scores - expected.patch_scores).max()
    report.check(stage, "their patch scores", error, PROBABILITY_LIMITS["fp32"])
    report.add(stage, "patches/s, encoder alone", encoder_rate(backend.encoder, sample))


def _check_shortcut(report, stage, scorer, slide, features, whole):
    heads, rows = scorer.backend.heads, np.random.default_rng(0).integers(len(features), size=3 * len(features))
    error = np.abs(heads.holding(features)(rows).patch_scores - heads.run(features[rows]).patch_scores).max()
    report.check(stage, "bags gathered on the GPU, from the host's", error, PROBABILITY_LIMITS["fp32"])
    result = _scored(report, stage, scorer, slide)
    report.add(stage, "the promise", result.screening)
    if whole:  # the stated error is of a 95% interval, which a sound run can exceed
        error = max(abs(value - whole.probabilities[name]) for name, value in result.probabilities.items())
        limit = 2 * result.probability_error + PROBABILITY_LIMITS[result.precision]
        report.check(stage, "probability from the whole slide's", error, limit)


def check_backends(report, bundle, asked, slide, section):
    """Fails unless one of them scores the slide."""
    sample, whole = sample_of(section.patches), {}
    with Scorer(bundle.folder, Runtime("onnxruntime", "fp32")) as cpu:
        reference = cpu.backend.encoder.encode(sample)
        for runtime in _runtimes(bundle, asked):
            name = f"{bundle.name}: {runtime.backend} {runtime.precision}"
            stage = name if runtime.exhaustive else f"{name}, screened"
            with report.trying(stage), Scorer(bundle.folder, runtime) as scorer:
                if runtime.exhaustive:
                    _check_whole(report, stage, scorer, cpu.backend, sample, reference)
                    whole[name] = _scored(report, stage, scorer, slide)
                else:
                    _check_shortcut(report, stage, scorer, slide, reference, whole.get(name))
    report.require(bundle.name, "a GPU backend works", bool(whole))
