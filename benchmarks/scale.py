"""How the watch folder and the search of a folder bear many slides, and how soon a signal stops the work.

python benchmarks/scale.py --model demo/model.mil --dicom one.dcm
"""

import argparse
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pydicom

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from mil_engine import Scorer
from mil_engine.inputs.discover import find_slides, source_of
from mil_engine.records.ledger import Ledger
from mil_engine.records.scan import Scan
from mil_engine.scoring.reading import Reading
from synthetic import draw_tissue, write_svs

INFER = Path(sys.executable).with_name("mil-infer")
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def seconds_until(path):
    start = time.perf_counter()
    while not path.exists():
        time.sleep(0.02)
    return time.perf_counter() - start


def seconds_to_stop(process, number):
    start = time.perf_counter()
    process.send_signal(number)
    process.wait()
    return time.perf_counter() - start


def restarted_watcher(model, folder, count):
    """The old slides are tiny, and were scored and indexed before."""
    (inbox := folder / "inbox").mkdir()
    out, pixels = folder / "out", draw_tissue(0, 768, 576)
    with Scorer(model) as scorer:
        result, (scoring,) = scorer.score(write_svs(folder / "old.svs", pixels)), scorer.models
        for number in range(count):
            small = np.random.default_rng(number).integers(256, size=(16, 16, 3), dtype=np.uint8)
            path = write_svs(inbox / f"s{number}.svs", small, downsamples=(1,), tile=16)
            reading = Reading(source_of(path), scorer.options)
            known = scoring.blank(reading).model_dump(include={"slide_id", "source", "input_hash", "content_hash"})
            (out / path.stem).mkdir(parents=True)
            (out / path.stem / "result.json").write_text(result.model_copy(update=known).model_dump_json())
            scan = Scan(content=reading.place.content, places=[reading.place])
            (out / path.stem / "scan.json").write_text(scan.model_dump_json())
    Ledger(out).index.sweep()
    write_svs(inbox / "waiting.svs", draw_tissue(1, 768, 576))
    with subprocess.Popen([INFER, inbox, "--watch", "--model", model, "--out", out], **QUIET) as watcher:
        waiting = seconds_until(out / "waiting" / "result.json")
        write_svs(inbox / "arriving.svs", draw_tissue(2, 768, 576))
        arriving = seconds_until(out / "arriving" / "result.json")
        return waiting, arriving, seconds_to_stop(watcher, signal.SIGTERM)


def dicom_search(dicom, folder, count):
    (folder := folder / "dicom").mkdir()
    header = pydicom.dcmread(dicom, stop_before_pixels=True)
    header.SeriesInstanceUID = "1.2.3.9999999"
    header.save_as(folder / "0.dcm")
    content = (folder / "0.dcm").read_bytes()
    for number in range(count):
        (folder / f"{number}.dcm").write_bytes(content.replace(b"1.2.3.9999999", b"1.2.3.%d" % (10**6 + number)))
    start = time.perf_counter()
    assert len(find_slides([folder])) == count
    return time.perf_counter() - start


def slowest_stop(model, slide, folder):
    """Ctrl-C at several moments in a slide's first 9 s."""
    times = []
    for moment in (1, 1.5, 2, 3, 4, 6, 9):
        with subprocess.Popen([INFER, slide, "--model", model, "--out", folder, "--redo"], **QUIET) as process:
            time.sleep(moment)
            times.append(seconds_to_stop(process, signal.SIGINT))
    return max(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--dicom", type=Path, required=True, help="any file of a whole-slide series")
    parser.add_argument("--large", type=Path, help="a slide to interrupt")
    given = parser.parse_args()
    print("| Slides | A new slide at the restart | One that arrives later | SIGTERM | Searching loose DICOM series |")
    print("|---" * 5 + "|")
    for count in (2000, 20_000):
        with tempfile.TemporaryDirectory() as scratch:
            times = (
                *restarted_watcher(given.model, Path(scratch), count),
                dicom_search(given.dicom, Path(scratch), count),
            )
        print(f"| {count:,} | {' | '.join(f'{each:.1f} s' for each in times)} |", flush=True)
    if given.large:
        with tempfile.TemporaryDirectory() as scratch:
            print(f"\nCtrl-C on {given.large.name}: at most {slowest_stop(given.model, given.large, scratch):.1f} s")


if __name__ == "__main__":
    main()
