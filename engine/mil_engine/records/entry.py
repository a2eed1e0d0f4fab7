"""All that a results folder holds of one scan, and the answer that stands for it."""

import os
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Self

from mil_engine.cohort.grouping import Filing
from mil_engine.core.errors import Fault, MilError, first_line
from mil_engine.core.records import Record, read_record
from mil_engine.core.storage import digest
from mil_engine.inputs.identity import Place
from mil_engine.inputs.slides.scenes import MPP_SLACK
from mil_engine.records import legacy
from mil_engine.records.reviews import REVIEW_FILE, Review, Reviews, is_reopened, opinions, standing_of, withdrawals
from mil_engine.records.scan import ABSENT, SCAN_FILE, Scan
from mil_engine.scoring.result import RESULT_FILE, Quality, Result, Standing


class RecordError(MilError):
    """A record cannot be read, and so is not written over."""


def files_stamp(folder: str) -> str:
    """It changes with any of the folder's records. The path is a plain string, since there may be 100,000."""
    found = []
    for name in (SCAN_FILE, RESULT_FILE, REVIEW_FILE):
        try:
            stat = os.lstat(f"{folder}/{name}")
            found.append(f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}")
        except (OSError, ValueError):
            found.append("")
    return ",".join(found) if found[0] or found[1] else ""


def _failure(slide_id: str, path: str, cause: str, fault: Fault) -> Result:
    """It stands in where there is no result to read."""
    unknown = dict.fromkeys(("backend", "device", "precision", "model_hash"), "")
    known = {"slide_id": slide_id, "source": path, "status": "error", "message": f"{path}: {cause}", "fault": fault}
    return Result.model_validate(unknown | known | {"quality": Quality.unscored()})


