"""How soon `mil-serve` gives the worklist of a very large results folder, and how fast a scan is identified.

python benchmarks/many_results.py slide.svs --model model.mil --identify large.svs
"""

import argparse
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx2

from mil_engine import Result, Scorer
from mil_engine.inputs.discover import source_of
from mil_engine.inputs.identity import Place, identify
from mil_engine.records.entry import Entry
from mil_engine.records.reviews import Review, Reviews
from mil_engine.records.scan import Scan


def fill(out, result, count):
    """Copies of one result: four to a case, a fifth positive, and half reviewed. Their slides are archived."""
    first, other = list(result.probabilities)[:2]
    for number in range(count):
        name, chance = f"s{number}", random.uniform(0.5, 1) if number % 5 == 0 else random.uniform(0, 0.5)
        place = Place(path=f"/archive/case{number // 4}/{name}.svs", name=name, content=f"{number:064}")
        changes = {"slide_id": name, "source": place.path, "content_hash": place.content}
        changes |= {"probabilities": dict.fromkeys(result.probabilities, 0.0) | {first: 1 - chance, other: chance}}
        copy = result.model_copy(update=changes | {"label": other if chance >= 0.5 else first})
        seen = {"model_label": copy.label, "model_hash": copy.model_hash, "content_hash": place.content}
        review = Review(label=first, note="a note", reviewer="R1", reviewed_at=copy.scored_at, **seen)
        scan = Scan(content=place.content, places=[place], cases={"folder": [f"case{number // 4}"]})
        entry = Entry(slide_id=name, scan=scan, result=copy, reviews=[review] * (number % 2))
        (out / name).mkdir()
        (out / name / "result.json").write_text(copy.model_dump_json())
        (out / name / "scan.json").write_text(scan.model_copy(update={"reported": entry.report_hash}).model_dump_json())
        if entry.reviews:
            (out / name / "review.json").write_text(Reviews(reviews=entry.reviews).model_dump_json())


def peak_mb(process):
    return int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) // 1024


def start_once(title, command):
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(found[0] for line in server.stderr if (found := re.search(r"http://[\d.:]+", line)))
            client = httpx2.Client(base_url=address, trust_env=False, timeout=600)
            while "Reading the results" in client.get("/").raise_for_status().text:
                time.sleep(1)
            cells = [f"{time.perf_counter() - start:.1f} s", f"{peak_mb(server)} MB"]
            time.sleep(20)  # it looks through the folder and writes the tables
            for path in ("/?show=positive", "/?q=s12", "/next", "/cases.csv"):
                start = time.perf_counter()
                assert not client.get(path).is_error
                cells.append(f"{time.perf_counter() - start:.2f} s")
            print(f"| {title} | {' | '.join(cells)} | {peak_mb(server)} MB |", flush=True)
        finally:
            server.terminate()


def time_identifying(path):
    times = []
    for _ in range(6):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        for _ in ("from the disk", "from memory"):
            start = time.perf_counter()
            assert identify(source_of(path)).header
            times.append(time.perf_counter() - start)
    cold, warm = max(times[2::2]), max(times[3::2])  # the first also imports the readers
    print(f"{path.name}, {path.stat().st_size / 1e9:.2f} GB: at most {cold:.3f} s, or {warm:.3f} s from the disk cache")


def run(given, folder):
    for path in given.identify:
        time_identifying(path)
    (scans := folder / "scans").mkdir(exist_ok=True)
    if not Result.stored((out := folder / "out") / "s0"):
        out.mkdir()
        with Scorer(given.model) as scorer:
            fill(out, scorer.score(given.slide), given.results)
    command = [Path(sys.executable).with_name("mil-serve"), "--model", given.model, "--slides", scans, "--out", out]
    print("| | First worklist | Memory by then | A filter | A search | Next | `/cases.csv` | Most memory |")
    print("|---" * 8 + "|")
    for title in ("First start", "Restart", "Restart", "Restart"):
        start_once(title, [*command, "--port", "0", "--watch", "--case-folder"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("slide", type=Path, help="its result is copied")
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--results", type=int, default=100_000)
    parser.add_argument("--identify", type=Path, nargs="*", default=[])
    parser.add_argument("--keep", type=Path, help="a folder for the results, which a later run takes up")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (kept := arguments.keep or Path(scratch)).mkdir(exist_ok=True)
        os.environ["MIL_CACHE"] = str(kept / "cache")
        run(arguments, kept)
