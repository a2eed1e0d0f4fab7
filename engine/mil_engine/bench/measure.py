"""What `mil-bench` measures, for one backend and precision, in a process of its own."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mil_engine.backends.base import HostEncoder, Runtime
from mil_engine.backends.choose import survey
from mil_engine.backends.gpu.encoder import GpuEncoder
from mil_engine.core.errors import InputError, MilError
from mil_engine.core.timing import Seconds
from mil_engine.inputs.discover import source_of
from mil_engine.inputs.slides.slide import SlideOptions
from mil_engine.model.bundle import Bundle
from mil_engine.outputs.folder import Output
from mil_engine.patching.patches import Patches
from mil_engine.patching.reader import read_batches
from mil_engine.scorer import Scorer
from mil_engine.scoring.pipeline import open_section

BAG_SIZES = (100, 1000, 10_000, 20_000, 100_000)
CEILING_S = 3.0


@dataclass(frozen=True)
class Trial:
    slide: str
    model: str
    runtime: Runtime
    options: SlideOptions
    repeats: int


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def reader_rate(patches: Patches, threads: int | None = None) -> float:
    """Patches per second of decoding and resampling on the CPU, with no encoder."""
    return len(patches) / seconds_of(lambda: sum(map(len, read_batches(patches, 4, threads))))


def encoder_rate(encoder: HostEncoder | GpuEncoder, patches: Patches) -> float:
    """Patches per second of the encoder alone, on one batch that is in place already."""
    if isinstance(encoder, GpuEncoder):
        return 20 * encoder.batch_size / seconds_of(lambda: encoder.run_network(20))
    with closing(read_batches(patches, encoder.batch_size)) as batches:
        batch = next(batches)
    start = time.perf_counter()

    def repeated() -> Iterator[np.ndarray]:
        while time.perf_counter() - start < CEILING_S:
            yield batch

    return sum(map(len, encoder.run(repeated()))) / (time.perf_counter() - start)


def peak_megabytes(process: int | str = "self") -> float | None:
    """The most main memory that a process has held. Linux only."""
    status = Path(f"/proc/{process}/status")
    return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6 if status.exists() else None


def _measure(trial: Trial, launched: float) -> dict[str, Any]:
    source = source_of(Path(trial.slide))
    first_patch: list[float] = []

    def note_first(done: int, total: int) -> None:
        if done and not first_patch:
            first_patch.append(time.time() - launched)

    with Scorer(trial.model, trial.runtime, trial.options) as scorer, tempfile.TemporaryDirectory() as out:
        latencies, results = [], []
        for _ in range(trial.repeats):
            start = time.perf_counter()
            (result,) = scorer.submit(source, Output(Path(out), redo=True), note_first).result()
            results.append(result)
            latencies.append(time.perf_counter() - start)
            if result.status != "ok":
                raise InputError(result.message)
        peak = peak_megabytes()
        section, encoder = (
            open_section(source.path, scorer.bundle.recipe, trial.options, Seconds()),
            scorer.backend.encoder,
        )
        assert isinstance(encoder, HostEncoder | GpuEncoder)
        with closing(section.slide):
            sample = replace(section.patches, corners=section.patches.corners[:2000])
            ceilings = {"reader_only_per_s": reader_rate(sample), "encoder_only_per_s": encoder_rate(encoder, sample)}
        heads = {}
        for size in BAG_SIZES:
            bag = np.random.default_rng(0).random((size, scorer.bundle.recipe.width), np.float32)
            heads[size] = float(np.median([seconds_of(partial(scorer.backend.heads.run, bag)) for _ in range(3)]))
    p50, p95 = np.percentile(latencies, [50, 95]).tolist()
    return {
        **result.model_dump(include={"backend", "precision", "device", "patches", "patches_encoded", "probabilities"}),
        "mode": "exhaustive" if trial.runtime.exhaustive else "screened",
        "cold_start_s": first_patch[0],
        "p50_s": p50,
        "p95_s": p95,
        "patches_per_s": result.patches / p50,
        "peak_mb": peak,
        "stages_s": {stage: float(np.median([each.seconds[stage] for each in results])) for stage in result.seconds},
        **ceilings,
        "heads_s": heads,
    }


def usable_runtimes(bundle: Bundle, asked: Runtime) -> list[Runtime]:
    """Each backend, precision and mode that this machine and the bundle allow, narrowed by what was asked."""
    return [
        replace(asked, backend=found.backend, precision=precision, exhaustive=exhaustive)
        for found in survey(asked)
        for precision in found.precisions
        for exhaustive in ((True,) if asked.exhaustive else (False, True))
        if asked.backend in ("auto", found.backend)
        and asked.precision in (None, precision)
        and precision in bundle.manifest.precisions
    ]


def run_trial(trial: Trial) -> dict[str, Any]:
    """A new process makes the cold start and the peak memory this trial's own. Caches are filled beforehand."""
    Scorer(trial.model, trial.runtime).close()
    request = json.dumps(asdict(trial) | {"launched": time.time()})
    done = subprocess.run(
        [sys.executable, "-P", "-m", __name__], input=request, capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise MilError((done.stderr.strip() or f"it ended with status {done.returncode}").splitlines()[-1])
    measured: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    return measured


if __name__ == "__main__":
    asked = json.load(sys.stdin)
    launch_time = asked.pop("launched")
    asked |= {"runtime": Runtime(**asked["runtime"]), "options": SlideOptions(**asked["options"])}
    try:
        print(json.dumps(_measure(Trial(**asked), launch_time)))
    except MilError as error:
        sys.exit(str(error))
