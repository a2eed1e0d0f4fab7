"""What the host spends on each patch beside a GPU, measured on a null device. It needs Linux and g++, and no GPU.

The engine's own GPU path scores the slide from file to label, without writing outputs. It calls NVIDIA's real Python
bindings, and they call a driver of host memory (tests/native/driver.cpp). A first pass does the device's work on the
CPU and records each download. The measured passes drop that work and replay the downloads, so the shortcut makes the
choices that it would make on a GPU. The driver still copies pageable memory, as a real one does.

Left out: the real driver's and TensorRT's own time, and waiting for the device. These are no GPU figures.

CPU time is the process's, over all threads. The part under the GIL is its share of the kernel's profiling ticks.
"""

import argparse
import ctypes
import sys
import time
import zlib
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import simplejpeg

from mil_engine import Runtime, Scorer
from mil_engine.backends.gpu import ort_cuda
from mil_engine.backends.ort import OrtHeads
from mil_engine.core.machine import cores, cpu_name
from mil_engine.inputs.discover import source_of
from mil_engine.model.bundle import HEAD

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from host_gpu import compiled, host_driver, view

DEVICE_MEGABYTES = 20_000


class Driver:
    def __init__(self):
        self.library = ctypes.CDLL(host_driver())  # the bindings then find it loaded
        self.set(megabytes=DEVICE_MEGABYTES)

    def set(self, **values):
        for name, value in values.items():
            ctypes.c_int.in_dll(self.library, name).value = value

    @property
    def is_idle(self):
        return ctypes.c_int.in_dll(self.library, "idle").value


class CpuNetwork:
    """While the driver is idle, a run is one call to it, as the launch of a graph is."""

    max_rows = 200_000

    def __init__(self, driver, device, compute):
        self.driver, self.device, self.compute, self.stream = driver, device, compute, device.stream()

    def bind(self, inputs, outputs, lane=0, repeated=False):
        (source,) = inputs.values()

        def run():
            if self.driver.is_idle:
                return self.device.copy(source.address, source.address, 0, self.stream)
            for target, found in zip(outputs.values(), self.compute(view(source)), strict=False):
                view(target)[...] = found

        return run

    def release(self):
        pass


def once_for_each_row(encoder):
    """A batch's unused rows hold earlier patches, which need not be encoded again."""
    known = {}

    def compute(batch):
        keys = [zlib.crc32(row) for row in batch]
        new = {key: row[None] for key, row in zip(keys, batch, strict=True) if key not in known}
        known.update(zip(new, encoder.run(new.values()), strict=True))
        return [np.concatenate([known[key] for key in keys])]

    return compute


@contextmanager
def null_scorer(driver, cpu, exhaustive):
    def load(device, bundle, source):
        if source == HEAD:
            heads = OrtHeads(bundle.file(HEAD))
            return CpuNetwork(driver, device, lambda bag: vars(heads.run(bag)).values())
        return CpuNetwork(driver, device, once_for_each_row(cpu.encoder))

    with mock.patch.multiple(ort_cuda, load_network=load, require_provider=lambda: None):
        driver.set(idle=0, replayed=-1)
        yield Runtime("cuda", "fp32", decoder="cpu", exhaustive=exhaustive)


def without_work(driver, encode):
    """Nothing that the host does after encoding every patch depends on the features."""

    def skipped(*arguments):
        driver.set(idle=1)
        features = encode(*arguments)
        driver.set(idle=0)
        return features

    return skipped


def sampled(work):
    """The CPU seconds of `work`, the ticks with the GIL, and all ticks."""
    sampler, counts = ctypes.CDLL(compiled("gil.cpp", "gil.so")), (ctypes.c_long * 2)()
    sampler.start_sampling()
    start = time.process_time()
    work()
    seconds = time.process_time() - start
    sampler.stop_sampling(counts)
    return seconds, *counts


def decoding_share(work):
    """Of the CPU time of `work`, in the JPEG library. Taking that slows it a little, so it gets a pass of its own."""
    decode, spent = simplejpeg.decode_jpeg, []

    def timed(*arguments, **options):
        start = time.thread_time()
        pixels = decode(*arguments, **options)
        spent.append(time.thread_time() - start)
        return pixels

    with mock.patch.object(simplejpeg, "decode_jpeg", timed):
        seconds, *_ = sampled(work)
    return sum(spent) / seconds


def measure(driver, scorer, exhaustive, slide, passes):
    def score():
        (result,) = scorer.submit(source_of(slide), None).result()
        if result.status != "ok":
            sys.exit(result.message)
        return result

    def replay():
        driver.set(idle=1, recording=0, replayed=0)
        assert score().probabilities == recorded.probabilities

    driver.library.forget_downloads()
    driver.set(recording=1)
    encoder = scorer.backend.encoder
    with mock.patch.object(encoder, "encode", without_work(driver, encoder.encode) if exhaustive else encoder.encode):
        recorded = score()
    seconds, held, ticks = np.array([sampled(replay) for _ in range(passes)]).T
    micros = np.median(seconds) / recorded.patches * 1e6
    under_gil, error = (micros * count / ticks.sum() for count in (held.sum(), held.sum() ** 0.5))
    cells = f"{micros:.0f}", f"{micros * decoding_share(replay):.0f}", f"{under_gil:.1f} ± {error:.1f}"
    return f"{recorded.patches:,} | {recorded.patches_encoded:,} | {' | '.join(cells)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("slide", type=Path)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--passes", type=int, default=3)
    given = parser.parse_args()
    driver, noise = Driver(), np.random.default_rng(0).bytes(10 << 20)
    controls = {"a Python loop": lambda: sum(range(20_000_000)), "zlib": lambda: zlib.compress(noise)}
    shares = ", ".join(f"{np.divide(*sampled(work)[1:]):.0%} of {name}" for name, work in controls.items())
    print(f"{cores()} threads on {cpu_name()}. Under the GIL: {shares}\n")
    print("| Mode | Patches | Encoded | CPU µs a patch | JPEG decoding | Under the GIL |\n|---|---|---|---|---|---|")
    with Scorer(given.model, Runtime(precision="fp32", device="cpu")) as cpu:
        for exhaustive in (True, False):
            with null_scorer(driver, cpu.backend, exhaustive) as runtime, Scorer(given.model, runtime) as scorer:
                row = measure(driver, scorer, exhaustive, given.slide, given.passes)
            print(f"| {'--exhaustive' if exhaustive else 'Default'} | {row} |", flush=True)


if __name__ == "__main__":
    main()
