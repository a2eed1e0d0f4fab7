"""What the routes share: the queue, the worklist and the two folders, with the checks on what may be read."""

import os
from pathlib import Path
from urllib.parse import quote

from fastapi import HTTPException

from mil_engine.outputs.folder import OUTPUTS
from mil_engine.scoring.result import RESULT_FILE, Result
from mil_engine.service.jobs import Jobs
from mil_engine.service.metrics import Drift
from mil_engine.service.reviews import REVIEW_FILE
from mil_engine.service.scans import ScanFolder, is_inside
from mil_engine.service.worklist import Entry, Worklist


def url_of(slide_id: str) -> str:
    return f"/slides/{quote(slide_id, safe='')}"


class Site:
    def __init__(self, jobs: Jobs, slides: Path) -> None:
        self.jobs, self.out, self.bundle = jobs, jobs.output.folder, jobs.scorer.bundle
        self.worklist = Worklist(jobs)
        self.scans = ScanFolder(slides, jobs.scorer.options, self.worklist.twins)
        self._drift: tuple[int, Drift] | None = None

    def entries_and_drift(self) -> tuple[list[Entry], Drift]:
        version, entries, known = self.worklist.version, self.worklist.entries(), self._drift
        if not (known and known[0] == self.worklist.version):
            self._drift = known = version, Drift.of(entries, self.bundle)
        return entries, known[1]

    def stored_file(self, slide_id: str, name: str) -> Path:
        path = self.out / slide_id / name
        try:
            if (
                name in (RESULT_FILE, REVIEW_FILE, *OUTPUTS)
                and is_inside(path, self.out)
                and path.is_file()
                and path.with_name(RESULT_FILE).exists()
            ):
                return path
        except (OSError, ValueError) as error:
            raise HTTPException(400, "not a usable slide id") from error
        raise HTTPException(404, "no such result")

    def stored(self, slide_id: str) -> Result:
        """A folder that somebody has renamed or copied goes by the name that it has now."""
        if result := Result.stored(self.stored_file(slide_id, RESULT_FILE).parent):
            return result if result.slide_id == slide_id else result.model_copy(update={"slide_id": slide_id})
        raise HTTPException(404, "no such result")

    def latest(self, slide_id: str) -> Result:
        """The last attempt, also if it failed and was not stored."""
        return self.jobs.unsaved.get(slide_id) or self.stored(slide_id)

    def answer(self, slide_id: str, content_hash: str | None = None) -> Result:
        """An open page gives its slide's hash, since an id is free for another slide once its results are removed."""
        if not (result := self.stored(slide_id)).label:
            raise HTTPException(404, "this slide was not scored; the worklist says why")
        if content_hash and content_hash != result.content_hash:
            raise HTTPException(409, "another slide has this id now")
        return result

    def problems(self) -> list[str]:
        """They name no path, since `/health` needs no token."""
        found = {
            "the GPU is lost, and the service is ending": self.jobs.lost,
            "the scan folder cannot be read": self.scans.is_lost,
            "the results folder cannot be written": not os.access(self.out, os.W_OK),
        }
        return [problem for problem, holds in found.items() if holds]
