"""The patches behind a result, for a notebook."""

import io
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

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
    draw: Callable[[], bytes] | None = field(repr=False)

    @cached_property
    def png(self) -> bytes | None:
        """Drawn when it is first asked for."""
        return self.draw() if self.draw else None

    @property
    def heatmap(self) -> Image.Image | None:
        return Image.open(io.BytesIO(self.png)) if self.png else None
