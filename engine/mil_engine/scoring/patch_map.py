"""The patches behind a result, for a notebook."""

import io
from dataclasses import dataclass, field

from PIL import Image

from mil_engine.core.arrays import Floats, Ints, Mask


@dataclass(frozen=True, eq=False)
class PatchMap:
    """What `patches.csv` and `heatmap.png` hold. Each array has a row for each patch."""

    scores: dict[str, Floats]
    """For each class but the negative one."""
    attention: Floats
    exact: Mask
    coords: Ints | None
    """[N, 2]: top-left (x, y) in level-0 pixels. None for features that state none."""
    size: int | None
    png: bytes | None = field(repr=False)

    @property
    def heatmap(self) -> Image.Image | None:
        return Image.open(io.BytesIO(self.png)) if self.png else None
