"""One slide's answer: the content of `result.json`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

from mil_engine.core.errors import Fault, MilError, NoTissueError, UsageError, first_line
from mil_engine.core.records import Record
from mil_engine.core.storage import digest, require_version
from mil_engine.inputs.source import as_text
from mil_engine.model.task import Outcome
from mil_engine.scoring.patch_map import PatchMap

FORMAT_VERSION = 5
RESULT_FILE = "result.json"


class Quality(Record):
    needs_review: bool = False
    reasons: list[str] = []
    distance: float | None = None
    """Of the slide's mean features from the training slides', in standard deviations."""
    distance_limit: float | None = None
    background: list[float] = []
    """For each scored class, the log odds of the patch scores' lower quartile."""
    stain_depth: list[float] | None = None
    marks_share: float | None = None
    """Patches left out as pen or coverslip edge, as a share of those and the tissue."""
    damaged_patches: int = 0

    @classmethod
    def unscored(cls) -> Self:
        return cls(needs_review=True, reasons=["it was not scored"])


class Piece(Record):
    """A separate piece of tissue, with its own answer."""

    box: tuple[int, int, int, int]
    """x, y, width and height, in the units of the patches' coordinates."""
    patches: int
    label: str
    probabilities: dict[str, float]
    near_threshold: bool
    area_mm2: float | None = None
    largest_region_mm: float | None = None


class Standing(Record):
    """The answer that stands for a slide: a person's if there is one, else the model's."""

    label: str | None = None
    model_label: str | None = None
    verdict: Literal["", "agreed", "corrected", "uncertain", "disputed", "withdrawn"] = ""
    """Empty until a person has given one."""
    reviewed_by: str = ""
    needs_review: bool = False
    reasons: list[str] = []

    def in_words(self) -> str:
        """What people have said, such as "corrected to tumor by R1"."""
        said = {
            "agreed": f"confirmed as {self.label}",
            "corrected": f"corrected to {self.label}",
            "uncertain": "marked as uncertain",
            "disputed": "disputed",
            "withdrawn": "withdrawn",
        }
        return f"{said[self.verdict]} by {self.reviewed_by}" if self.verdict else ""


