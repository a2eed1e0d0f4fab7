"""Drop drawn slides into a watched folder, with slow writers, broken files and kills; then check every result.

python benchmarks/soak.py --model demo/model.mil
"""

import argparse
import csv
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from mil_engine import Result, Scorer
from mil_engine.model.bundle import Bundle
from synthetic import draw_tissue, random_lesion, write_svs

SETTLE_S = 0.3
SIZE = 768, 576


def drop(content, path, rng):
    """At once, under another name first, or in pieces with a pause that may outlast the settling time."""
    style = rng.random()
    if style < 0.2:
        path.with_suffix(".part").write_bytes(content)
        path.with_suffix(".part").rename(path)
        return
    with path.open("wb", buffering=0) as file:
        cut = rng.randrange(len(content) + 1) if style < 0.4 else 0
        file.write(content[:cut])
        time.sleep(rng.uniform(0, 3 * SETTLE_S) if cut else 0)
        file.write(content[cut:])


def resident_mb(process):
    return int(Path(f"/proc/{process.pid}/status").read_text().partition("VmRSS:")[2].split()[0]) // 1024


def run(model, folder, slides, kills, seed):
    rng, inbox, out = random.Random(seed), folder / "inbox", folder / "results"
    inbox.mkdir()
    recipe = Bundle.open(model).recipe
    command = [Path(sys.executable).with_name("mil-infer"), inbox, "--watch", "--model", model, "--out", out]

    def start():
        return subprocess.Popen([*command, "--settle", str(SETTLE_S)], stdout=subprocess.DEVNULL, stderr=log)

    # The kills fall in the first half, so that one process lives long enough to show its memory.
    kill_at, bad, memory = set(rng.sample(range(slides // 2), kills)), set(), []
    with (folder / "log.txt").open("w") as log:
        watcher = start()
        try:
            for index in range(slides):
                picture = draw_tissue(index, *SIZE, random_lesion(index, *SIZE) if index % 2 else None)
                content = write_svs(folder / "next.svs", picture, recipe.patch_um / recipe.patch_px).read_bytes()
                if index % 10 == 7:
                    bad.add(f"s{index}")
                    content = rng.choice([b"", content[: len(content) // 3], rng.randbytes(5000)])
                drop(content, inbox / f"s{index}.svs", rng)
                if index in kill_at:
                    time.sleep(rng.uniform(0.5, 2))
                    watcher.kill()
                    watcher.wait()
                    watcher = start()
                elif index >= 0.6 * slides:
                    memory.append(resident_mb(watcher))
            with Scorer(model) as scorer:
                alone = {result.slide_id: result for result in scorer.score_many([inbox])}
            deadline = time.monotonic() + 60 + slides
            while time.monotonic() < deadline and not all(
                (stored := Result.stored(out / name)) and stored.input_hash == result.input_hash
                for name, result in alone.items()
            ):
                time.sleep(0.2)
            time.sleep(1)  # a process that has only just started is not yet listening for SIGTERM
            memory.append(resident_mb(watcher))
        finally:
            watcher.terminate()
            status = watcher.wait()

    with (out / "results.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    faults = [f"exit status {status}"] * bool(status) + ["a traceback"] * (
        "Traceback" in (folder / "log.txt").read_text()
    )
    if sorted((row["slide_id"], row["status"]) for row in rows) != sorted(
        (name, each.status) for name, each in alone.items()
    ):
        faults.append("results.csv does not hold one right row for each slide")
    for name, expected in alone.items():
        stored = Result.stored(out / name)
        if not stored or (stored.probabilities, stored.message) != (expected.probabilities, expected.message):
            faults.append(f"{name} differs from scoring it alone")
        elif (stored.status == "error" and bool(stored.message)) != (name in bad):
            faults.append(f"{name} is {stored.status}")
    faults += [f"{path} was left behind" for path in out.glob("*/.*.partial")]
    return {
        "good": slides - len(bad),
        "bad": len(bad),
        "kills": kills,
        "faults": faults,
        "resident_mb": memory[:: max(1, len(memory) // 8)],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--slides", type=int, default=500)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        found = run(given.model, Path(scratch), given.slides, given.kills, given.seed)
    print(json.dumps(found))
    sys.exit(bool(found["faults"]))
