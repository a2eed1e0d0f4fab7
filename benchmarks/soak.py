"""Drop drawn slides into a watched folder, with slow writers, reused names, broken files, reviews and kills.

A service and a watching command share the folders.

python benchmarks/soak.py --model demo/model.mil
"""

import argparse
import csv
import json
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import httpx2

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from mil_engine import Scorer
from mil_engine.model.bundle import Bundle
from mil_engine.records.entry import Entry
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


def read_table(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def resident_mb(process):
    return int(Path(f"/proc/{process.pid}/status").read_text().partition("VmRSS:")[2].split()[0]) // 1024


def is_listening(process):
    """For SIGTERM, which a process that has only just started is not."""
    caught = int(Path(f"/proc/{process.pid}/status").read_text().partition("SigCgt:")[2].split()[0], 16)
    return bool(caught >> (signal.SIGTERM - 1) & 1) or process.poll() is not None


def run(model, folder, slides, kills, seed):
    rng, inbox, out = random.Random(seed), folder / "inbox", folder / "results"
    inbox.mkdir()
    recipe = Bundle.open(model).recipe
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    commands = ["mil-serve", "--slides", inbox, "--port", port], ["mil-infer", inbox]
    options = "--watch", "--model", model, "--out", out, "--settle", SETTLE_S, "--case-pattern", r"s\d|scan"
    confirmed = {}

    def start(which):
        name, *given = commands[which]
        command = [Path(sys.executable).with_name(name), *map(str, (*given, *options))]
        return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=log)

    def results():
        found = []
        for folder in out.glob("[!.]*/"):
            if (entry := Entry.read(folder)) and entry.result:
                found.append(entry.result)
        return found

    def correct_one():
        """Whatever the service has confirmed must stand at the end."""
        known = {each.content_hash for each in alone if each.label} - confirmed.keys()
        with suppress(httpx2.TransportError, StopIteration):
            result = next(each for each in results() if each.content_hash in known)
            label = next(name for name in result.probabilities if name != result.label)
            confirmed[result.content_hash] = {label, result.label}  # a kill may come between the disk and the answer
            address = f"http://127.0.0.1:{port}/slides/{result.slide_id}/reviews"
            httpx2.post(address, json={"label": label}, trust_env=False, timeout=60).raise_for_status()
            confirmed[result.content_hash] = {label}

    # The kills fall in the first half, so that one process lives long enough to show its memory.
    kill_at, memory, alone = set(rng.sample(range(slides // 2), kills)), [], []

    def outcomes(results):
        return Counter((each.source, each.content_hash, *each.probabilities.values(), each.message) for each in results)

    def await_results():
        deadline = time.monotonic() + 60 + slides
        while time.monotonic() < deadline and outcomes(alone) - outcomes(results()):
            time.sleep(0.2)

    with (folder / "log.txt").open("w") as log, Scorer(model) as scorer:
        watchers = [start(0), start(1)]
        try:
            for index in range(slides):
                picture = draw_tissue(index, *SIZE, random_lesion(index, *SIZE) if index % 2 else None)
                content = write_svs(folder / "next.svs", picture, recipe.patch_um / recipe.patch_px).read_bytes()
                if index % 10 == 7:
                    content = rng.choice([b"", content[: len(content) // 3], rng.randbytes(5000)])
                if is_reused := index % 5 == 4:
                    await_results()  # a scanner that overwrites a slide before it is read has lost it itself
                drop(content, path := inbox / ("scan.svs" if is_reused else f"s{index}.svs"), rng)
                alone.append(scorer.score(path))
                if index % 3 == 0:
                    correct_one()
                if index in kill_at:
                    time.sleep(rng.uniform(0.5, 2))
                    watchers[which := rng.randrange(2)].kill()
                    watchers[which].wait()
                    watchers[which] = start(which)
                elif index >= 0.6 * slides:
                    memory.append(resident_mb(watchers[0]))
            await_results()
            while not all(map(is_listening, watchers)):
                time.sleep(0.2)
            memory.append(resident_mb(watchers[0]))
            correct_one()
        finally:
            for watcher in watchers:
                watcher.terminate()
            statuses = [watcher.wait() for watcher in watchers]

    rows, cases = (read_table(out / name) for name in ("results.csv", "cases.csv"))
    stored, bad = results(), [each for each in alone if each.status != "ok"]
    faults = [f"exit status {status}" for status in statuses if status]
    faults += ["a traceback"] * ("Traceback" in (folder / "log.txt").read_text())
    faults += [f"{len(bad)} slides failed"] * (len(bad) != len(range(7, slides, 10)))
    if sorted((row["slide_id"], row["status"]) for row in rows) != sorted((r.slide_id, r.status) for r in stored):
        faults.append("results.csv does not hold one right row for each slide")
    labels = {row["slide_id"]: row["label"] or None for row in rows}
    wrong = (each for each in stored if labels.get(each.slide_id) not in confirmed.get(each.content_hash, {each.label}))
    faults += [f"{each.slide_id} has the wrong label in results.csv" for each in wrong]
    if sorted(name for case in cases for name in case["slide_ids"].split("; ")) != sorted(labels):
        faults.append("cases.csv does not hold each slide once")
    faults += [f"{each[0]} lacks the result of scoring it alone" for each in outcomes(alone) - outcomes(stored)]
    faults += [f"{each[0]} has a result too many" for each in outcomes(stored) - outcomes(alone)]
    faults += [
        f"{each.slide_id} lacks files"
        for each in stored
        if each.label and not (out / each.slide_id / "report.html").exists()
    ]
    faults += [f"{path} was left behind" for path in out.glob("*/.*.partial")]
    return {
        "good": slides - len(bad),
        "bad": len(bad),
        "kills": kills,
        "reviews": sum(len(each) == 1 for each in confirmed.values()),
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
