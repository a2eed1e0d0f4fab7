"""How fast `mil-serve` gives tiles and the worklist, with many results, while it scores a large slide.

python benchmarks/serving.py viewed.svs large.svs --model model.mil
"""

import argparse
import itertools
import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import numpy as np

from many_results import fill
from mil_engine import Result, Scorer

AT_ONCE = 4  # as the viewer asks
QUERIES = ("", "show=positive", "show=unreviewed", "q=s12", "since=2000-01-01&offset=5000")


def seconds_of(client, path):
    start = time.perf_counter()
    client.get(path).raise_for_status()
    return time.perf_counter() - start


def measure(client, name, places, seconds):
    """One reader looks at random tissue at every zoom without a pause, and another's worklist updates."""
    tiling = json.loads(re.search(r"new Tiles\(.*?, (\{.*\})\)", client.get(f"/slides/{name}/view").text)[1])
    end, tiles, pages = time.monotonic() + seconds, [], []

    def look(seed):
        rng = random.Random(seed)
        while time.monotonic() < end:
            zoom = rng.choice(tiling["zooms"])
            column, row = rng.choice(places) // (tiling["tile_px"] << zoom)
            tiles.append(seconds_of(client, f"/slides/{name}/tiles/{zoom}/{column}_{row}.jpg"))

    with ThreadPoolExecutor(AT_ONCE) as pool:
        looking, queries = pool.map(look, range(AT_ONCE)), itertools.cycle(QUERIES)
        while time.monotonic() < end:
            pages.append(seconds_of(client, f"/?{next(queries)}"))
            time.sleep(2)
        list(looking)
    alone = [seconds_of(client, f"/?{query}") for query in 4 * QUERIES]
    return {"A tile": tiles, "The worklist, beside those tiles": pages, "The worklist, with no tiles": alone}


def run(slide, model, folder, given):
    (scans := folder / "scans").mkdir(exist_ok=True)
    for name, source in (("viewed", slide), ("busy", given.busy)):
        if not (path := scans / f"{name}{source.suffix}").exists():
            shutil.copyfile(source, path)
    with Scorer(model) as scorer:
        result = scorer.score(scans / f"viewed{slide.suffix}", out := folder / "out")
    if not Result.stored(out / "s0"):
        fill(out, result, given.results)
    (out / ".cases.json").unlink(missing_ok=True)
    command = [Path(sys.executable).with_name("mil-serve"), "--model", model, "--slides", scans, "--out", out]
    command += ["--port", "0", "--exhaustive", *["--case-folder"] * given.cases]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(found[0] for line in server.stderr if (found := re.search(r"http://[\d.:]+", line)))
            client, start = httpx2.Client(base_url=address, trust_env=False, timeout=120), time.perf_counter()
            while "Reading the results" in client.get("/").text:
                time.sleep(0.2)
            print(f"{given.results:,} results were read {time.perf_counter() - start:.1f} s after the start")
            client.get("/results.csv")
            client.post("/slides", json={"slide": f"busy{given.busy.suffix}"}).raise_for_status()
            measured = measure(client, "viewed", list(result.patch_map.coords), given.seconds)
            if client.get("/slides/busy").json()["status"] != "running":
                sys.exit("the scoring ended too soon; take a larger slide, or fewer --seconds")
        finally:
            server.terminate()
    print("| | Requests | p50 | p95 | Worst |\n|---|---|---|---|---|")
    for title, times in measured.items():
        cells = (f"{1000 * each:.0f} ms" for each in np.percentile(times, [50, 95, 100]))
        print(f"| {title} | {len(times):,} | {' | '.join(cells)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("slide", type=Path, help="one file, which is looked at")
    parser.add_argument("busy", type=Path, help="another, which takes longer than --seconds to encode whole")
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--results", type=int, default=20_000)
    parser.add_argument("--cases", action="store_true", help="group them by case")
    parser.add_argument("--seconds", type=float, default=25)
    parser.add_argument("--keep", type=Path, help="a folder for the slides and results, which a later run takes up")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := arguments.keep or Path(scratch)).mkdir(exist_ok=True)
        run(arguments.slide, arguments.model, folder, arguments)
