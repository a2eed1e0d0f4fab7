"""Which encoder the user wants, and how to run it."""

from dataclasses import dataclass
from pathlib import Path

from mil_engine.core.machine import AskedDevice
from mil_engine.core.precision import Precision
from mil_engine.model.recipe import RecipeKind


@dataclass(frozen=True)
class EncoderChoice:
    name: str = "resnet50"
    """A preset, `timm:NAME`, `hf-hub:ID`, or the path of a bundle."""
    patch_um: float | None = None
    """Default: 128, or the bundle's."""
    patch_px: int | None = None
    """Default: the encoder's own."""
    weights: Path | None = None
    """A local file or, for `hf-hub:` and transformers models, a folder."""
    precision: Precision | None = None
    """None takes the fastest that matches fp32."""
    device: AskedDevice = None
    recipe: RecipeKind | None = None
    """Default: `robust`, or the bundle's, or that of the features already in the folder."""
