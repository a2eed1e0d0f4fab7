"""Slide to label. `from mil_engine import Scorer` is the way in; see docs/scoring.md."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mil_engine.backends.base import Runtime
    from mil_engine.core.errors import MilError
    from mil_engine.inputs.slides.slide import SlideOptions
    from mil_engine.scorer import Scorer
    from mil_engine.scoring.result import Result

__all__ = ["MilError", "Result", "Runtime", "Scorer", "SlideOptions"]
_HOMES = {
    "MilError": "core.errors",
    "Result": "scoring.result",
    "Runtime": "backends.base",
    "Scorer": "scorer",
    "SlideOptions": "inputs.slides.slide",
}


def __getattr__(name: str) -> object:
    """Import on first use, so that `--help` loads no imaging library."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