class Entry(Record):
    slide_id: str
    scan: Scan
    result: Result | None = None
    """None while it waits."""
    reviews: list[Review] = []
    damage: dict[str, str] = {}
    """For each file that cannot be read, the message."""
    written: float = 0
    """When the result was, or else the scan's record."""
    is_migrated: bool = True
    """Whether it has a `scan.json`."""
    filings: list[Filing] = []
    way: str = ""
    """The cases of its places, and the way of grouping that gave them. The index adds both."""

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """None for a folder that is not ours."""
        damage, scan, result, stored, written = {}, None, None, Reviews(), 0.0
        for name in (SCAN_FILE, RESULT_FILE, REVIEW_FILE):
            try:
                if name == REVIEW_FILE:
                    stored = read_record(Reviews, folder / name)
                    continue
                written = (folder / name).stat().st_mtime
                if name == SCAN_FILE:
                    scan = read_record(Scan, folder / name)
                else:
                    result = Result.read(folder / name)
            except ABSENT:
                pass
            except (OSError, ValueError, KeyError, TypeError, MilError) as error:
                damage[name] = f"its {name} cannot be read ({first_line(error)})"
        if not (scan or result or SCAN_FILE in damage or (damage and (folder / "patches.csv").exists())):
            return None
        is_migrated, scan = bool(scan) or SCAN_FILE in damage, scan or legacy.implied_scan(folder, result, stored)
        path, own = scan.places[-1].path if scan.places else folder.name, ("", scan.content, *scan.former)
        if RESULT_FILE in damage:
            result = _failure(folder.name, path, f"{damage[RESULT_FILE]}; score it again", Fault.RECORD_DAMAGED)
        elif scan.passed_over:
            cause = "passed over, as a picture, a link or a folder that cannot be read; name it to score it"
            result = _failure(folder.name, path, cause, Fault.PASSED_OVER)
        elif result and result.format_version == 1:
            result = result.model_copy(update={"negative_class": legacy.negative_class(folder, result)})
        return cls(
            slide_id=folder.name,
            scan=scan,
            result=result and result.model_copy(update={"slide_id": folder.name}),
            reviews=[review for review in stored.reviews if review.content_hash in own],
            damage=damage,
            written=written,
            is_migrated=is_migrated,
        )

    def but(self, **changes: object) -> Self:
        """Unlike `model_copy`, it leaves behind what was worked out from the old values."""
        return self.model_validate({name: getattr(self, name) for name in type(self).model_fields} | changes)

    @property
    def place(self) -> Place:
        """Where it was last seen."""
        return self.scan.places[-1] if self.scan.places else Place(path="", name=self.slide_id, content="")

    @property
    def answer(self) -> Result | None:
        """The model's."""
        return self.result if self.result and self.result.label else None

    @property
    def failure(self) -> Result | None:
        return None if self.answer else self.result

    @property
    def is_finished(self) -> bool:
        """Whether its file was read whole. If not, it may have been half written."""
        return bool(self.result and (self.result.status != "error" or self.damage))

    @property
    def is_dismissed(self) -> bool:
        return bool(self.failure and self.failure.failure_hash == self.scan.dismissed)

    @property
    def is_reopened(self) -> bool:
        return is_reopened(self.result, self.reviews)

    @cached_property
    def when(self) -> datetime:
        with suppress(ValueError):  # format 1 has no time
            return datetime.fromisoformat(self.result.scored_at if self.result else "").astimezone()
        return datetime.fromtimestamp(self.written).astimezone()

    def readable_reviews(self) -> list[Review]:
        if damage := self.damage.get(REVIEW_FILE):
            raise RecordError(f"{self.slide_id}: {damage}; restore it, or move it away")
        return self.reviews

    @property
    def content_hash(self) -> str:
        """By which a page and a review name its scan."""
        return self.scan.content or next(iter(self.scan.former), "")

    @property
    def cases(self) -> dict[str, str]:
        """The names of those that it is filed under, by the spelling that compares them."""
        return {filing.case: filing.name for filing in self.filings}

    @property
    def seen_in(self) -> list[str]:
        return self.scan.cases.get(self.way, [])

    @property
    def left(self) -> list[str]:
        """The cases that it has left, as long as nobody has confirmed that by withdrawing it."""
        return [case for case in self.seen_in if case not in self.cases and not self.withdrawal(case)]

    def with_cases_seen(self) -> Scan:
        seen = {self.way: [*dict.fromkeys((*self.seen_in, *self.cases))]} if self.cases else {}
        return self.scan.model_copy(update={"cases": self.scan.cases | seen})

    def withdrawal(self, case: str) -> Review | None:
        """It holds for the case that it was made in, so a slide that was misfiled counts where it belongs."""
        made = withdrawals(self.reviews)
        return made.get(case) if case else next((each for each in made.values() if not each.had_left), None)

    def _doubts(self) -> list[str]:
        found = [f"{message}; restore it" for name, message in self.damage.items() if name != RESULT_FILE]
        if (answer := self.answer) and answer.mpp and not answer.mpp_assumed:
            stated = {each.mpp for each in self.scan.places if each.mpp and abs(each.mpp / answer.mpp - 1) > MPP_SLACK}
            found += [
                f"its file states {each:.4g} µm/px, and it was scored at {answer.mpp:.4g}" for each in sorted(stated)
            ]
        lapsed = [
            each for each in withdrawals(self.reviews).values() if each.case_id not in self.cases and not each.had_left
        ]
        if lapsed and not opinions(self.reviews[self.reviews.index(lapsed[-1]) :]):
            found.append("it was withdrawn before it came to this case")
        return found

    @cached_property
    def standing(self) -> Standing:
        cases = [*self.cases] or [""]
        if all(map(self.withdrawal, cases)) and (review := self.withdrawal(cases[-1])):
            model_label = self.result.label if self.result else None
            return Standing(model_label=model_label, verdict="withdrawn", reviewed_by=review.who)
        return standing_of(self.result, self.reviews, self._doubts())

    @property
    def shown(self) -> Result | None:
        """Its result, with the answer that stands."""
        return self.result and self.result.with_standing(self.standing)

    @property
    def report_hash(self) -> str:
        """Of what its report should show beyond the model's answer."""
        answer, standing = self.answer, self.standing
        return digest(standing.model_dump(), answer.scored_at) if answer and standing != answer.standing else ""
