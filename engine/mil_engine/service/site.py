"""What the routes share: the queue and the two folders, with the checks on what may be read."""

import os
from pathlib import Path
from urllib.parse import quote

from fastapi import HTTPException

from mil_engine.outputs.folder import OUTPUTS
from mil_engine.records.entry import Entry
from mil_engine.records.reviews import REVIEW_FILE
from mil_engine.scoring.result import RESULT_FILE, Result
from mil_engine.service.jobs import Jobs
from mil_engine.service.scan_folder import ScanFolder, is_inside


def url_of(slide_id: str) -> str:
    return f"/slides/{quote(slide_id, safe='')}"


class Site:
    def __init__(self, jobs: Jobs, slides: Path) -> None:
        self.jobs, self.keeper, self.bundle = jobs, jobs.keepers[0], jobs.scorer.bundle
        self.ledger, self.scans = self.keeper.ledger, ScanFolder(slides)
        self.out, self.index = self.ledger.folder, self.ledger.index

    def _own(self, slide_id: str, name: str) -> Path:
        try:
            if Path(slide_id).name == slide_id and is_inside(path := self.out / slide_id / name, self.out):
                return path
        except (OSError, ValueError) as error:
            raise HTTPException(400, "not a usable slide id") from error
        raise HTTPException(404, "no such result")

    def stored_file(self, slide_id: str, name: str) -> Path:
        if name in (RESULT_FILE, REVIEW_FILE, *OUTPUTS):
            path = self._own(slide_id, name)
            if os.path.isfile(path) and path.with_name(RESULT_FILE).exists():  # noqa: PTH113, which takes any name
                return path
        raise HTTPException(404, "no such result")

    def entry(self, slide_id: str, content_hash: str | None = None) -> Entry:
        """An open page gives its scan's hash, since an id is free for another scan once its folder is removed."""
        folder = self._own(slide_id, RESULT_FILE).parent
        entry = self.ledger.entry(slide_id)
        if not entry and os.path.isdir(folder) and (twin := Entry.read(folder)) and twin.scan.same_as:  # noqa: PTH112
            entry = self.ledger.entry(self._own(twin.scan.same_as, RESULT_FILE).parent.name)
        if not entry:
            raise HTTPException(404, "no such result")
        if content_hash and content_hash not in (entry.scan.content, *entry.scan.former):
            raise HTTPException(409, "another slide has this id now")
        return entry

    def answered(self, slide_id: str, content_hash: str | None = None) -> tuple[Entry, Result]:
        entry = self.entry(slide_id, content_hash)
        if not (entry.answer and entry.shown):
            raise HTTPException(404, "this slide was not scored; the worklist says why")
        return entry, entry.shown

    def problems(self) -> list[str]:
        """They name no path, since `/health` needs no token."""
        found = {
            "the GPU is lost, and the service is ending": self.jobs.lost,
            "the scan folder cannot be read": self.scans.is_lost,
            "the results folder cannot be written": not os.access(self.out, os.W_OK),
            "the tables in the results folder are not up to date": self.keeper.problem,
        }
        return [problem for problem, holds in found.items() if holds]
