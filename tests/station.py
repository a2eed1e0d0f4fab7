"""A service in this process, on a port of its own, for the tests of the review station."""

import csv
import io
import shutil
import socket
import threading
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx2
import numpy as np
import tifffile
import uvicorn

from helpers import wait_for
from mil_engine import Result, Scorer
from mil_engine.cohort.grouping import Grouping
from mil_engine.outputs.folder import Output
from mil_engine.scorer import group_cases
from mil_engine.service.app import Access, create_app
from mil_engine.service.jobs import Jobs
from mil_engine.service.metrics import Metrics
from mil_engine.service.watch import Watcher


@dataclass
class Station:
    slides: Path
    out: Path
    jobs: Jobs
    watcher: Watcher
    address: str
    client: httpx2.Client

    def settle(self):
        """One look by the watcher, and all that it then scores."""
        self.watcher.poll()
        wait_for(lambda: not self.jobs.unfinished())

    def review(self, slide_id, label=None, **more):
        return self.client.post(f"/slides/{slide_id}/reviews", json={"label": label, **more})

    def results(self):
        """The newest first."""
        return [Result.model_validate(job["result"]) for job in self.client.get("/slides").json()]

    def table(self, name):
        """By its first column."""
        rows = csv.DictReader(
            io.StringIO(self.client.get(f"/{name}.csv").raise_for_status().content.decode("utf-8-sig"))
        )
        return {next(iter(row.values())): row for row in rows}

    def drop(self, slide, name):
        (self.slides / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(slide, self.slides / name)
        self.settle()


def de_identify(path):
    """Another header, and another label image, as a tool leaves that strips a patient's name."""
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages[0].tags["ImageDescription"].overwrite(tiff.pages[0].description + "|Filename = unknown")
    with tifffile.TiffWriter(path, append=True) as tiff:
        tiff.write(np.zeros((48, 64, 3), np.uint8), description="Aperio\nlabel 64x48", subfiletype=1, metadata=None)


@contextmanager
def serving(bundle, folder, token=None, by_folder=False):
    (slides := folder / "slides").mkdir(exist_ok=True)
    group_cases(bundle, Output(folder / "out"), Grouping(by_folder=by_folder), [slides])
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        closing(Jobs(Scorer(bundle), Output(folder / "out", is_watched=True), 64, lambda _: None, slides)) as jobs,
    ):
        app = create_app(jobs, slides, Metrics(), Access(token), is_watched=True)
        server = uvicorn.Server(uvicorn.Config(app, log_level="critical"))
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            with httpx2.Client(base_url=address, trust_env=False, timeout=60) as client:
                yield Station(slides, folder / "out", jobs, Watcher([slides], jobs, 0, True), address, client)
        finally:
            server.should_exit = True
            thread.join()
