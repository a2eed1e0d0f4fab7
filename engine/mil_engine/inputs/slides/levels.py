"""The levels of a pyramid."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Level:
    index: int
    width: int
    height: int
    downsample: float


def true_downsample(full: tuple[int, int], size: tuple[int, int], tile_px: int, stated: float) -> float:
    """A level's scale, freed of the rounding and tile padding that distort the ratio of its size to level 0's."""

    def fits(downsample: int, padding: int) -> bool:
        return all(-1 <= have - whole / downsample <= padding for whole, have in zip(full, size, strict=True))

    if round(stated) >= 1 and fits(round(stated), 1):
        return float(round(stated))
    if tile_px and not size[0] % tile_px and not size[1] % tile_px:
        for power in range(1, 12):
            if fits(2**power, tile_px):
                return float(2**power)
    return stated
