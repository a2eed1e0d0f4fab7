"""`review.json`: what people said of a slide's result. It lies beside the result, which it never changes."""

import json
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Self

from mil_engine.core.errors import MilError, first_line
from mil_engine.core.records import Record
from mil_engine.core.storage import digest, require_version, write_text
from mil_engine.inputs.register import name_lock
from mil_engine.scoring.result import Result

FORMAT_VERSION = 1
REVIEW_FILE = "review.json"


class ReviewError(MilError):
    """A `review.json` cannot be read, and so is not written over."""


class Review(Record):
    label: str
    """The reviewer's."""
    note: str
    reviewer: str
    reviewed_at: str
    model_label: str | None
    """What the model had said then."""
    model_hash: str
    content_hash: str

    @property
    def agreed(self) -> bool:
        """With the answer that the reviewer saw, whatever a model has said since."""
        return self.label == self.model_label


def _failure_key(failure: Result) -> str:
    """Trying again gives the same failure another time of day."""
    return digest(failure.content_hash, failure.message)


class Reviews(Record):
    format_version: int = FORMAT_VERSION
    reviews: list[Review] = []
    """Oldest first. None is ever taken out."""
    dismissed: str = ""
    """A hash of the failure that somebody has dealt with."""

    @classmethod
    def stored(cls, folder: Path) -> Self:
        path = folder / REVIEW_FILE
        try:
            if path.is_symlink():
                raise ValueError("it is a link")
            content = json.loads(path.read_bytes())
            require_version(content["format_version"], FORMAT_VERSION, path, ReviewError)
            return cls.model_validate(content)
        except (FileNotFoundError, NotADirectoryError):
            return cls()
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ReviewError(f"{path} cannot be read ({first_line(error)}); restore it, or move it away") from error

    def of(self, result: Result) -> list[Review]:
        """A review is of the slide, so it outlasts a change of model. It does not pass to another slide of that id."""
        return [review for review in self.reviews if review.content_hash in ("", result.content_hash)]

    def dismisses(self, failure: Result) -> bool:
        return bool(self.dismissed) and self.dismissed == _failure_key(failure)


def _change(out: Path, slide_id: str, changes: Callable[[Reviews], dict[str, object]]) -> Reviews:
    with name_lock(out, slide_id):
        stored = Reviews.stored(out / slide_id)
        changed = stored.model_copy(update=changes(stored))
        write_text(out / slide_id / REVIEW_FILE, changed.model_dump_json(indent=1))
    return changed


def add_review(out: Path, result: Result, label: str, note: str, reviewer: str) -> Reviews:
    """It is on disk when this returns."""
    review = Review(
        label=label,
        note=note.strip(),
        reviewer=reviewer.strip(),
        reviewed_at=datetime.now().astimezone().isoformat(timespec="seconds"),
        model_label=result.label,
        model_hash=result.model_hash,
        content_hash=result.content_hash,
    )
    return _change(out, result.slide_id, lambda stored: {"reviews": [*stored.reviews, review]})


def set_dismissed(out: Path, failure: Result, is_dismissed: bool) -> None:
    _change(out, failure.slide_id, lambda _: {"dismissed": _failure_key(failure) if is_dismissed else ""})
