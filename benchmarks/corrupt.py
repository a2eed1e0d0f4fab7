"""Damage small slides, feature files and bundles at random, and run `mil-infer` on each under a cap on time and memory.

    python benchmarks/corrupt.py --model demo/model.mil --features demo/run/features/slide_01.h5

A hang, a crash or a traceback is a fault. So is a label for a slide whose tissue OpenSlide reports as damaged, and
any changed answer from a file that carries a checksum. Linux only: each case is a forked process.
"""

import argparse
import json
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import h5py
import numpy as np
import openslide

from mil_engine import Result
from mil_engine.cli.infer import main as infer
from mil_engine.model.bundle import Bundle
from synthetic import draw_tissue, write_svs

SECONDS, BYTES = 30, 6 << 30
TRACEBACK, OPENSLIDE_OBJECTS = 70, 71


def damaged(content, rng):
    content, kind = bytearray(content), rng.randrange(5)
    # Half the time near either end, where the formats keep their structure.
    at = rng.randrange(len(content)) if rng.random() < 0.5 else rng.randrange(-1, 1) * 600 + rng.randrange(600)
    at %= len(content)
    length = min(rng.choice([1, 4, 64, 4096]), len(content) - at)
    if kind == 0:
        del content[at:]
    elif kind == 1:
        content[at] ^= 1 << rng.randrange(8)
    else:
        content[at : at + length] = [bytes(length), b"\xff" * length, rng.randbytes(length)][kind - 2]
    return bytes(content)


def in_child(work, log):
    """The exit status, or minus the signal."""
    if not (child := os.fork()):
        status = TRACEBACK
        try:
            signal.alarm(SECONDS)
            resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
            for stream in (1, 2):
                os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
            status = work() or 0
        except SystemExit as stop:
            status = stop.code
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def openslide_objects(path, patches):
    try:
        slide = openslide.OpenSlide(path)
    except openslide.OpenSlideError:
        return 0  # a file that only our other readers open
    try:
        for x, y, size in np.loadtxt(patches, int, delimiter=",", skiprows=1, usecols=(0, 1, 2), ndmin=2).tolist():
            slide.read_region((x, y), 0, (size, size))
    except openslide.OpenSlideError:
        return OPENSLIDE_OBJECTS
    return 0


def run(model, features, folder, cases, seed):
    recipe, picture = Bundle.open(model).recipe, draw_tissue(1, 512, 384)
    mpp = recipe.patch_um / recipe.patch_px
    sound = [write_svs(folder / f"{codec}.svs", picture, mpp, (1, 2), 128, codec) for codec in ("jpeg", "zlib", 33005)]
    with h5py.File(features) as file:
        np.save(folder / "bare.npy", file["features"][:20])
        np.savez(folder / "zipped.npz", features=file["features"][:20], coords=file["coords"][:20])
    sound += [features, folder / "bare.npy", folder / "zipped.npz"]
    sound += [model / name for name in ("manifest.json", "head.onnx", "encoder.onnx", "probes.npz")]

    def score(path, bundle, case):
        os.environ["MIL_CACHE"] = str(case / "cache" if bundle != model else folder / "cache")
        arguments = [str(path), "--model", str(bundle), "--out", str(case), "--backend", "onnxruntime"]
        status = in_child(lambda: infer(arguments), case / "log.txt")
        return status, Result.stored(case / path.stem)

    (case := folder / "case").mkdir()
    expected = {path: score(path, model, case)[1].probabilities for path in sound[:6]}
    outcomes, faults = Counter(), []
    for number in range(cases):
        shutil.rmtree(case)
        case.mkdir()
        original, path, bundle = sound[number % len(sound)], sound[0], model
        content = damaged(original.read_bytes(), random.Random(f"{seed} {number}"))
        if original.parent == model:
            bundle = shutil.copytree(
                model, case / "model.mil", copy_function=lambda a, b: Path(b).symlink_to(Path(a).resolve())
            )
            (bundle / original.name).unlink()
            (bundle / original.name).write_bytes(content)
        else:
            (path := case / original.name).write_bytes(content)
        status, result = score(path, bundle, case)
        outcome = "refused"
        if status not in (0, 1, 2) or "Traceback" in (case / "log.txt").read_text(errors="replace"):
            outcome = f"FAULT: status {status}"
        elif not status:
            same = result.probabilities == expected.get(original, expected[sound[0]])
            outcome = "same answer" if same else "other answer, from damage that the format cannot show"
            if not same and original.suffix not in (".svs", ".npy"):
                outcome = "FAULT: other answer despite a checksum"
            elif original.suffix == ".svs" and in_child(
                lambda path=path: openslide_objects(path, case / path.stem / "patches.csv"), case / "log.txt"
            ):
                outcome = "FAULT: a label for damage that OpenSlide reports"
        outcomes[outcome] += 1
        if outcome.startswith("FAULT"):
            faults.append(
                f"case {number}, {original.name}: {outcome}: {(case / 'log.txt').read_text(errors='replace')[-600:]}"
            )
    return {"outcomes": outcomes, "faults": faults}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--features", type=Path, required=True, help="an .h5 file of the model's recipe")
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        found = run(given.model, given.features, Path(scratch), given.cases, given.seed)
    print(json.dumps(found, indent=1))
    sys.exit(bool(found["faults"]))
