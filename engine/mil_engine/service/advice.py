"""A failure, in words for the technician at the scanner, who has no command line."""

import re
from dataclasses import dataclass

from mil_engine.scoring.result import Result

SCALE = r"states no µm/px|states an implausible|pixels are not square"
# The first pattern that the message holds decides.
ADVICE = {
    SCALE: "Enter the µm/px from the scanner's settings. It is about 0.5 at 20x and 0.25 at 40x.",
    r"^cannot write to": "Free some space on the results disk, or have its rights checked. Then retry.",
    r"^no tissue found": "Look at the glass. If it has tissue, clean it and scan it again; if not, dismiss this.",
    r"too coarse": "Scan it again at a higher magnification.",
    r"damaged|cut off|not a readable slide|is missing|changed while": (
        "The file is incomplete or damaged. Copy it from the scanner again, or scan the slide again."
    ),
    r"^no such file": "Put the file back in the scan folder, and retry.",
    r"brightfield": "Only brightfield scans can be scored. Scan it as one, or dismiss this.",
    r"export|convert|series of its own|add a pyramid": (
        "Export the scan again from the scanner's software, alone in its file, as SVS, tiled OME-TIFF or DICOM."
    ),
    r"check its µm/px": "Check that the whole slide was scanned, and the scanner's µm/px.",
    "": "Retry. If it fails again, pass this message to whoever runs the service.",
}


@dataclass(frozen=True)
class Advice:
    cause: str
    remedy: str
    asks_scale: bool


def advise(failure: Result) -> Advice:
    """A message is the path, a cause, and a remedy that may name an option."""
    said = failure.message.removeprefix(f"{failure.source}: ")
    pattern = next(pattern for pattern in ADVICE if re.search(pattern, said))
    cause = said.rsplit("; ", 1 + said.endswith("result is kept"))[0] if pattern else said
    return Advice(cause, ADVICE[pattern], pattern == SCALE or "check its µm/px" in said)