class Result(Record):
    format_version: int = FORMAT_VERSION
    slide_id: str
    status: Literal["ok", "no_tissue", "error"]
    message: str = ""
    fault: Fault | None = None
    """Why it was not scored. None before format 5."""
    source: str = ""
    """The slide's path when it was scored."""
    scored_at: str = ""
    """In ISO 8601, with the offset from UTC."""
    version: str = ""
    label: str | None = None
    probabilities: dict[str, float] = {}
    outcome: Outcome | None = None
    value: float | None = None
    """The risk or the score, for a model that predicts such an `outcome`."""
    threshold: float | None = None
    """The probability from which a slide is not of the first class. None where the likeliest of many is the label."""
    rule_in_threshold: float | None = None
    """If set, a positive slide below this probability needs review."""
    negative_class: str | None = None
    """The class that means "none of the others". None for subtyping, and in format 1."""
    area_mm2: float | None = None
    """Of the label's regions. None for a negative slide, for subtyping, and where the scale is unknown."""
    largest_region_mm: float | None = None
    """The greatest length of any of them."""
    area_note: str = ""
    """Set where `area_mm2` is a sum over several pieces."""
    pieces: list[Piece] = []
    """From the top of the slide down. Empty where the patches' places are unknown, and before format 4."""
    patches: int = 0
    patches_encoded: int = 0
    """Those whose scores are exact. The others' are estimates."""
    promise_mm: float | None = None
    """No round lesion this wide lies between the encoded patches. 0 if all were encoded, and None before format 3."""
    probability_error: float | None = None
    """How far a probability may lie from that of all patches: a 95% limit, unless a smaller lesion lies unseen."""
    screening: str = ""
    """What the shortcut did, in words."""
    mpp: float | None = None
    mpp_assumed: bool = False
    """Whether `mpp` is the user's word, and not the file's."""
    scan_note: str = ""
    """Which scenes or focal plane were scored, if the file has several."""
    backend: str
    device: str
    precision: str
    seconds: dict[str, float] = {}
    quality: Quality = Quality()
    model: str = ""
    """The bundle's name."""
    model_hash: str
    model_note: str = ""
    input_hash: str = ""
    """Of the scan and the options. A rerun skips the slide while this and `model_hash` hold."""
    content_hash: str = ""
    """Of the scan's pixels. Before format 5 it is of the file's bytes, and format 1 has none."""
    _patch_map: PatchMap | None = None
    _standing: Standing | None = None

    @property
    def standing(self) -> Standing:
        """It is the model's answer, unless the results folder holds a person's."""
        doubts = self.quality.model_dump(include={"needs_review", "reasons"})
        return self._standing or Standing(label=self.label, model_label=self.label, **doubts)

    def with_standing(self, standing: Standing) -> Self:
        result = self.model_copy()
        result._standing = standing
        return result

    @property
    def patch_map(self) -> PatchMap:
        """The patches' scores, coordinates and heatmap."""
        if not (self.label and self._patch_map):
            raise UsageError(f"{self.slide_id}: only a result that `Scorer.score` or `score_many` labelled has patches")
        return self._patch_map

    def with_map(self, patch_map: PatchMap) -> Self:
        result = self.model_copy()
        result._patch_map = patch_map
        return result

    def __eq__(self, other: object) -> bool:
        """As `result.json` has them."""
        return isinstance(other, Result) and vars(self) == vars(other)

    __hash__ = None  # type: ignore[assignment]

    @property
    def thresholds(self) -> str:
        """In words, to stand beside the label. Empty where the likeliest of many classes is the label."""
        if self.threshold is None or self.outcome or not self.probabilities:
            return ""
        first, *others = self.probabilities
        name = others[0] if len(others) == 1 else f"not {first}"
        sure = f", needs review below {self.rule_in_threshold:.3g}" if self.rule_in_threshold else ""
        return f"{name} from {self.threshold:.3g}{sure}"

    @property
    def value_in_words(self) -> str:
        return self.outcome.in_words(self.value) if self.outcome and self.value is not None else ""

    @property
    def pieces_positive(self) -> int | None:
        if not (self.pieces and self.negative_class):
            return None
        return sum(piece.label != self.negative_class for piece in self.pieces)

    @property
    def pieces_in_words(self) -> str:
        """Such as "1 of 5 pieces positive". Empty unless there are several."""
        if len(self.pieces) < 2:
            return ""
        if self.pieces_positive is None:
            return (
                f"{sum(piece.label == self.label for piece in self.pieces)} of {len(self.pieces)} pieces {self.label}"
            )
        if not self.pieces_positive and self.label != self.negative_class:
            return f"none of {len(self.pieces)} pieces positive on its own"
        alone = " alone, though the slide is not" if self.pieces_positive and self.label == self.negative_class else ""
        return f"{self.pieces_positive} of {len(self.pieces)} pieces positive{alone}"

    @property
    def failure_hash(self) -> str:
        """Trying again gives the same failure, at another time and maybe under another path."""
        return digest(self.message.removeprefix(self.source))

    def promises_less_than(self, other: "Result") -> bool:
        return (self.promise_mm or 0) > (other.promise_mm or 0)

    def likeliest(self, scored: Sequence[str]) -> str:
        """Among the classes that have a patch score: the label or, for a negative slide, the likeliest other."""
        return max(scored, key=lambda name: (name == self.label, self.probabilities[name]))

    @classmethod
    def stored(cls, folder: Path) -> Self | None:
        """The finished result in a slide's folder, if there is a readable one."""
        try:
            return cls.read(folder / RESULT_FILE)
        except (OSError, ValueError, KeyError, TypeError):
            return None

    @classmethod
    def read(cls, path: Path) -> Self:
        content = json.loads(path.read_bytes())
        require_version(content["format_version"], FORMAT_VERSION, path, UsageError)
        if content["format_version"] == 1:
            content["patches_encoded"] = content["patches"]
            content["quality"]["needs_review"] |= content["status"] != "ok"
        return cls.model_validate(content)

    def failed(self, error: BaseException) -> Self:
        """The same slide and model, with no answer."""
        cause = as_text(str(error) if isinstance(error, MilError) else first_line(error))
        outcome: dict[str, object] = {
            "status": "no_tissue" if isinstance(error, NoTissueError) else "error",
            "message": f"{self.source}: {cause}",
            "fault": error.fault if isinstance(error, MilError) else Fault.OTHER,
            "label": None,
            "probabilities": {},
            "value": None,
            "promise_mm": None,
            "probability_error": None,
            "area_mm2": None,
            "largest_region_mm": None,
            "area_note": "",
            "pieces": [],
            "seconds": {"total": 0.0},
            "quality": Quality.unscored(),
        }
        return self.model_copy(update=outcome)

    def as_line(self) -> str:
        reviewed = {"standing": self.standing.model_dump()} if self.standing.verdict else {}
        return json.dumps(self.model_dump() | reviewed)

    def summary(self) -> str:
        if self.label is None:
            return f"{self.slide_id}: {self.status.replace('_', ' ')}: {self.message}"
        standing = self.standing
        review = f", needs review: {'; '.join(standing.reasons)}" if standing.needs_review else ""
        by_person = f"{standing.label or 'no label'}, {standing.in_words()}; the model: " if standing.verdict else ""
        encoded = ""
        if self.promise_mm:
            encoded = (
                f" ({self.patches_encoded} encoded: too close for a {self.promise_mm:g} mm lesion to fit between, "
                f"and p is within {self.probability_error:.3f} of that from all)"
            )
        note = f", {self.scan_note}" if self.scan_note else ""
        thresholds = f"; {self.thresholds}" if self.thresholds else ""
        chance = f"p = {self.probabilities[self.label]:.3f}{thresholds}"
        pieces = f"{self.pieces_in_words}, " if self.pieces_in_words else ""
        return (
            f"{self.slide_id}: {by_person}{self.label} ({self.value_in_words or chance}), "
            f"{pieces}{self.patches} patches{encoded}, {self.seconds.get('total', 0):.1f} s{note}{review}"
        )
