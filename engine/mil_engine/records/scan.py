"""`scan.json`: which scan a slide's folder is for, and where that was last seen."""

from mil_engine.core.records import Record
from mil_engine.inputs.identity import Place

SCAN_FILE = "scan.json"
HIDDEN = ".slidemil"
ABSENT = FileNotFoundError, NotADirectoryError


class Scan(Record):
    format_version: int = 1
    content: str = ""
    """Empty for a result of an earlier format, until its file is seen again."""
    former: list[str] = []
    """The hashes by which earlier formats knew it."""
    places: list[Place] = []
    """The latest is last. There are several if it has copies."""
    cases: dict[str, list[str]] = {}
    """The cases in which it has been seen, under each way of grouping."""
    mpp: float | None = None
    """The µm/px that somebody entered for it."""
    dismissed: str = ""
    """A hash of the failure that somebody has dealt with."""
    passed_over: bool = False
    """It is a picture or a folder that lies in a case, and that is not read unasked."""
    reported: str = ""
    """A hash of what `report.html` shows of people's answers."""
    same_as: str = ""
    """The id of another folder for the same scan, which has taken over from this one."""
