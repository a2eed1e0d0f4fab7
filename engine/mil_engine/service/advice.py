"""A failure, in words for the technician at the scanner, who has no command line."""

from dataclasses import dataclass

from mil_engine.core.errors import Fault
from mil_engine.scoring.result import Result

REMEDIES = {
    Fault.NO_SCALE: "Enter the µm/px from the scanner's settings. It is about 0.5 at 20x and 0.25 at 40x.",
    Fault.DOUBTFUL_SCALE: "Check that the whole slide was scanned, and the scanner's µm/px.",
    Fault.OUT_OF_MEMORY: "Close other programs on the machine that runs the service. Then retry.",
    Fault.NOT_SAVED: "Free some space on the results disk, or have its rights checked. Then retry.",
    Fault.NO_TISSUE: "Look at the glass. If it has tissue, clean it and scan it again. Then withdraw this scan.",
    Fault.TOO_COARSE: "Scan it again at a higher magnification.",
    Fault.DAMAGED: "The file is damaged. Copy it from the scanner again, or scan the slide again and withdraw this.",
    Fault.MISSING: "Put the file back in the scan folder, and retry.",
    Fault.NOT_BRIGHTFIELD: "Only brightfield scans can be scored. Scan it as one, or withdraw this.",
    Fault.UNSUPPORTED: (
        "Export the scan again from the scanner's software, alone in its file, as SVS, tiled OME-TIFF or DICOM."
    ),
    Fault.PASSED_OVER: "If it holds tissue, put its scan in the case's folder in its place. If not, withdraw it.",
    Fault.RECORD_DAMAGED: "Retry. The damaged file is kept.",
}
OTHERWISE = "Retry. If it fails again, pass this message to whoever runs the service."


@dataclass(frozen=True)
class Advice:
    cause: str
    remedy: str
    asks_scale: bool


def advise(failure: Result) -> Advice:
    """A message is the path, a cause, and a remedy that may name an option."""
    said, remedy = failure.message.removeprefix(f"{failure.source}: "), REMEDIES.get(failure.fault or Fault.OTHER)
    cause = said.rsplit("; ", 1 + said.endswith("result is kept"))[0] if remedy else said
    return Advice(cause, remedy or OTHERWISE, failure.fault in (Fault.NO_SCALE, Fault.DOUBTFUL_SCALE))
