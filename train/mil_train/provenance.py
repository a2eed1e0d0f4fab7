"""`slides.json`: where a run's slides and features are. It lies beside the checkpoint, which holds no ids."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from mil_engine.core.errors import ModelError
from mil_engine.core.storage import require_version, write_text

FORMAT_VERSION = 1
FILE = "slides.json"


@dataclass(frozen=True)
class Provenance:
    slides: Sequence[Path]
    """Without the test rows."""
    features: Path

    def save(self, run: Path) -> None:
        slides, features = [str(path.absolute()) for path in self.slides], str(self.features.absolute())
        content = {"format_version": FORMAT_VERSION, "features": features, "slides": slides}
        write_text(run / FILE, json.dumps(content, indent=1))

    @classmethod
    def load(cls, run: Path) -> Self | None:
        path = run / FILE
        if not path.is_file():
            return None
        try:
            content = json.loads(path.read_bytes())
            require_version(content["format_version"], FORMAT_VERSION, path, ModelError)
            return cls(list(map(Path, content["slides"])), Path(content["features"]))
        except (ValueError, KeyError, TypeError) as error:
            raise ModelError(f"{path}: not a list of a run's slides; delete it, and give --calibrate") from error
