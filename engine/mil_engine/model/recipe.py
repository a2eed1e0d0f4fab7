"""How a slide becomes features. It travels from feature file to checkpoint to bundle."""

from typing import Literal

from pydantic import Field

from mil_engine.core import limits
from mil_engine.core.records import Record

Resample = Literal["bilinear", "bicubic"]
TissueRule = Literal["stain-1", "stain-2", "stain-3"]
RecipeKind = Literal["robust", "plain"]
Pooling = Literal["mean", "class_token", "class_token+mean", "own"]

PATCH_UM_SLACK = 0.1  # other tools state a nominal magnification


class Recipe(Record):
    encoder: str
    weights_sha256: str
    width: int = Field(gt=0, le=limits.FEATURE_WIDTH)
    patch_um: float = Field(gt=0)
    patch_px: int = Field(gt=0, le=2048)
    crop_px: int | None = None
    resample: Resample = "bilinear"
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    pooling: Pooling = "mean"
    tissue_rule: TissueRule = "stain-1"
    stain: Literal["none", "levels-1"] = "none"
    smoothing: bool = False
    """Whether the encoder first smooths by [1, 2, 1] / 4, across and down."""

    @property
    def kind(self) -> RecipeKind:
        return "plain" if self.stain == "none" else "robust"

    def differences(self, other: "Recipe") -> str:
        """The fields in which two recipes differ, for an error message."""
        if self.kind != other.kind:
            return f"--recipe {self.kind} against --recipe {other.kind}"
        return ", ".join(
            f"{name} {str(mine)[:24]} against {str(theirs)[:24]}"
            for (name, mine), (_, theirs) in zip(self, other, strict=True)
            if mine != theirs
        )


class PeerRecipe(Record):
    """As much of its recipe as another tool's file states."""

    encoder: str | None = None
    patch_um: float | None = None
    patch_px: int | None = None

    def differences(self, other: "PeerRecipe") -> str:
        """In what both state."""
        return ", ".join(
            f"{name} {mine} against {theirs}"
            for (name, mine), (_, theirs) in zip(self, other, strict=True)
            if mine and theirs and mine != theirs
        )

    def has_other_size(self, recipe: Recipe) -> bool:
        return bool(self.patch_um and abs(self.patch_um / recipe.patch_um - 1) > PATCH_UM_SLACK)

    def joined(self, other: "PeerRecipe") -> "PeerRecipe":
        return other.model_copy(update=self.model_dump(exclude_none=True))
